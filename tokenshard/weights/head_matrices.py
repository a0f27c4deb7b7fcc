"""Latent attention's `kv_b_proj`, as the matrices of each head that its absorbed form needs."""

import torch
from torch import Tensor

from tokenshard.weights.parameters import TensorSlice


class HeadMatrices:
    """Each head's rows of the weight give its key, and then its value, from a latent.

    The key half is used transposed, so a quantised weight is widened as it loads.
    """

    def __init__(self, part: TensorSlice, key_dim: int, value_dim: int) -> None:
        self.parts: tuple[TensorSlice, ...] = (part,)
        self._dims, self._dtype = [key_dim, value_dim], torch.float32
        self._halves: list[Tensor] = []

    @property
    def keys(self) -> Tensor:
        """[heads, key_dim, latent]: turns a query into one that meets the latents."""
        return self._halves[0]

    @property
    def values(self) -> Tensor:
        """[heads, latent, value_dim]."""
        return self._halves[1]

    def fill(self, value: Tensor) -> bool:
        keys, values = value.unflatten(0, (-1, sum(self._dims))).split(self._dims, dim=1)
        given, in_place = (keys, values.transpose(1, 2)), bool(self._halves)
        if not in_place:
            dtype = value.dtype if value.is_cuda else torch.float32  # that of the activations
            self._halves = [value.new_empty(half.shape, dtype=dtype) for half in given]
        for target, half in zip(self._halves, given, strict=True):
            target.copy_(half)
        self._dtype = value.dtype
        return in_place

    def read(self) -> Tensor:
        joined = torch.cat([self.keys, self.values.transpose(1, 2)], dim=1)
        return joined.flatten(0, 1).to(self._dtype)

    def release(self) -> None:
        self._halves = []
