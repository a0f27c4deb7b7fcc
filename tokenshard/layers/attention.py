"""Grouped-query attention over the paged KV cache, split by query heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenshard.collectives.columns import gather_columns, span
from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache
from tokenshard.layers.cache_format import CacheFormat
from tokenshard.layers.context import Context
from tokenshard.layers.linear import Columns, RowParallelLinear, projection
from tokenshard.layers.rotary import QueryScaling, Rope
from tokenshard.protocol.states import Paged
from tokenshard.utils import cdiv

_OUTPUT_GATE = Activation(Curve.SIGMOID)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One kind of attention layer, in the whole model."""

    state: str  # one of `ModelSpec.states`, which also gives the sliding window
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores
    rope: Rope | None  # None if no dimension rotates; it may also cover only the first ones
    qkv_bias: bool = False
    output_bias: bool = False
    has_output_gate: bool = False  # `q_proj` gives each head a query and then a sigmoid gate.
    value_projection: str = "v_proj"
    has_sinks: bool = False  # `sinks` gives each head a score that takes a share of the softmax.
    soft_cap: float | None = None  # of the scaled scores
    query_scaling: QueryScaling | None = None


class Attention:
    """Projects, norms and rotates queries and keys, caches keys and values, and attends."""

    def __init__(
        self,
        context: Context,
        name: str,
        hidden: int,
        spec: AttentionSpec,
        norm: HeadNorm | None = None,
        kv_source: "Attention | None" = None,
    ) -> None:
        """With `kv_source`, the layer has only queries, and attends to that layer's cache."""
        self._kv_source = kv_source
        self._kernels, self._canvases = context.kernels, context.canvases
        self._scale, self._norm, dim = spec.scale, norm, spec.head_dim
        self._rotary = context.rotary_table(spec.rope) if spec.rope else None
        self._heads, own, kv = own_heads(context, spec.query_heads, spec.kv_heads, dim)
        self._squares = _HeadSquares(context, spec) if norm and norm.spans_heads else None
        self._query_scales = (
            context.query_scales(spec.query_scaling) if spec.query_scaling else None
        )
        self._soft_cap, self._sinks = spec.soft_cap, None
        if spec.has_sinks:
            self._sinks = context.own_vector(f"{name}.sinks", (spec.query_heads,), own)

        queries, gates = _query_columns(f"{name}.q_proj", spec, own)
        keys_and_values = [
            Columns(f"{name}.{part}", spec.kv_heads * dim, head_columns(kv, dim))
            for part in ("k_proj", spec.value_projection)
        ]
        columns = queries if kv_source else queries + keys_and_values
        self.project = projection(context, hidden, columns, bias=spec.qkv_bias)
        self._gate = projection(context, hidden, gates, bias=spec.qkv_bias) if gates else None
        self._out = RowParallelLinear(
            context, f"{name}.o_proj", spec.query_heads * dim, hidden, spec.output_bias, unit=dim
        )

        self._pool = pool = context.pools[spec.state]
        assert isinstance(pool.spec, Paged)
        self._window = pool.spec.window
        self._format: CacheFormat
        self._index: int
        if kv_source:
            self._format, self._index = kv_source._format, kv_source._index
            self._query_heads, dtype = replace(self._heads, kv=0), self._format.dtype
            self._no_keys, self._no_values = (
                torch.empty(0, *shape, dtype=dtype, device=context.device)
                for shape in context.kernels.block_shapes(self._query_heads, pool.block_size, dtype)
            )
            return
        self._format = stored = CacheFormat(context, context.kv_cache, name, spec.kv_heads, kv)
        shapes = context.kernels.block_shapes(self._heads, pool.block_size, stored.dtype)
        self._index = pool.add_layer(*stored.fields(shapes, pool.block_size))

    def cache(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        """Store the rows' keys and values. Returns their queries, and `x` if a gate needs it."""
        queries = self.store(self.project(x), batch)
        return (queries, x) if self._gate else (queries,)

    def store(self, qkv: Tensor, batch: Batch, source_qkv: Tensor | None = None) -> Tensor:
        """Cache the keys and values in what `project` gave, and return the queries.

        A layer with a `kv_source` takes that layer's projection too, and stores it again. This
        leaves the cache as it was, but shows exact training where the gradients belong.
        """
        heads, cache = self._heads, self._kv_cache()
        if self._kv_source:
            assert source_qkv is not None
            self._kv_source.store(source_qkv, batch)
            heads = self._query_heads
            cache = replace(cache, keys=self._no_keys, values=self._no_values)
        squares = self._squares(qkv, heads) if self._squares else None
        return self._kernels.rope_and_cache(
            qkv, self._rotary, self._norm, heads, batch, cache, squares, self._query_scales
        )

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> Tensor:
        """May return the ranks' blocks, as `Context.all_gather_blocks` does."""
        queries, cache = cached[0], self._kv_cache()
        seen, scoring = (self._window, self._canvases), (self._sinks, self._soft_cap)
        attended = self._kernels.attention(
            queries, self._heads, self._scale, batch, cache, *seen, *scoring
        )
        if self._gate:
            attended = self._kernels.activate(self._gate(cached[1]), _OUTPUT_GATE, attended)
        return self._out(attended)

    def _kv_cache(self) -> KVCache:
        pool, fields = self._pool, self._pool.layer(self._index)
        keys, values = fields[:2]
        return KVCache(
            keys, values, pool.block_tables, pool.block_size, self._format.scales(fields)
        )


class _HeadSquares:
    """The `head_squares` of all the model's heads, in order. The ranks exchange only these sums."""

    def __init__(self, context: Context, spec: AttentionSpec) -> None:
        group, counts = spec.query_heads // spec.kv_heads, context.widths(spec.query_heads)
        # Which of the model's heads each gathered column is. A shared key head comes twice.
        gathered: list[int] = []
        self._context, self._widths = context, []
        for rank in range(context.group.size):
            queries = range(spec.query_heads)[span(counts, rank)]
            keys = sorted({spec.query_heads + head // group for head in queries})
            gathered += [*queries, *keys]
            self._widths.append(len(queries) + len(keys))
        order = [gathered.index(head) for head in range(spec.query_heads + spec.kv_heads)]
        self._order = torch.tensor(order, device=context.device)

    def __call__(self, qkv: Tensor, heads: Heads) -> Tensor:
        kernels, own = self._context.kernels, self._context.kernels.head_squares(qkv, heads)
        return (
            own
            if len(self._widths) == 1
            else kernels.run_torch(self._gather, own, len(self._order))
        )

    def _gather(self, own: Tensor) -> Tensor:
        return gather_columns(self._context.group, own, self._widths).index_select(1, self._order)


def spanning_norm(context: Context, name: str, spec: AttentionSpec, eps: float) -> HeadNorm:
    """The `q_norm` and `k_norm` of a layer in which each is one norm over all heads."""
    _, own, kv = own_heads(context, spec.query_heads, spec.kv_heads, dim := spec.head_dim)
    query, key = (
        context.own_vector(f"{name}.{part}_norm.weight", (total * dim,), head_columns(heads, dim))
        for part, total, heads in (("q", spec.query_heads, own), ("k", spec.kv_heads, kv))
    )
    return HeadNorm(query, key, eps, spans_heads=True)


def head_norm(context: Context, name: str, head_dim: int, eps: float, shift: int = 0) -> HeadNorm:
    """The `q_norm` and `k_norm` of the attention layer `name`. `shift` is as in `RMSNorm`."""
    query, key = (context.vector(f"{name}.{part}_norm.weight", head_dim, shift) for part in "qk")
    return HeadNorm(query, key, eps)


def own_heads(context: Context, heads: int, shared: int, dim: int) -> tuple[Heads, slice, slice]:
    """This rank's heads, their range among all `heads`, and the range of `shared` heads they read.

    A shared head, such as a KV head, is computed on each rank that has one of its readers.
    """
    own, group = context.own_columns(heads), heads // shared
    read = slice(own.start // group, cdiv(own.stop, group))
    counts = own.stop - own.start, read.stop - read.start
    return Heads(*counts, dim, group, own.start % group), own, read


def head_columns(heads: slice, dim: int, origin: int = 0) -> slice:
    """The columns of these heads, where the first of all heads begins at `origin`."""
    return slice(origin + heads.start * dim, origin + heads.stop * dim)


def _query_columns(
    name: str, spec: AttentionSpec, own: slice
) -> tuple[list[Columns], list[Columns]]:
    """The columns of this rank's queries, and of their gates if there are any."""
    dim, width = spec.head_dim, spec.query_heads * spec.head_dim
    if not spec.has_output_gate:
        return [Columns(name, width, head_columns(own, dim))], []
    starts = range(2 * own.start * dim, 2 * own.stop * dim, dim)
    halves = [Columns(name, 2 * width, slice(start, start + dim)) for start in starts]
    return halves[::2], halves[1::2]
