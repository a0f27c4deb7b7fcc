"""Calls the CUDA kernels that Qwen3.5 needs, with its shapes, on tensors that hold no data."""

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache
from tokenshard.kernels.recurrent import ConvState, DeltaState, DeltaWeights

# Gated DeltaNet's key and value heads, and then attention's query and KV heads.
HYBRIDS = {"Qwen3.5-0.8B": (16, 16, 8, 2), "Qwen3.5-35B": (16, 32, 16, 2)}
HEAD_DIM, ROTARY_DIM = 256, 64
DIM, TAPS, ROLLBACK = 128, 4, 3


class RecurrentRank:
    """One rank's share of both kinds of layer, for a TP size that divides its heads."""

    def __init__(self, shape, dtype, device, size=1, index=0):
        keys, values, queries, kv = shape
        self.attention_heads = Heads(
            queries // size, max(1, kv // size), HEAD_DIM, queries // kv, 0
        )
        self.heads = Heads(values // size, keys // size, DIM, values // keys, 0)
        self.dtype, self.device = dtype, device

    def new(self, *shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=self.device)

    def run(self, step):
        new, heads, rows = self.new, self.heads.queries, step.sequences * step.rows_each
        slots, starts = (new(n, dtype=torch.int64) for n in (rows, step.sequences + 1))
        batch = Batch(slots, slots, starts, step.rows_each, step.length)
        channels, entries = (2 * self.heads.kv + heads) * DIM, new(257, 1, dtype=torch.int32)
        conv = ConvState(new(9, TAPS - 1 + ROLLBACK, channels, dtype=self.dtype), entries)
        qkv = cuda.causal_conv(
            new(rows, channels, dtype=self.dtype), new(TAPS, channels), batch, conv
        )
        lengths, pending = new(9, heads, dtype=torch.int32), new(9, heads, ROLLBACK, 2 * DIM + 2)
        state = DeltaState(new(9, heads, DIM, DIM), lengths, pending, entries, ROLLBACK)
        weights = DeltaWeights(new(heads), new(heads), new(DIM), 1e-6)
        gates = new(rows, heads * (DIM + 2), dtype=self.dtype)
        cuda.gated_delta(qkv, gates, weights, self.heads, batch, state)
        self.attend(batch, step)

    def attend(self, batch, step):
        new, heads, dtype = self.new, self.attention_heads, self.dtype
        keys, values = (
            new(9, *shape, dtype=dtype) for shape in cuda.block_shapes(heads, 16, dtype)
        )
        cache = KVCache(keys, values, new(257, step.length // 16 + 1, dtype=torch.int32), 16)
        qkv = new(len(batch.slots), (heads.queries + 2 * heads.kv) * HEAD_DIM, dtype=dtype)
        norm, rotary = HeadNorm(new(HEAD_DIM), new(HEAD_DIM), 1e-6), new(step.length, ROTARY_DIM)
        cuda.rope_and_cache(qkv, None, norm, heads, batch, cache)
        queries = cuda.rope_and_cache(qkv, rotary, norm, heads, batch, cache)
        attended = cuda.attention(queries, heads, heads.dim**-0.5, batch, cache, None)
        cuda.activate(queries, Activation(Curve.SIGMOID), attended)


WORKLOADS = RecurrentRank, HYBRIDS
SWEPT = {"Qwen3.5-0.8B": 2}
