"""An attention layer over a deliberately hostile cache, for the attention tests."""

from dataclasses import replace
from itertools import accumulate

import torch

from tests.kernels import reference
from tokenshard.kernels.cache_formats import CODES, NAN_CODE
from tokenshard.kernels.interface import Batch, Canvases, KVCache
from tokenshard.utils import cdiv

NO_BLOCK = 2**31 - 1


def rotary_table(positions, dim):
    angles = torch.arange(positions)[:, None] * 10000 ** -(torch.arange(0, dim, 2) / dim)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def unwritten(shape, dtype):
    return torch.full(shape, NAN_CODE if dtype == CODES else torch.nan, dtype=dtype)


class PagedLayer:
    """Feeds `sequences`, each a qkv tensor [length, width], through rope and attention.

    The cache starts as NaN and its blocks are shuffled. The block table is stale past a sequence's
    end and before its window. There it points at another sequence's blocks, or with `stale` at that
    one block. The cache has the sequences' `dtype` unless it is given. One of codes has static
    `scales`, or else a scale for each token. `scoring` holds attention's sinks and cap.
    """

    def __init__(
        self,
        kernels,
        heads,
        sequences,
        *,
        block_size=16,
        norm=None,
        window=None,
        stale=None,
        dtype=None,
        scales=None,
        **scoring,
    ):
        self.kernels, self.heads, self.sequences = kernels, heads, sequences
        self.norm, self.window, self.stale = norm, window, stale
        self.scale, self.scoring = heads.dim**-0.5, scoring
        self.fed = [0] * len(sequences)
        longest = max(map(len, sequences))
        self.rotary = rotary_table(longest, heads.dim)
        shape = (len(sequences) + 1, longest // block_size + 2)  # slot 0 is nobody's
        self.tables = torch.randperm(shape[0] * shape[1], dtype=torch.int32).view(shape)
        blocks, dtype = self.tables.numel(), dtype or sequences[0].dtype
        shapes = kernels.block_shapes(heads, block_size, dtype)
        keys, values = (unwritten((blocks, *shape), dtype) for shape in shapes)
        if dtype == CODES:
            per_token = unwritten((blocks, 2, heads.kv, block_size), torch.float32)
            scales = torch.tensor(scales) if scales else per_token
        self.cache = KVCache(keys, values, self.tables, block_size, scales)

    def step(self, counts, slack=0, attend=True, canvases=()):
        """Advance each sequence by its count; return (queries, outputs), each split by sequence.

        `slack` loosens `max_length`, as a plan made ahead of time does. The sequences that
        are listed in `canvases` attend both ways among their rows.
        """
        spans = [(i, self.fed[i], self.fed[i] + n) for i, n in enumerate(counts) if n]
        tables, size = self.tables.roll(1, 0), self.cache.block_size
        if self.stale is not None:
            tables.fill_(self.stale)
        for i, start, end in spans:
            first_seen = max(start + 1 - self.window, 0) if self.window else 0
            held = slice(first_seen // size, cdiv(end, size))
            tables[i + 1, held] = self.tables[i + 1, held]
            self.fed[i] = end
        rows = [(i + 1, position) for i, start, end in spans for position in range(start, end)]
        batch = Batch(
            slots=torch.tensor([slot for slot, _ in rows], dtype=torch.int64),
            positions=torch.tensor([position for _, position in rows], dtype=torch.int64),
            row_starts=torch.tensor([0, *accumulate(n for n in counts if n)]),
            max_rows=max(counts),
            max_length=max(self.fed) + slack,
        )
        qkv = torch.cat([self.sequences[0][:0], *(self.sequences[i][a:b] for i, a, b in spans)])
        kernels, heads, cache = self.kernels, self.heads, replace(self.cache, block_tables=tables)
        queries = kernels.rope_and_cache(qkv, self.rotary, self.norm, heads, batch, cache)
        starts = torch.full((len(tables),), -1)
        for i in canvases:
            starts[i + 1] = self.fed[i] - counts[i]
        both_ways = Canvases(starts, counts[canvases[0]]) if canvases else None
        outputs = queries
        if attend:
            outputs = kernels.attention(
                queries, heads, self.scale, batch, cache, self.window, both_ways, **self.scoring
            )
        return queries.split(counts), outputs.split(counts)

    def skip(self, counts):
        """Cache these rows without attending, which takes long in the interpreter."""
        self.step(counts, attend=False)

    def run(self, *steps):
        """Each sequence's outputs over these steps, or over one step that feeds everything."""
        steps = steps or [[len(sequence) for sequence in self.sequences]]
        outputs = [self.step(counts)[1] for counts in steps]
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]


def sequences(heads, lengths, dtype=torch.float32):
    width = (heads.queries + 2 * heads.kv) * heads.dim
    return [torch.randn(length, width).to(dtype) for length in lengths]


def expected(layer, qkv):
    queries, keys, values = reference.rope(qkv, layer.rotary, layer.norm, layer.heads)
    outputs = reference.attention(queries, keys, values, layer.heads, layer.window, **layer.scoring)
    return queries.flatten(1), outputs
