"""Turns results into training tensors, and computes a trainer's logprobs under their masks."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tokenshard.api.outputs import SamplingSettings
from tokenshard.api.params import FLOAT32_TINY
from tokenshard.training.draws import Draws, find_tokens
from tokenshard.training.episodes import Row, lay_out
from tokenshard.training.exact.policy import score_draws
from tokenshard.training.results import ResultLike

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
    return _renormalised(_widened(logits[rows, ids]), rows, ids, tokens, temperature)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _renormalised(
    kept: Tensor, rows: Tensor, ids: Tensor, tokens: Tensor, temperature: float | Tensor
) -> Tensor:
    """`kept` is the score of each of `ids`, and `rows` says whose mask among `tokens` it is in."""
    count, dtype = len(tokens), kept.dtype
    is_token = find_tokens(tokens, rows, ids)
    scale = torch.as_tensor(temperature, dtype=dtype, device=kept.device).expand(count)
    peaks = kept.new_full((count,), -torch.inf).scatter_reduce(0, rows, kept.detach(), "amax")
    gaps = (kept - peaks[rows]) / scale.where(scale > 0, 1)[rows]  # a greedy mask is one id
    # A mask may hold the whole vocabulary, and this sum runs in order, so it is taken in float64.
    masses = gaps.new_zeros(count, dtype=torch.float64).index_add(0, rows, gaps.exp().double())
    return gaps[is_token] - masses.log().to(dtype)


@dataclasses.dataclass(frozen=True)
class Rollouts:
    """One row per choice or episode, padded on the right.

    Per-token values stand at their token's own position, and are 0 outside `completion_mask`.
    """

    input_ids: Tensor  # int64 [rows, length]
    attention_mask: Tensor  # bool [rows, length]
    completion_mask: Tensor  # bool [rows, length]: the tokens that the engine drew
    groups: Tensor  # int64 [rows]: which result or episode each row came from
    logprobs: Tensor | None  # float32 [rows, length], in the requests' logprobs_mode
    sampling_logprobs: Tensor | None  # float32 [rows, length]
    mask_ids: Tensor | None  # int32: the masks of all completion tokens, row after row
    mask_offsets: Tensor | None  # int64 [completion tokens + 1]
    # int32 [rows, length, layers, k]: covers the prompt too, with -1 where no experts were recorded
    routed_experts: Tensor | None = None
    # For each result, the turns of episodes included. A reply of release 0.1.0 has None.
    sampling_settings: tuple[SamplingSettings | None, ...] = ()
    turns: Tensor | None = None  # int64 [rows, length]: which of those results drew a token, or -1
    stale_mask: Tensor | None = None  # bool [rows, length]: drawn on the state of earlier weights

    def to(self, device: torch.device | str) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: value.to(device) for name, value in tensors.items()}
        return dataclasses.replace(self, **moved)

    def replay(self, logits: Tensor, temperature: float | None = None) -> Tensor:
        """The trainer's counterpart of `sampling_logprobs`, from its raw logits for `input_ids`.

        Each turn gets its own bias, penalties and temperature, unless `temperature` replaces that.
        """
        if self.mask_ids is None:
            raise ValueError("these rollouts have no masks: set return_sampling_mask")
        if logits.shape[:2] != self.input_ids.shape:
            raise ValueError(
                f"expected logits for {list(self.input_ids.shape)} tokens, not {list(logits.shape)}"
            )
        draws = self.to(logits.device)._draws(temperature)
        assert draws.masks is not None
        ids, offsets = draws.masks
        masks = torch.repeat_interleave(offsets.diff())
        kept = _widened(logits[draws.rows[masks], draws.positions[masks] - 1, ids])
        scores = draws.edit(kept, masks, ids, logits.shape[2])
        scale = draws.temperatures.clamp(min=FLOAT32_TINY)
        return draws.spread(_renormalised(scores, masks, ids, draws.tokens, scale))

    def logprobs_under(self, policy: nn.Module, temperature: float | None = None) -> Tensor:
        """Runs a policy from `make_exact`, and gives the bits that an engine with its weights gave.

        Those are `sampling_logprobs`, or without masks `logprobs`. The result is differentiable.
        """
        return score_draws(policy, self._draws(temperature))

    def _draws(self, temperature: float | None) -> Draws:
        drawn, known = self.completion_mask, dict(enumerate(self.sampling_settings))
        results = self.groups[:, None].expand_as(drawn) if self.turns is None else self.turns
        used, turns = results[drawn].unique(return_inverse=True)
        given = [known.get(result) for result in used.tolist()]
        masks = None
        if self.mask_ids is not None and self.mask_offsets is not None:
            masks = self.mask_ids.long(), self.mask_offsets
            if temperature is None and None in given:
                raise ValueError(
                    "some of these results do not say how they were sampled: give replay their "
                    "temperature, and apply any bias and penalties to the logits first"
                )
        elif any(each and each.support is None for each in given):
            raise ValueError(
                "these logprobs are normalised over the tokens that a filter or a constraint "
                "kept, and the rollouts do not say which: set return_sampling_mask"
            )
        settings = [each or SamplingSettings(temperature=1.0) for each in given]
        if temperature is not None:
            settings = [replace(each, temperature=temperature) for each in settings]
        return Draws(self.input_ids, self.attention_mask, drawn, settings, masks, turns)


def pad_rollouts(
    results: Sequence[ResultLike | Sequence[ResultLike]], pad_token_id: int = 0
) -> Rollouts:
    """Pads every choice of whole results (not deltas) into one batch. Aborted choices are kept.

    A result is one of `Driver` or `LLM`, or a generate reply from `decode` or `json.loads`. A list
    of results is an episode, whose turns share a row as long as each prompt extends the row.
    """
    rows, settings = lay_out(results)
    if not rows:
        raise ValueError("there are no results to pad")
    sequences = [torch.tensor(row.token_ids) for row in rows]
    input_ids = torch.nn.utils.rnn.pad_sequence(sequences, True, pad_token_id)
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    turns = torch.full_like(input_ids, -1)
    stale = torch.zeros_like(input_ids, dtype=torch.bool)
    for index, row in enumerate(rows):
        for turn in row.turns:
            turns[index, turn.start : turn.end] = turn.result
            for span in turn.choice.weight_versions:
                stale[index, turn.start + span.start : turn.start + span.end] = span.stale
    completion = turns >= 0

    def spread(values: Tensor | None) -> Tensor | None:
        return (
            None
            if values is None
            else values.new_zeros(completion.shape).masked_scatter(completion, values)
        )

    choices = [turn.choice for row in rows for turn in row.turns]
    sizes = _joined("a sampling mask", [choice.mask_sizes for choice in choices])
    return Rollouts(
        input_ids=input_ids,
        attention_mask=torch.arange(input_ids.shape[1]) < lengths[:, None],
        completion_mask=completion,
        groups=torch.tensor([row.group for row in rows]),
        logprobs=spread(_joined("logprobs", [choice.logprobs for choice in choices])),
        sampling_logprobs=spread(
            _joined("a sampling mask", [choice.sampling_logprobs for choice in choices])
        ),
        mask_ids=_joined("a sampling mask", [choice.mask_ids for choice in choices]),
        mask_offsets=None if sizes is None else torch.nn.functional.pad(sizes.cumsum(0), (1, 0)),
        routed_experts=_padded_experts(rows, input_ids.shape[1]),
        sampling_settings=tuple(settings),
        turns=turns,
        stale_mask=stale,
    )


def _padded_experts(rows: list[Row], length: int) -> Tensor | None:
    """A choice's routed experts end just before its last token, which the model never ran.

    Where the turns of a row overlap, the earliest wins, since it drew its tokens with those.
    """
    placed = [(index, turn) for index, row in enumerate(rows) for turn in reversed(row.turns)]
    arrays = [turn.choice.routed_experts for _, turn in placed]
    if (flat := _joined("routed experts", arrays)) is None:
        return None
    padded = torch.full((len(rows), length, *flat.shape[1:]), -1, dtype=torch.int32)
    parts = flat.int().split([len(array) for array in arrays if array is not None])
    for (index, turn), experts in zip(placed, parts, strict=True):
        padded[index, turn.end - 1 - len(experts) : turn.end - 1] = experts
    return padded


def _joined(what: str, arrays: Sequence[np.ndarray | None]) -> Tensor | None:
    present = [array for array in arrays if array is not None]
    if present and len(present) < len(arrays):
        raise ValueError(f"only some of the results have {what}")
    return torch.from_numpy(np.concatenate(present)) if present else None
