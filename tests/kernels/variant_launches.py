"""Calls the CUDA kernels in the variants that some families need, with their published shapes."""

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache
from tokenshard.kernels.quantised import Encoding, QuantisedWeight
from tokenshard.kernels.recurrent import ConvState, DeltaState, MambaWeights


class VariantRank:
    """One rank's share, for a TP size that divides its heads."""

    def __init__(self, calls, dtype, device, size=1, index=0):
        self.calls, self.dtype, self.device, self.size = calls, dtype, device, size

    def run(self, step):
        self.rows = step.sequences * step.rows_each
        slots, starts = (self.new(n, dtype=torch.int64) for n in (self.rows, step.sequences + 1))
        self.batch = Batch(slots, slots, starts, step.rows_each, step.length)
        self.calls(self)

    def new(self, *shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=self.device)

    def x(self, width):
        return self.new(self.rows, width, dtype=self.dtype)

    def attend(self, queries, kv, dim, *, spans_heads=False, by_position=False, **scoring):
        heads = Heads(queries // self.size, max(1, kv // self.size), dim, queries // kv, 0)
        shapes = cuda.block_shapes(heads, 16, self.dtype)
        keys, values = (self.new(9, *shape, dtype=self.dtype) for shape in shapes)
        cache = KVCache(keys, values, self.new(256, 64, dtype=torch.int32), 16)
        qkv, norm, squares = self.x((heads.queries + 2 * heads.kv) * dim), None, None
        if spans_heads:
            cuda.head_squares(qkv, heads)
            weights = self.new(heads.queries * dim), self.new(heads.kv * dim)
            norm, squares = HeadNorm(*weights, 1e-6, spans_heads=True), self.new(0, queries + kv)
        rest = heads, self.batch, cache, squares, self.new(64) if by_position else None
        rotated = cuda.rope_and_cache(qkv, self.new(64, dim), norm, *rest)
        cuda.attention(rotated, heads, dim**-0.5, self.batch, cache, 128, **scoring)

    def experts(self, count, k, hidden, width, activation, weight, has_bias=False):
        first = count * activation.inputs * width // self.size
        second = count * hidden // self.size
        biases = [self.new(rows) if has_bias else None for rows in (first, second)]
        routes = cuda.route(self.new(self.rows, count), k, True, None)
        up = cuda.prepare_experts_gate_up(weight(first, hidden), count, activation, bias=biases[0])
        up(self.x(hidden), routes)
        down = cuda.prepare_experts_down(weight(second, width), count, bias=biases[1])
        down(self.x(k * width), routes)

    def floats(self, rows, columns):
        return self.new(rows, columns, dtype=self.dtype)

    def mxfp4(self, rows, columns):
        codes = self.new(rows, columns // 2, dtype=torch.uint8)
        scales = self.new(rows, columns // 32, dtype=torch.bfloat16)
        return QuantisedWeight(Encoding.E2M1, columns, 32, codes, scales, dtype=self.dtype)

    def convolve(self, channels, taps, bias, curve):
        ring = self.new(9, taps + 2, channels, dtype=self.dtype)
        state = ConvState(ring, self.new(257, 1, dtype=torch.int32))
        weight, bias = self.new(taps, channels), self.new(channels) if bias else None
        return cuda.causal_conv(self.x(channels), weight, self.batch, state, bias, curve)

    def mamba(self, count, groups, head_dim, state_dim):
        own, shared = count // self.size, max(1, groups // self.size)
        cbx = self.convolve(2 * shared * state_dim + own * head_dim, 4, True, Curve.SILU)
        lengths, entries = self.new(9, own, dtype=torch.int32), self.new(257, 1, dtype=torch.int32)
        pending = self.new(9, own, 3, state_dim + head_dim + 2)
        state = DeltaState(self.new(9, own, state_dim, head_dim), lengths, pending, entries, 3)
        weights = MambaWeights(*(self.new(own) for _ in range(3)), (0.0, torch.inf))
        heads = Heads(own, shared, state_dim, count // groups, 0)
        cuda.mamba2(cbx, self.x(own * (head_dim + 1)), weights, heads, self.batch, state)
        cuda.rms_norm(self.x(count * head_dim), self.new(count * head_dim), 1e-5, groups=groups)


def _gpt_oss(rank):
    rank.attend(64, 8, 64, sinks=rank.new(64))
    activation = Activation(Curve.SILU, slope=1.702, limit=7.0, shift=1.0)
    rank.experts(32, 4, 2880, 2880, activation, rank.mxfp4, has_bias=True)


def _nemotron(rank):
    relu2 = Activation(Curve.SQUARED_RELU, gated=False)
    rank.experts(128, 6, 2688, 1856, relu2, rank.floats)
    cuda.activate(rank.x(3712 // rank.size), relu2)
    rank.mamba(64, 8, 64, 128)


def _lfm2(rank):
    y = rank.convolve(2048 // rank.size, 3, False, Curve.IDENTITY)
    cuda.activate(y, Activation(Curve.IDENTITY), y)


def _pythia(rank):
    cuda.add_rms_norm(rank.x(5120), rank.x(5120), rank.new(5120), 1e-5, bias=rank.new(5120))
    cuda.activate(rank.x(20480 // rank.size), Activation(Curve.GELU_ERF, gated=False))


VARIANTS = {
    "gpt-oss-20b": _gpt_oss,
    "Gemma-2-27B": lambda rank: rank.attend(32, 16, 128, soft_cap=50.0),
    "Gemma-2-9B": lambda rank: rank.attend(16, 8, 256, soft_cap=50.0),
    "MiniMax-M2": lambda rank: rank.attend(48, 8, 128, spans_heads=True),
    "Ministral-3-8B": lambda rank: rank.attend(32, 8, 128, by_position=True),
    "Nemotron-3-Nano": _nemotron,
    "Granite-4.0-H-Small": lambda rank: rank.mamba(128, 1, 64, 128),
    "LFM2-1.2B": _lfm2,
    "Pythia-12B": _pythia,
}


WORKLOADS = VariantRank, VARIANTS
SWEPT = dict.fromkeys(["gpt-oss-20b", "Gemma-2-9B", "MiniMax-M2", "Nemotron-3-Nano"], 2)
