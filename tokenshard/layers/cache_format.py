"""The dtype of one attention layer's cache, and where its scales are if it holds FP8 codes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenshard.api.config import KVCacheDType
from tokenshard.kernels.cache_formats import CODES
from tokenshard.layers.context import Context
from tokenshard.layers.state import Field
from tokenshard.protocol.kv_cache import CacheScheme, Scaling
from tokenshard.weights.parameters import TensorSlice, Vector


class CacheFormat:
    def __init__(
        self, context: Context, scheme: CacheScheme, layer: str, heads: int, own: slice
    ) -> None:
        """The layer caches `heads` KV heads in the whole model, and this rank those in `own`."""
        self.dtype, self._heads = _dtype_of(scheme, context), own.stop - own.start
        self._is_per_token = scheme.scaling is Scaling.PER_TOKEN
        self._static: Tensor | None = None
        if scheme.scaling is Scaling.UNIT:
            self._static = torch.ones(2, self._heads, device=context.device)
        elif scheme.scaling is Scaling.STORED:
            parts = [TensorSlice.of(f"{layer}.{n}", (heads,), own) for n in scheme.scale_names]
            self._static = context.add(Vector(parts, context.device)).tensor.view(2, -1)

    def fields(self, shapes: Sequence[tuple[int, ...]], positions: int) -> list[Field]:
        """Blocks of these shapes, then a block's scales if each of its positions has its own."""
        scales = [Field((2, self._heads, positions), torch.float32)] if self._is_per_token else []
        return [*(Field(shape, self.dtype) for shape in shapes), *scales]

    def scales(self, fields: Sequence[Tensor]) -> Tensor | None:
        """The scales for the kernels, given the layer's fields in its pool."""
        return fields[-1] if self._is_per_token else self._static


def _dtype_of(scheme: CacheScheme, context: Context) -> torch.dtype:
    if scheme.dtype is KVCacheDType.UNQUANTIZED:
        return context.model_dtype
    return CODES if scheme.scaling else getattr(torch, scheme.dtype)
