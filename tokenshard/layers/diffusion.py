"""The transformer of a diffusion model, and what it adds to a canvas's embeddings."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tokenshard.api.errors import ConfigError
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.interface import Batch, Kernels, Layer
from tokenshard.kernels.quantised import Weight
from tokenshard.layers.context import Context
from tokenshard.layers.mix import Mix
from tokenshard.layers.mlp import MLP
from tokenshard.layers.norm import RMSNorm, Scale
from tokenshard.layers.transformer import EMBEDDING, Block, ResidualStream, Transformer
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.parameters import Matrix, TensorSlice


class SelfConditioning:
    """Adds the last step's beliefs to a canvas's embeddings. Causal rows are left unchanged."""

    def __init__(self, context: Context, name: str, hidden: int, width: int, eps: float) -> None:
        if context.canvases is None:
            raise ConfigError("speculative_config: a diffusion model cannot be a draft model")
        self._before = RMSNorm(context, f"{name}.pre_norm", hidden, eps)
        self._mlp = MLP(context, name, hidden, width, Activation.GELU)
        self._kernels, self._eps = context.kernels, eps
        self._ones = torch.ones(hidden, device=context.device)
        self._pick = Mix(context, torch.eye(2, device=context.device).view(-1))

    def __call__(self, embedded: Tensor, beliefs: Tensor, batch: Batch) -> Tensor:
        total = self._kernels.run_torch(torch.clone, embedded, embedded.shape[1])
        signal = self._mlp(self._before(beliefs))
        conditioned, _ = self._kernels.add_rms_norm(signal, total, self._ones, self._eps)
        return self._pick(embedded, conditioned, batch)


class DiffusionTransformer(Transformer):
    """A transformer whose input also has what the last denoising step believed of each row."""

    def __init__(
        self,
        context: Context,
        spec: ModelSpec,
        conditioning: SelfConditioning,
        blocks: Sequence[Block],
        norm: RMSNorm,
        *,
        embedding_scale: float,
    ) -> None:
        super().__init__(context, spec, blocks, norm)
        self._condition, self._scale_input = conditioning, Scale(context, embedding_scale)
        # From probabilities [rows, vocab] to their weighted embeddings, as float32 [rows, hidden].
        # Every rank holds the whole table. A canvas's owner can then take the product alone, and
        # sends the others a hidden state for each row in place of all its probabilities.
        whole = TensorSlice.of(EMBEDDING, (spec.vocab_size, spec.hidden_size))
        self.soft_embedding: Layer = context.add(
            Matrix([whole], lambda table, _: _Transposed(context.kernels, table))
        )

    def __call__(self, tokens: Tensor, batch: Batch, *beliefs: Tensor) -> Tensor:
        """`beliefs` is one tensor [rows, hidden]: each row's soft embedding from the last step."""
        embedded = self._scale_input(self.embedding.joined(tokens))
        conditioned = self._condition(embedded, self._scale_input(*beliefs), batch)
        return self._run_blocks(ResidualStream(conditioned), batch)


class _Transposed:
    """`x @ weight`, where a `Linear` is `x @ weight.T`. The weight is never quantised."""

    def __init__(self, kernels: Kernels, weight: Tensor) -> None:
        self._kernels = kernels
        self._linear = kernels.prepare_linear(weight.T.contiguous(), None, torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x)

    def silu_mul(self, x: Tensor) -> Tensor:
        return self._kernels.activate(self(x), Activation.SILU)

    def fill(self, weight: Weight) -> None:
        self._linear.fill(cast(Tensor, weight).T.contiguous())

    def unpack(self) -> Tensor:
        return cast(Tensor, self._linear.unpack()).T.contiguous()
