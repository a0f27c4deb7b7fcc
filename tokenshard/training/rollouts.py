"""Turns results into training tensors, and computes a trainer's logprobs under their masks."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tokenshard.api.outputs import RequestOutput

IntArray = Tensor | np.ndarray | Sequence[int]


def masked_logprobs(
    logits: Tensor,
    token_ids: IntArray,
    mask_ids: IntArray,
    mask_offsets: IntArray,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """Each token's logprob, renormalised over the ids that it was drawn from. Differentiable.

    `logits` is [tokens, vocab], and mask i is `mask_ids[mask_offsets[i]:mask_offsets[i + 1]]`.
    Only those entries are read, so no dense mask is built. `temperature` is one value or [tokens].
    The result is float32 [tokens], or float64 for such logits.
    """
    tokens, ids, offsets = (
        torch.as_tensor(values, device=logits.device).long()
        for values in (token_ids, mask_ids, mask_offsets)
    )
    count = len(tokens)
    if logits.dim() != 2 or len(logits) != count or len(offsets) != count + 1:
        raise ValueError(
            f"{count} tokens need logits [{count}, vocab] and {count + 1} offsets, not "
            f"{list(logits.shape)} and {len(offsets)}"
        )
    rows = torch.repeat_interleave(offsets.diff())
    if len(rows) != len(ids):
        raise ValueError(f"the offsets span {len(rows)} ids, but mask_ids has {len(ids)}")
    is_token = ids == tokens[rows]
    if not (found := torch.bincount(rows[is_token], minlength=count) == 1).all():
        raise ValueError(f"token {int((~found).nonzero()[0])} is not in its mask exactly once")

    dtype = torch.promote_types(logits.dtype, torch.float32)
    scale = torch.as_tensor(temperature, dtype=dtype, device=logits.device).expand(count)
    kept = logits[rows, ids].to(dtype)
    peaks = kept.new_full((count,), -torch.inf).scatter_reduce(0, rows, kept.detach(), "amax")
    gaps = (kept - peaks[rows]) / scale.where(scale > 0, 1)[rows]  # a greedy mask is one id
    # A mask may hold the whole vocabulary, and this sum runs in order, so it is taken in float64.
    masses = gaps.new_zeros(count, dtype=torch.float64).index_add(0, rows, gaps.exp().double())
    return gaps[is_token] - masses.log().to(dtype)


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """One row per choice, prompt then completion, padded on the right.

    Per-token values stand at their token's own position, and are 0 outside the completion.
    """

    input_ids: Tensor  # int64 [rows, length]
    attention_mask: Tensor  # bool [rows, length]
    completion_mask: Tensor  # bool [rows, length]
    groups: Tensor  # int64 [rows]: which result each row came from
    logprobs: Tensor | None  # float32 [rows, length], in the requests' logprobs_mode
    sampling_logprobs: Tensor | None  # float32 [rows, length]
    mask_ids: Tensor | None  # int32: the masks of all completion tokens, row after row
    mask_offsets: Tensor | None  # int64 [completion tokens + 1]
    # int32 [rows, length, layers, k]: covers the prompt too, with -1 where no experts were recorded
    routed_experts: Tensor | None = None

    def to(self, device: torch.device | str) -> Self:
        moved = {name: value.to(device) for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(self, **moved)

    def replay(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """The trainer's counterpart of `sampling_logprobs`, from its logits for `input_ids`."""
        if self.mask_ids is None or self.mask_offsets is None:
            raise ValueError("these rollouts have no masks: set return_sampling_mask")
        if logits.shape[:2] != self.input_ids.shape:
            raise ValueError(
                f"expected logits for {list(self.input_ids.shape)} tokens, not {list(logits.shape)}"
            )
        chosen = self.completion_mask
        predicting = logits[:, :-1][chosen[:, 1:]]
        flat = masked_logprobs(
            predicting, self.input_ids[chosen], self.mask_ids, self.mask_offsets, temperature
        )
        return flat.new_zeros(chosen.shape).masked_scatter(chosen, flat)


def pad_rollouts(results: Sequence[RequestOutput], pad_token_id: int = 0) -> Rollouts:
    """Pads every choice of whole results (not deltas) into one batch. Aborted choices are kept."""
    rows = [
        (group, result, choice) for group, result in enumerate(results) for choice in result.outputs
    ]
    if not rows:
        raise ValueError("there are no results to pad")
    sequences, starts = [], []
    for _, result, choice in rows:
        if choice.error or not result.prompt_token_ids:
            reason = choice.error or "it is a delta; use RequestOutput.join"
            raise ValueError(f"request {result.request_id} cannot be trained on: {reason}")
        sequences.append(torch.tensor(result.prompt_token_ids + choice.token_ids))
        starts.append(len(result.prompt_token_ids))
    input_ids = torch.nn.utils.rnn.pad_sequence(sequences, True, pad_token_id)
    positions = torch.arange(input_ids.shape[1])
    attention = positions < torch.tensor([len(sequence) for sequence in sequences])[:, None]
    completion = attention & (positions >= torch.tensor(starts)[:, None])

    def spread(values: Tensor | None) -> Tensor | None:
        return (
            None
            if values is None
            else values.new_zeros(completion.shape).masked_scatter(completion, values)
        )

    choices = [choice for *_, choice in rows]
    masks = [choice.sampling_mask for choice in choices]
    sizes = _joined("a sampling mask", [None if mask is None else mask.sizes for mask in masks])
    return Rollouts(
        input_ids=input_ids,
        attention_mask=attention,
        completion_mask=completion,
        groups=torch.tensor([group for group, *_ in rows]),
        logprobs=spread(
            _joined(
                "logprobs", [None if c.logprobs is None else c.logprobs.logprobs for c in choices]
            )
        ),
        sampling_logprobs=spread(
            _joined("a sampling mask", [c.sampling_logprobs for c in choices])
        ),
        mask_ids=_joined(
            "a sampling mask", [None if mask is None else mask.token_ids for mask in masks]
        ),
        mask_offsets=None if sizes is None else torch.nn.functional.pad(sizes.cumsum(0), (1, 0)),
        routed_experts=_padded_experts([choice.routed_experts for choice in choices], attention),
    )


def _padded_experts(experts: Sequence[np.ndarray | None], attention: Tensor) -> Tensor | None:
    """A choice's routed experts end just before its last token, which the model never ran."""
    if (flat := _joined("routed experts", experts)) is None:
        return None
    positions, ends = torch.arange(attention.shape[1]), attention.sum(1, keepdim=True) - 1
    counts = torch.tensor([[len(rows)] for rows in experts if rows is not None])
    padded = torch.full((*attention.shape, *flat.shape[1:]), -1, dtype=torch.int32)
    padded[(positions >= ends - counts) & (positions < ends)] = flat.int()
    return padded


def _joined(what: str, arrays: Sequence[np.ndarray | None]) -> Tensor | None:
    present = [array for array in arrays if array is not None]
    if present and len(present) < len(arrays):
        raise ValueError(f"only some of the results have {what}")
    return torch.from_numpy(np.concatenate(present)) if present else None
