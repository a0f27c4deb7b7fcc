"""The sampler's operations, which `Kernels` includes."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tokenshard.protocol.records import RowFormat

MASS_BITS = 40
"""A token's mass is the integer `round(exp(gap) * 2**MASS_BITS)`, where
`gap = float32((float64(score) - peak) * (1 / temperature))` and `peak` is the row's best score.
Integer sums are the same in any order, and 40 bits resolve probabilities down to 1e-12."""

BITMAP_WORD = 32
"""In a bitmap, token `i` is bit `i % 32` of int32 word `i // 32`. Bits past the end are zero."""


@dataclass(frozen=True, slots=True)
class History:
    """The tokens behind each logits row: `tokens[slots[r], :lengths[r]]`, prompt first."""

    tokens: Tensor  # int32 [slots, max_length]
    slots: Tensor  # int64 [rows]
    lengths: Tensor  # int64 [rows]
    prompt_lengths: Tensor  # int64 [rows]


@dataclass(frozen=True, slots=True)
class Penalties:
    """Each is float32 [rows]."""

    repetition: Tensor  # 1 is off
    frequency: Tensor  # 0 is off
    presence: Tensor  # 0 is off


@dataclass(frozen=True, slots=True)
class Filters:
    """Which tokens a row keeps, in the order score descending, then id ascending.

    Minus infinity is never kept. min_p keeps scores of at least
    `float32(peak + temperature * log(min_p))`; top_k then keeps the first k; top_p then keeps the
    shortest head whose mass reaches `max(1, ceil(top_p * float64(mass still kept)))`.
    """

    temperature: Tensor  # float64 [rows]: at least 1e-300, or 0 to keep the first token alone
    min_p: Tensor  # float64 [rows]; 0 is off
    top_k: Tensor  # int64 [rows]; 0 is off
    top_p: Tensor  # float64 [rows]; 1 is off


@dataclass(frozen=True, slots=True)
class Draw:
    """A row whose `peak` is not finite has token 0, an empty bitmap and a `log_mass` of 0."""

    tokens: Tensor  # int32 [rows]
    kept: Tensor  # int32 [rows, ceil(vocab / 32)]: bitmap of the tokens drawn from
    counts: Tensor  # int32 [rows]: bits set in `kept`
    peak: Tensor  # float32 [rows]: NaN if a score is NaN or +inf, -inf if all scores are
    log_mass: Tensor  # float32 [rows]: log(kept mass / 2**MASS_BITS), rounded from float64


@dataclass(frozen=True, slots=True)
class Ranking:
    """The other fields mean nothing for a row whose `peak` is not finite."""

    peak: Tensor  # float32 [rows], as in Draw
    log_mass: Tensor  # float32 [rows], with the bits that Draw has for the same kept set
    scores: Tensor  # float32 [rows, n]: of the ids asked for; id -1 scores -inf
    ranks: Tensor  # int32 [rows, n]: how many of the row's scores are at least that one
    top_ids: Tensor  # int32 [rows, k]: score descending, then id ascending; -1 past the finite ones
    top_scores: Tensor  # float32 [rows, k]; -inf past the finite ones


@dataclass(frozen=True, slots=True)
class SamplerTables:
    """Each slot's settings. Their contents change as sequences join, but they never move."""

    filters: Tensor  # float64 [4, slots]: the fields of `Filters`
    penalties: Tensor  # float32 [3, slots]: the fields of `Penalties`
    seeds: Tensor  # int64 [slots]


class FusedSampler(Protocol):
    """The whole sampler as one operation, for rows whose scores only penalties edit.

    A backend offers it if that is faster than its separate operations. It gives their bits.
    """

    def serves(self, row_format: RowFormat) -> bool:
        """Whether it can make every output of this format."""

    def __call__(self, logits: Tensor, history: History, row_format: RowFormat) -> Tensor:
        """Draw from each row, and return the gathered records end to end, as int32.

        It may overwrite `logits`. A record whose status is not OK holds nothing else of meaning.
        """


class SamplingKernels(Protocol):
    """`scores` is always float32 [rows, vocab] with unit column stride and any row stride."""

    def noise(self, seeds: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """int64 [rows]: SplitMix64's `mix(mix(seeds[slots] + GAMMA) + positions * GAMMA)`.

        A hash leaves no generator state to lose, and adjacent seeds share nothing.
        """

    def penalise(self, scores: Tensor, history: History, penalties: Penalties) -> None:
        """Apply the penalties in place, in float32, each operation rounded on its own.

        A token of the prompt or output gets `x / repetition if x > 0 else x * repetition`. One that
        the output holds `count > 0` times then loses `frequency * count`, and then `presence`.
        """

    def draw(self, scores: Tensor, filters: Filters, noise: Tensor) -> Draw:
        """Filter each row and draw from what it keeps, by inverting the cumulative mass.

        `noise` is int64 [rows], read as unsigned. The token is the lowest kept id at which the mass
        summed in id order exceeds `noise * kept mass >> 64`.
        """

    def softmax(
        self, scores: Tensor, temperature: Tensor, draw: Draw, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The probabilities [rows, vocab] behind an unfiltered draw, and their float32 entropy.

        `temperature` (float64 [rows], positive) is the draw's, and `dtype` that of activations.
        """

    def rank(
        self, scores: Tensor, kept: Tensor | None, temperature: Tensor, ids: Tensor, k: int
    ) -> Ranking:
        """Normalise each row, place `ids` (int32 [rows, n]) in it, and list its `k` best.

        Scores outside the bitmap `kept` count as minus infinity. `temperature` (float64 [rows],
        positive) affects `log_mass` alone. `k` may be anything from 0 to the vocabulary's size.
        """

    def fused_sampler(self, tables: SamplerTables, undrawable_ids: Tensor) -> FusedSampler | None:
        """A sampler that never draws these int64 ids, if the backend has one."""

    def bitmap_ids(self, bitmap: Tensor, width: int) -> Tensor:
        """Each row's first `width` set bits, ascending, as int32 [rows, width] padded with -1."""
