"""Packing, reading and listing bitmaps of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.sampling import BITMAP_WORD

WORD = tl.constexpr(BITMAP_WORD)
LIST_TILE = tl.constexpr(4096)


@triton.jit
def load_bits(words: tl.tensor, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Whether each id is set in one row's `words`. It is false where `mask` is false."""
    return (tl.load(words + ids // WORD, mask, 0) >> (ids % WORD) & 1) != 0


@triton.jit
def pack_bits(bits: tl.tensor) -> tl.tensor:
    """Pack n booleans into int32 [n / 32]."""
    rows = tl.reshape(bits.to(tl.int32), (bits.shape[0] // WORD, WORD))
    return tl.sum(rows << tl.arange(0, WORD)[None, :], 1)


@runtime.kernel()
def _list_ids(
    bitmap: tl.tensor,  # int32 [rows, words]
    out: tl.tensor,  # int32 [rows, width], filled with -1
    words: tl.int32,
    width: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start, listed = width * 0, width * 0
    while (start < words * WORD) & (listed < width):
        ids = start + tl.arange(0, LIST_TILE)
        found = load_bits(bitmap + row * words, ids, ids < words * WORD)
        place = listed + tl.cumsum(found.to(tl.int32), 0) - 1
        tl.store(out + row * width + place, ids, found & (place < width))
        start, listed = start + LIST_TILE, tl.max(place) + 1


def bitmap_ids(bitmap: Tensor, width: int) -> Tensor:
    rows, words = bitmap.shape
    out = bitmap.new_full((rows, width), -1, dtype=torch.int32)
    runtime.launch(_list_ids, (rows,), bitmap, out, words, width, num_warps=8)
    return out
