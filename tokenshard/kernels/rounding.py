"""How a quantised layer rounds its inputs, in the one form that both backends take."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tokenshard.kernels.quantised import Encoding, QuantisedWeight


class Grid(NamedTuple):
    """The values of an encoding.

    In float32, `(x + c) - c` rounds a magnitude `x` to a multiple of the last place of `c`, with
    ties to even. `c` is `x`'s power of two times `factor`, or `least` if that is more.
    """

    low: float
    high: float
    factor: float
    least: float

    @classmethod
    def of(cls, encoding: Encoding) -> "Grid":
        if encoding.is_integer:
            half = 2.0 ** (encoding.bits - 1)
            return cls(-half, half - 1, 0.0, 2.0**23)
        high, mantissa_bits, least_exponent = _FLOATS[encoding]
        factor = 2.0 ** (23 - mantissa_bits)
        return cls(-high, high, factor, factor * 2.0**least_exponent)


_FLOATS = {Encoding.E2M1: (6.0, 1, 0), Encoding.E4M3: (448.0, 3, -6)}

E4M3 = Grid.of(Encoding.E4M3)
# As in compressed-tensors, these take the place of a scale of zero: one in float32, one in E4M3.
LEAST_SCALE, LEAST_E4M3_SCALE = 2.0**-23, 0.125
# An input less its zero point has a magnitude of at most 255, so a sum this long fits int32.
MAX_INT8_DEPTH = (2**31 - 1) // (255 * 128)


@dataclasses.dataclass(frozen=True, slots=True)
class Rounding:
    """`x` becomes `(nearest(x / scale + zero point) - zero point) * scale`, in float32.

    A dynamic scale comes from a group of one row's columns, so it never depends on the batch. It
    maps their largest magnitude, or if it is not symmetric their range, to that of the encoding.
    E2M1 is NVFP4, whose dynamic scales are rounded to E4M3 in units of `1 / scale`.
    """

    encoding: Encoding
    is_static: bool = False
    group: int | None = None  # The columns that share a dynamic scale. None is the whole row.
    symmetric: bool = True
    max_magnitude: float = math.inf  # A dynamic scale treats larger values as this one.
    power_of_two: bool = False  # Whether a dynamic scale is rounded up to one.
    scale: float = 1.0
    zero_point: float = 0.0

    @property
    def scheme(self) -> "Rounding":
        """What is left without the numbers that each layer has of its own."""
        return dataclasses.replace(self, scale=1.0, zero_point=0.0)

    def needs_other_columns(self, columns: range, total: int) -> bool:
        """Whether the scales of these columns of a row depend on any outside them."""
        group = self.group or total
        is_aligned = all(
            edge % group == 0 or edge == total for edge in (columns.start, columns.stop)
        )
        return not (self.is_static or is_aligned)


def are_int8_by_row(weight: QuantisedWeight, roundings: Sequence[Rounding]) -> bool:
    """Whether a product with inputs so rounded is an int32 sum, times a scale of each side.

    Weights with zero points are left out. Their values decide whether a rank's slice loads as
    floats, so the TP size would decide the product.
    """
    has_only_scales = weight.zero_points is None and weight.global_scales is None
    return (
        weight.encoding is Encoding.INT8
        and has_only_scales
        and weight.columns <= min(weight.group, MAX_INT8_DEPTH)
        and all(each.encoding is Encoding.INT8 for each in roundings)
        and all(each.is_static or each.group is None for each in roundings)
        and all(each.zero_point in range(-128, 128) for each in roundings)
    )
