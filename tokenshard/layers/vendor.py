"""The linear layer of fast numerics: torch's own product, whose order of summing varies."""

import torch
from torch import Tensor

from tokenshard.kernels.interface import Kernels
from tokenshard.kernels.quantised import Weight, as_floats


class VendorLinear:
    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, output_dtype: torch.dtype
    ) -> None:
        self._kernels = kernels
        self._bias, self._output_dtype, self._given_dtype = bias, output_dtype, weight.dtype
        # The CPU computes in float32, and torch cannot widen the weights as it multiplies.
        self._weight = weight if weight.is_cuda else weight.to(torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.run_torch(self._multiply, x, len(self._weight))

    def silu_mul(self, x: Tensor) -> Tensor:
        return self._kernels.silu_mul(self(x))

    def fill(self, weight: Weight) -> None:
        self._weight.copy_(as_floats(weight))

    def unpack(self) -> Tensor:
        return self._weight.to(self._given_dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        bias = None if self._bias is None else self._bias.to(self._output_dtype)
        if x.dtype == self._output_dtype:
            return torch.nn.functional.linear(x, self._weight, bias)
        # Logits keep the float32 sums, with no rounding to the model's dtype on the way.
        out = torch.mm(x, self._weight.T, out_dtype=self._output_dtype)
        return out if bias is None else out + bias
