"""The CPU backend: Numba kernels over explicit vectors. See `kernels.interface`."""

from tokenshard.kernels.cpu.attention import attention, block_shapes, rope_and_cache
from tokenshard.kernels.cpu.draw import bitmap_ids, draw
from tokenshard.kernels.cpu.elementwise import add_rms_norm, silu_mul
from tokenshard.kernels.cpu.matmul import prepare_linear
from tokenshard.kernels.cpu.penalties import penalise
from tokenshard.kernels.cpu.rank import rank

__all__ = [
    "add_rms_norm",
    "attention",
    "bitmap_ids",
    "block_shapes",
    "draw",
    "penalise",
    "prepare_linear",
    "rank",
    "rope_and_cache",
    "silu_mul",
]
