"""The operations of latent attention (MLA) and of its sparse indexer, which `Kernels` includes.

All heads of a layer share one cached key for each position, whose first columns are also the value.
Context parallelism deals the positions to the ranks in turn, so the order of sums is fixed in a way
that does not depend on how many ranks there are:

- Position `p` belongs to stripe `p % STRIPES`. Each stripe has a softmax of its own, which takes
  its positions in ascending order.
- The stripes' softmaxes are merged by halves: stripe `s` with `s + 4`, then with `s + 2`, and then
  with `s + 1`.

Rank `r` of `n` holds the stripes `r, r + n, ...`. If `n` divides `STRIPES`, those are a subtree of
that merge, and merging the ranks' results by halves completes the same tree.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tokenshard.kernels.interface import Batch

NO_CANDIDATE = -(2**63)
"""Pads a row of candidates. A candidate is an int64 that holds an index score in its high half and
the inverted position in its low half, so the larger has the better score, or else comes earlier.
Minus zero counts as zero. NaN counts as infinity, so that a fault is not hidden."""

NO_PEAK = -1e30
"""The best score of a softmax over nothing. It is finite, so that no merge computes inf - inf."""

PARTIAL_EXTRA = 2
"""A partial softmax is float32: the weighted sum of values, the sum of weights, the best score."""


@dataclass(frozen=True, slots=True)
class LatentCache:
    """One rank's share of a layer's paged keys: the positions with `position % ranks == rank`."""

    keys: Tensor  # [blocks, block_size / ranks, dim]; whatever was not written may hold NaN
    block_tables: Tensor  # int32 [slots, max_blocks]
    rank: int
    ranks: int
    scales: Tensor | None = None  # if it holds codes: see `kernels.cache_formats`
    latent_dim: int = 0  # the columns that have the first of a position's two scales

    @property
    def block_size(self) -> int:
        return self.keys.shape[1] * self.ranks


@dataclass(frozen=True, slots=True)
class PrefixNorm:
    """An RMS norm of a head's first `len(weight)` columns, or with a `bias`, a layer norm."""

    weight: Tensor  # float32
    bias: Tensor | None
    eps: float


@dataclass(frozen=True, slots=True)
class PairRope:
    """Rotates adjacent pairs of a head's columns, from column `start` on."""

    table: Tensor  # float32 [positions, rotated columns]: cosines, then sines
    start: int


class LatentKernels(Protocol):
    def norm_and_rotate(
        self, x: Tensor, dim: int, norm: PrefixNorm | None, rope: PairRope | None, batch: "Batch"
    ) -> Tensor:
        """Norm and then rotate each head of `x` [rows, heads * dim]."""

    def multiply_heads(self, x: Tensor, weight: Tensor) -> Tensor:
        """Each head of `x` times its own matrix in `weight` [heads, in, out].

        A head's columns after its first `in` follow its product unchanged. `weight` has the dtype
        of `x`.
        """

    def cache_keys(self, keys: Tensor, batch: "Batch", cache: LatentCache) -> None:
        """Store those rows of `keys` [rows, dim] whose positions this rank holds."""

    def index_candidates(
        self, queries: Tensor, weights: Tensor, k: int, batch: "Batch", cache: LatentCache
    ) -> Tensor:
        """int64 [rows, k]: the best of this rank's positions up to each row's own.

        A position scores `weights @ relu(queries @ key)`, for `queries` [rows, heads * dim] and
        float32 `weights` [rows, heads]. A row with at most `k` positions on all ranks together
        keeps them all, and scores them 0. Candidates are listed by stripe, and then by position.
        """

    def keep_best(self, candidates: Tensor, k: int, rank: int) -> Tensor:
        """From all ranks' candidates [rows, ranks * k], those of `rank` among the best `k`."""

    def attend_latents(
        self,
        queries: Tensor,
        value_dim: int,
        scale: float,
        selected: Tensor | None,
        batch: "Batch",
        cache: LatentCache,
    ) -> Tensor:
        """A partial softmax for each of this rank's stripes and each head of `queries`.

        A row attends to its `selected` candidates, or else to all positions up to its own. The
        result is float32 [rows, stripes * heads * (value_dim + PARTIAL_EXTRA)].
        """

    def merge_partials(self, partials: Tensor, heads: int, value_dim: int) -> Tensor:
        """Merge each row's partial softmaxes by halves, to one a head. They may be overwritten."""

    def finish_partials(
        self, partials: Tensor, heads: int, value_dim: int, dtype: torch.dtype
    ) -> Tensor:
        """Merge them likewise, and divide: [rows, heads * value_dim] activations of `dtype`."""
