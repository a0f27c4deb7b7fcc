"""The CPU backend: Numba kernels over explicit vectors. See `kernels.interface`."""

from functools import partial
from types import SimpleNamespace
from typing import cast

from tokenshard.kernels.cpu.activation import activate, soft_cap
from tokenshard.kernels.cpu.add import add, add_gated, mix_rows
from tokenshard.kernels.cpu.attention import attention
from tokenshard.kernels.cpu.conv import causal_conv
from tokenshard.kernels.cpu.draw import bitmap_ids, draw
from tokenshard.kernels.cpu.experts import prepare_experts_down, prepare_experts_gate_up
from tokenshard.kernels.cpu.gated_delta import gated_delta, mamba2
from tokenshard.kernels.cpu.indexer import index_candidates, keep_best
from tokenshard.kernels.cpu.integer_tiles import multiplies_codes
from tokenshard.kernels.cpu.latent import cache_keys, multiply_heads, norm_and_rotate
from tokenshard.kernels.cpu.latent_attention import attend_latents, finish_partials, merge_partials
from tokenshard.kernels.cpu.lora import group_by_adapter, prepare_low_rank
from tokenshard.kernels.cpu.matmul import BFLOAT16, Precision, prepare_linear
from tokenshard.kernels.cpu.norm import add_rms_norm, rms_norm
from tokenshard.kernels.cpu.penalties import penalise
from tokenshard.kernels.cpu.rank import rank
from tokenshard.kernels.cpu.recording import (
    REPLAYS_FEWER_ROWS,
    capturer,
    keep_read_rows,
    reads_blocks,
    record,
    run_torch,
)
from tokenshard.kernels.cpu.rope import block_shapes, head_squares, rope_and_cache
from tokenshard.kernels.cpu.rounding import round_inputs
from tokenshard.kernels.cpu.routing import route, scale_routes
from tokenshard.kernels.cpu.sampler import fused_sampler
from tokenshard.kernels.cpu.softmax import softmax
from tokenshard.kernels.cpu.tokens import commit_tokens, next_rows, noise, pad_batch
from tokenshard.kernels.interface import Kernels

__all__ = [
    "REPLAYS_FEWER_ROWS",
    "activate",
    "add",
    "add_gated",
    "add_rms_norm",
    "attend_latents",
    "attention",
    "bitmap_ids",
    "block_shapes",
    "cache_keys",
    "capturer",
    "causal_conv",
    "commit_tokens",
    "draw",
    "finish_partials",
    "fused_sampler",
    "gated_delta",
    "group_by_adapter",
    "head_squares",
    "index_candidates",
    "keep_best",
    "keep_read_rows",
    "mamba2",
    "merge_partials",
    "mix_rows",
    "multiplies_codes",
    "multiply_heads",
    "next_rows",
    "noise",
    "norm_and_rotate",
    "pad_batch",
    "penalise",
    "prepare_experts_down",
    "prepare_experts_gate_up",
    "prepare_linear",
    "prepare_low_rank",
    "rank",
    "reads_blocks",
    "record",
    "rms_norm",
    "rope_and_cache",
    "round_inputs",
    "route",
    "run_torch",
    "scale_routes",
    "soft_cap",
    "softmax",
]


def in_bfloat16(precision: Precision = BFLOAT16) -> Kernels:
    """This backend, with products that round their operands and the layout of a bfloat16 cache."""
    backend = SimpleNamespace(**{name: globals()[name] for name in __all__})
    backend.block_shapes = partial(block_shapes, pairs=True)
    for prepare in (
        prepare_linear,
        prepare_experts_gate_up,
        prepare_experts_down,
        prepare_low_rank,
    ):
        setattr(backend, prepare.__name__, partial(prepare, precision=precision))
    return cast(Kernels, backend)
