"""Grouped-query attention over the paged KV cache, split by query heads."""

from collections.abc import Sequence

from torch import Tensor

from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache
from tokenshard.layers.context import Context
from tokenshard.layers.linear import Columns, projection
from tokenshard.layers.state import Field
from tokenshard.protocol.states import Paged
from tokenshard.utils import cdiv


def own_heads(context: Context, heads: int, shared: int, dim: int) -> tuple[Heads, slice, slice]:
    """This rank's heads, with their range among all `heads` and among those that they share.

    A shared head, such as a KV head, is computed on each rank that has one of its readers.
    """
    own, group = context.own_columns(heads), heads // shared
    read = slice(own.start // group, cdiv(own.stop, group))
    counts = own.stop - own.start, read.stop - read.start
    return Heads(*counts, dim, group, own.start % group), own, read


class QKVParallelLinear:
    """Queries, keys and values, side by side."""

    def __init__(
        self,
        context: Context,
        names: Sequence[str],
        inputs: int,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        bias: bool,
    ) -> None:
        """`names` are those of the query, key and value projections."""
        self.heads, queries, kv = own_heads(context, query_heads, kv_heads, head_dim)
        columns = [
            Columns(name, total * head_dim, slice(own.start * head_dim, own.stop * head_dim))
            for name, total, own in zip(
                names, (query_heads, kv_heads, kv_heads), (queries, kv, kv), strict=True
            )
        ]
        self._matrix = projection(context, inputs, columns, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix(x)


class GatedQKVParallelLinear:
    """As `QKVParallelLinear`, where the query projection gives each head a query, then a gate."""

    def __init__(
        self,
        context: Context,
        names: Sequence[str],
        inputs: int,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        bias: bool,
    ) -> None:
        self.heads, own, kv = own_heads(context, query_heads, kv_heads, head_dim)
        query, *others = names
        starts = range(2 * own.start * head_dim, 2 * own.stop * head_dim, head_dim)
        halves = [
            Columns(query, 2 * query_heads * head_dim, slice(s, s + head_dim)) for s in starts
        ]
        kv_columns = slice(kv.start * head_dim, kv.stop * head_dim)
        keys_and_values = [Columns(name, kv_heads * head_dim, kv_columns) for name in others]
        self._qkv = projection(context, inputs, halves[::2] + keys_and_values, bias)
        self._gate = projection(context, inputs, halves[1::2], bias)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._qkv(x), self._gate(x)


class PagedAttention:
    """Norms and rotates queries and keys, caches keys and values, and attends to the cache."""

    def __init__(
        self, context: Context, state: str, heads: Heads, rotary: Tensor, norm: HeadNorm | None
    ) -> None:
        """`state` names one of the model's `states`, whose window this layer has."""
        self._kernels, self._heads, self._rotary, self._norm = context.kernels, heads, rotary, norm
        self._canvases = context.canvases
        self._pool = pool = context.pools[state]
        assert isinstance(pool.spec, Paged)
        self._window, shapes = (
            pool.spec.window,
            context.kernels.block_shapes(heads, pool.block_size),
        )
        self._index = pool.add_layer(*(Field(shape, context.model_dtype) for shape in shapes))

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        return self.attend(self.cache(qkv, batch), batch)

    def cache(self, qkv: Tensor, batch: Batch) -> Tensor:
        """Store the rows' keys and values, and return their queries."""
        cache = self._kv_cache()
        return self._kernels.rope_and_cache(
            qkv, self._rotary, self._norm, self._heads, batch, cache
        )

    def attend(self, queries: Tensor, batch: Batch) -> Tensor:
        heads, cache = self._heads, self._kv_cache()
        return self._kernels.attention(queries, heads, batch, cache, self._window, self._canvases)

    def _kv_cache(self) -> KVCache:
        keys, values = self._pool.layer(self._index)
        return KVCache(keys, values, self._pool.block_tables, self._pool.block_size)
