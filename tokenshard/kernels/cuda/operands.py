"""What the dense and the grouped product hold of a weight, and what they take as inputs."""

import dataclasses
from typing import Any

import torch

from tokenshard.kernels.cuda.codes import input_group, row_bytes
from tokenshard.kernels.cuda.weights import aligned, constants, pointers
from tokenshard.kernels.quantised import Encoding, QuantisedWeight, Weight
from tokenshard.kernels.rounding import Rounding

STEP_BYTES = 128  # Each turn of the inner loop reads this much of each row of inputs.


class Operands:
    def __init__(self, weight: Weight, codes: Rounding | None) -> None:
        inputs = weight.shape[1]
        self._is_int8 = codes is not None and codes.encoding is Encoding.INT8
        self.weight = aligned(self._flipped(weight))
        self.input_width = row_bytes(codes, inputs) if codes else inputs
        self.input_dtype = torch.uint8 if codes else weight.dtype
        self.step = STEP_BYTES // self.input_dtype.itemsize
        self.constants: dict[str, Any] = constants(weight, self.step) | {
            "INPUT_GROUP": input_group(codes, inputs) if codes else None,
            "HAS_ZERO_POINT": codes is not None and not codes.symmetric,
        }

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
