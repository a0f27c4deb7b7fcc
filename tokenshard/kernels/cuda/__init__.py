"""The Triton backend. With TRITON_INTERPRET=1 set before import, it runs on CPU tensors."""

from tokenshard.kernels.cuda.activation import activate, soft_cap
from tokenshard.kernels.cuda.add import add, add_gated, mix_rows
from tokenshard.kernels.cuda.attention import attention
from tokenshard.kernels.cuda.bitmaps import bitmap_ids
from tokenshard.kernels.cuda.codes import multiplies_codes
from tokenshard.kernels.cuda.conv import causal_conv
from tokenshard.kernels.cuda.draw import draw, fused_sampler
from tokenshard.kernels.cuda.experts import prepare_experts_down, prepare_experts_gate_up
from tokenshard.kernels.cuda.gated_delta import gated_delta, mamba2
from tokenshard.kernels.cuda.indexer import index_candidates, keep_best
from tokenshard.kernels.cuda.latent import cache_keys, multiply_heads, norm_and_rotate
from tokenshard.kernels.cuda.latent_attention import attend_latents, finish_partials, merge_partials
from tokenshard.kernels.cuda.lora import group_by_adapter, prepare_low_rank
from tokenshard.kernels.cuda.matmul import prepare_linear
from tokenshard.kernels.cuda.norm import add_rms_norm, rms_norm
from tokenshard.kernels.cuda.penalties import penalise
from tokenshard.kernels.cuda.rank import rank
from tokenshard.kernels.cuda.recording import (
    REPLAYS_FEWER_ROWS,
    capturer,
    keep_read_rows,
    record,
    run_torch,
)
from tokenshard.kernels.cuda.rope import block_shapes, head_squares, rope_and_cache
from tokenshard.kernels.cuda.rounding import round_inputs
from tokenshard.kernels.cuda.routing import route, scale_routes
from tokenshard.kernels.cuda.runtime import reads_blocks
from tokenshard.kernels.cuda.softmax import softmax
from tokenshard.kernels.cuda.tokens import commit_tokens, next_rows, noise, pad_batch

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
