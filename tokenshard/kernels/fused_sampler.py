"""The whole sampler as one operation, for rows whose scores only penalties edit.

A backend offers it if that is faster than its separate operations. It gives their bits.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from tokenshard.schema.records import RowFormat

if TYPE_CHECKING:
    from tokenshard.kernels.interface import History


@dataclass(frozen=True, slots=True)
class SamplerTables:
    """Each slot's settings. Their contents change as sequences join, but they never move."""

    filters: Tensor  # float64 [4, slots]: the fields of `Filters`
    penalties: Tensor  # float32 [3, slots]: the fields of `Penalties`
    seeds: Tensor  # int64 [slots]


class FusedSampler(Protocol):
    def serves(self, row_format: RowFormat) -> bool:
        """Whether it can make every output of this format."""

    def __call__(self, logits: Tensor, history: "History", row_format: RowFormat) -> Tensor:
        """Draw from each row, and return the gathered records end to end, as int32.

        It may overwrite `logits`. A record whose status is not OK holds nothing else of meaning.
        """
