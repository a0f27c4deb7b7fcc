"""Calls every CUDA kernel with real models' shapes, on tensors that hold no data."""

from dataclasses import dataclass

import torch

from tokenshard.kernels import cuda
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache
from tokenshard.kernels.sampling import Filters, History, Penalties
from tokenshard.kernels.tokens import SampledRows, TokenTable
from tokenshard.utils import cdiv


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    queries: int
    kv: int
    dim: int
    vocab: int
    head_norm: bool


MODELS = {
    "Llama-3-8B": Model(4096, 14336, 32, 8, 128, 128256, head_norm=False),
    "Qwen3-32B": Model(5120, 25600, 64, 8, 128, 151936, head_norm=True),
}


@dataclass(frozen=True)
class Step:
    """All that may vary from one step to the next."""

    sequences: int = 1
    rows_each: int = 1
    length: int = 1
    skew: int = 0  # elements by which each tensor is shifted within its buffer
    top_logprobs: int = 0
    asked_ids: int = 0
    masked: bool = False


STEPS = [
    Step(),
    Step(sequences=0),
    Step(sequences=16, length=4096, top_logprobs=16, asked_ids=1, masked=True),
    Step(sequences=7, rows_each=5, length=700, skew=1, top_logprobs=1, asked_ids=16),
    Step(sequences=65, length=32_768),
    Step(sequences=256, length=131_072, top_logprobs=5000, asked_ids=3),
    Step(sequences=3, rows_each=8191, length=20_000, skew=3, masked=True),
]


class Rank:
    """One rank's layer and sampler. Every projection is split by its output columns."""

    def __init__(self, model, dtype, device, size=1, index=0):
        def share(total):
            return range(total * index // size, total * (index + 1) // size)

        self.model, self.dtype, self.device = model, dtype, device
        group, held = model.queries // model.kv, share(model.queries)
        kv = held[-1] // group - held[0] // group + 1
        self.heads = Heads(len(held), kv, model.dim, group, held[0] % group)
        self.qkv_width = (len(held) + 2 * kv) * model.dim
        self.gate_up_width = 2 * len(share(model.intermediate))
        shapes = [
            (self.qkv_width, model.hidden, dtype),
            (len(share(model.hidden)), model.queries * model.dim, dtype),
            (self.gate_up_width, model.hidden, dtype),
            (len(share(model.hidden)), model.intermediate, dtype),
            (len(share(model.vocab)), model.hidden, torch.float32),
        ]
        self.linears = [
            (inputs, cuda.prepare_linear(self.new(dtype, outputs, inputs), None, output_dtype))
            for outputs, inputs, output_dtype in shapes
        ]

    def new(self, dtype, *shape, skew=0):
        size = torch.Size(shape).numel()
        return (
            torch.empty(skew + size, dtype=dtype, device=self.device)
            .narrow(0, skew, size)
            .view(shape)
        )

    def run(self, step):
        self.forward(step)
        self.sample(step)

    def forward(self, step):
        def new(dtype, *shape):
            return self.new(dtype, *shape, skew=step.skew)

        model, heads, dtype = self.model, self.heads, self.dtype
        rows = step.sequences * step.rows_each
        for inputs, linear in self.linears:
            linear(new(dtype, rows, inputs))
        hidden = new(dtype, rows, model.hidden)
        cuda.add_rms_norm(hidden, hidden, new(torch.float32, model.hidden), 1e-5)
        self.linears[2][1].silu_mul(hidden)

        batch = Batch(
            slots=new(torch.int64, rows),
            positions=new(torch.int64, rows),
            row_starts=new(torch.int64, step.sequences + 1),
            max_rows=step.rows_each,
            max_length=step.length,
        )
        tokens = new(torch.int32, rows)
        cuda.pad_batch(tokens, batch, tokens, batch, 256)
        keys, values = (self.new(dtype, 9, *shape) for shape in cuda.block_shapes(heads, 16, dtype))
        tables = new(torch.int32, 256, cdiv(step.length, 16))
        cache, weight = KVCache(keys, values, tables, 16), new(torch.float32, model.dim)
        norm = HeadNorm(weight, weight, 1e-6) if model.head_norm else None
        qkv, rotary = new(dtype, rows, self.qkv_width), new(torch.float32, step.length, model.dim)
        queries = cuda.rope_and_cache(qkv, rotary, norm, heads, batch, cache)
        cuda.attention(queries, heads, heads.dim**-0.5, batch, cache, None)

    def sample(self, step):
        def new(dtype, *shape):
            return self.new(dtype, step.sequences, *shape, skew=step.skew)

        vocab = self.model.vocab
        scores = new(torch.float32, vocab + step.skew).narrow(1, 0, vocab)
        integers, singles, doubles = new(torch.int64), new(torch.float32), new(torch.float64)
        history = History(new(torch.int32, step.length), integers, integers, integers)
        cuda.penalise(scores, history, Penalties(singles, singles, singles))
        kept = cuda.draw(scores, Filters(doubles, doubles, integers, doubles), integers).kept
        ids = new(torch.int32, step.asked_ids)
        cuda.rank(scores, kept if step.masked else None, doubles, ids, step.top_logprobs)
        cuda.bitmap_ids(kept, step.top_logprobs)
        cuda.noise(integers, integers, integers)
        table = TokenTable(history.tokens, integers, new(torch.int32), max_drafts=4)
        cuda.next_rows(table, integers, self.new(torch.int64, step.sequences + 1))
        cuda.commit_tokens(table, integers, new(torch.int32), SampledRows(*[integers] * 5))


WORKLOADS = Rank, MODELS
SWEPT = {"Llama-3-8B": 8}
