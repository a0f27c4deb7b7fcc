"""What the dense and the grouped product hold of a weight, and what they take as inputs."""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.codes import input_group, row_bytes
from tokenshard.kernels.cuda.weights import aligned, constants, pointers
from tokenshard.kernels.quantised import Encoding, QuantisedWeight, Weight
from tokenshard.kernels.rounding import Rounding

STEP_BYTES = 128  # Each turn of the inner loop reads this much of each row of inputs.
GATHERED_UNIT = tl.constexpr(runtime.BLOCK_UNIT)


class Operands:
    def __init__(self, weight: Weight, codes: Rounding | None) -> None:
        inputs = weight.shape[1]
        self._is_int8 = codes is not None and codes.encoding is Encoding.INT8
        self.weight = aligned(self._flipped(weight))
        self.input_width = row_bytes(codes, inputs) if codes else inputs
        self.input_dtype = torch.uint8 if codes else weight.dtype
        self.step = STEP_BYTES // self.input_dtype.itemsize
        self.widens = isinstance(weight, QuantisedWeight) and not codes
        self._input_constants = {
            "INPUT_GROUP": input_group(codes, inputs) if codes else None,
            "HAS_ZERO_POINT": codes is not None and not codes.symmetric,
        }

    def constants(self, weight: Weight, length: int, rows: int, stages: int) -> dict[str, Any]:
        """The constants of a loop over `length` columns of `weight`, for a tile of `rows` inputs.

        A turn's bookkeeping costs as much as widening a small tile, so such a loop takes double
        steps. Tensor cores add 16 columns at a time either way, so the bits are the same.
        """
        step, is_half = self.step, self.input_dtype.itemsize == 2
        # Without the wide instruction, the inputs need registers too.
        is_small = rows <= (64 if runtime.has_wide_tensor_cores() else 16)
        is_quantised = isinstance(weight, QuantisedWeight)
        if is_quantised and is_half and is_small and length % (2 * step) == 0:
            step, stages = 2 * step, min(stages, 3)
        return (
            {"STEP": step, "num_stages": stages} | constants(weight, step) | self._input_constants
        )

    def fill(self, weight: Weight) -> None:
        self.weight.copy_(weight)  # type: ignore[arg-type]
        if self._is_int8:
            pointers(self.weight)[0].bitwise_xor_(128)

    def unpack(self) -> Weight:
        return self._flipped(self.weight)

    def _flipped(self, weight: Weight) -> Weight:
        """A code's top bit is all that tells it from its value in two's complement."""
        if self._is_int8 and isinstance(weight, QuantisedWeight):
            return dataclasses.replace(weight, codes=weight.codes ^ 128)
        return weight


@triton.jit
def load_inputs(
    x: tl.tensor,  # [1, tile]: where each row begins in [blocks, rows, block_units * BLOCK_UNIT]
    is_x: tl.tensor,  # [1, tile]: whether there is such a row
    start: tl.tensor,
    rows: tl.tensor,
    block_units: tl.tensor,
    BLOCK_UNIT: tl.constexpr,
    INPUTS: tl.constexpr,  # the columns of all blocks
    STEP: tl.constexpr,
    OVERRUNS: tl.constexpr,  # whether any step passes the last column
) -> tl.tensor:
    """[STEP, tile], from column `start`, with zeros past the edges."""
    k = start + tl.arange(0, STEP)[:, None]
    at = x + k
    if BLOCK_UNIT == GATHERED_UNIT:  # Inputs of any other width come as one block.
        # This divides by multiplying, which is exact for any width below 2**21.
        inverse = ((2**31 - 1) // block_units).to(tl.uint32) + 1
        unit = tl.cast(k if STEP > BLOCK_UNIT else start, tl.uint32) // BLOCK_UNIT
        block = (unit.to(tl.int64) * inverse >> 31).to(tl.uint32)
        at += block.to(tl.int64) * ((rows - 1) * block_units).to(tl.uint32) * BLOCK_UNIT
    return tl.load(at, is_x & (k < INPUTS) if OVERRUNS else is_x, 0.0)


@triton.jit
def add_product(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """`total + left @ right`, of tiles from `load_weights` and `load_inputs`."""
    if BITS is None:
        total = runtime.dot(left, right, total)
    else:
        total = runtime.dot_from_registers(left, right, total)
    return total
