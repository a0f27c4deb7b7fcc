"""Rounds keys and values to a cache's codes, and widens them again. See `kernels.cache_formats`.

No instruction here needs a GPU that knows FP8. What is widened is always the second operand of a
product, which tensor cores never read from registers that the loop goes on to overwrite.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels import cache_formats

LARGEST, NAN_CODE = tl.constexpr(cache_formats.LARGEST), tl.constexpr(cache_formats.NAN_CODE)
SCALE_OF_ZEROS = tl.constexpr(cache_formats.SCALE_OF_ZEROS)


def for_cache(queries: Tensor, cached: Tensor) -> Tensor:
    """The queries in the dtype of attention's products, which must not round the cache again."""
    return queries if cached.dtype in (queries.dtype, cache_formats.CODES) else queries.float()


@triton.jit
def scale_pointers(
    scales: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,
    place: tl.tensor,
    heads: tl.tensor,
    places: tl.tensor,
    PER_TOKEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the scales of a key and of its value lie."""
    if PER_TOKEN:
        of_key = scales + (block.to(tl.int64) * 2 * heads + head) * places + place
        of_value = of_key + heads * places
    else:
        of_key = scales + head
        of_value = of_key + heads
    return of_key, of_value


@triton.jit
def load_scale(pointer: tl.tensor, wanted: tl.tensor, PER_TOKEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointer, wanted, 0.0) if PER_TOKEN else tl.load(pointer)


@triton.jit
def choose_scale(
    pointer: tl.tensor, largest: tl.tensor, wanted: tl.tensor, PER_TOKEN: tl.constexpr
) -> tl.tensor:
    """The scale with which to write a head of this largest magnitude."""
    if PER_TOKEN:
        scale = tl.div_rn(largest, LARGEST)
        scale = tl.where(scale == 0, SCALE_OF_ZEROS, scale)
        tl.store(pointer, scale, wanted)
    else:
        scale = tl.load(pointer, wanted, 1.0)
    return scale


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.div_rn(tl.abs(x), scale), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    # Of a float32's 23 binary places, three are kept. Its exponent's bias is 120 more than E4M3's.
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # Subnormal codes count steps of 2**-9, which is the last place of 2**14.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    code = tl.where(size < 2.0**-6, subnormal, normal) | sign
    return tl.where(tl.abs(x) < float("inf"), code, NAN_CODE).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """As in `AS_FLOAT16`, but NaN's code carries into the exponent's top bit, and stays NaN."""
    wide = codes.to(tl.uint16)
    size = (wide & 0x7F) << 7
    bits = (wide >> 7 << 15) | size | ((size + 0x80) & 0x4000)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (scale * 256)
