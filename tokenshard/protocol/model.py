"""What the engine knows of a model, whatever its family."""

from typing import Any

import msgspec
import numpy as np

from tokenshard.api.config import DType
from tokenshard.protocol.states import StateSpec


class Routing(msgspec.Struct, frozen=True):
    """The shape of a mixture of experts' routes."""

    layers: int  # dense layers count too
    experts: int
    top_k: int

    @property
    def dtype(self) -> np.dtype:
        """The type of the ids in `routed_experts`."""
        return np.min_scalar_type(self.experts - 1)

    @property
    def row_bytes(self) -> int:
        return self.layers * self.top_k * self.dtype.itemsize


class ScoreHead(msgspec.Struct, frozen=True):
    """A reward model's or a classifier's head, which takes the place of the language model's."""

    labels: tuple[str, ...]
    problem_type: str | None  # as transformers names it; it decides the activation
    pad_token_id: int | None

    def without_padding(self, tokens: list[int]) -> list[int]:
        """transformers trains and reads the head at the last token that is no padding."""
        end = len(tokens)
        while end > 1 and tokens[end - 1] == self.pad_token_id:
            end -= 1
        return tokens[:end]


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # its name in `models.FAMILIES`
    vocab_size: int
    hidden_size: int
    max_positions: int
    dtype: DType  # what `auto` means on CUDA, which as a rule is the checkpoint's
    max_tensor_parallel_size: int
    head_weight: str  # the name of the checkpoint's tensor that turns hidden states into logits
    states: dict[str, StateSpec]  # what the layers keep for each sequence, by kind of layer
    details: dict[str, Any]  # the family's own settings, which only the family reads
    logit_cap: float | None = None  # If it is set, a logit is `cap * tanh(product / cap)`.
    canvas_length: int | None = None  # None for an autoregressive model
    score_head: ScoreHead | None = None  # None for a model that generates
    routing: Routing | None = None  # None for a model without experts
    mtp_prefixes: tuple[str, ...] = ("mtp.",)  # of the tensors of each MTP layer; the first drafts
    has_latent_cache: bool = False  # which context parallelism can split
    index_topk: int | None = None  # an indexer has no effect on the first so many positions
    lora_refusal: str | None = None  # why it cannot take LoRA adapters

    def with_score_head(self, head: ScoreHead, weight: str) -> "ModelSpec":
        if self.canvas_length:
            raise ValueError("a diffusion model cannot have a score head")
        return msgspec.structs.replace(self, head_weight=weight, score_head=head)
