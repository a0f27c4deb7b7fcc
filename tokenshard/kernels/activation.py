"""The activation functions, as `Kernels.activate` and the experts' products take them."""

import enum
import math
from dataclasses import dataclass
from typing import ClassVar


class Curve(enum.IntEnum):
    IDENTITY = 0
    SIGMOID = 1
    SILU = 2
    GELU_TANH = 3
    GELU_ERF = 4
    SQUARED_RELU = 5


@dataclass(frozen=True)
class Activation:
    """`curve(gate) * up` if it is gated, and otherwise `curve(x)`."""

    curve: Curve
    gated: bool = True
    slope: float = 1.0  # SiLU is `x * sigmoid(slope * x)`.
    limit: float = math.inf  # caps a gate from above, and its `up` on both sides
    shift: float = 0.0  # is added to `up` after that

    SILU: ClassVar["Activation"]
    GELU: ClassVar["Activation"]

    @property
    def inputs(self) -> int:
        """How many projections it reads: a gate and an up projection, or one alone."""
        return 1 + self.gated


Activation.SILU = Activation(Curve.SILU)  # SwiGLU
Activation.GELU = Activation(Curve.GELU_TANH)  # GeGLU
