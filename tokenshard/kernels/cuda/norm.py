"""The RMS norm, alone or after a sum with the residual stream."""

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime


@runtime.kernel("x", "residual", "weight", "out")
def _add_rms_norm(
    x: tl.tensor,  # [blocks, rows, block_units * UNIT]
    residual: tl.tensor,  # [rows, HIDDEN], as is `out`; or None
    weight: tl.tensor,  # float32 [HIDDEN]
    out: tl.tensor,
    eps: tl.float32,
    block_units: tl.int32,
    UNIT: tl.constexpr,
    SCALE: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    inside = column < HIDDEN
    row, block = tl.program_id(0).to(tl.int64), block_units * UNIT
    at, skipped = row * HIDDEN + column, column // block * (tl.num_programs(0) - 1)
    total = tl.load(x + (row + skipped) * block + column, inside, 0.0).to(tl.float32) * SCALE
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
        # Normalise the sum as it is stored, which is what the next layer will add to.
        stored = total.to(residual.dtype.element_ty)
        total = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / HIDDEN + eps)
    if residual is not None:
        tl.store(residual + at, stored, inside)
    tl.store(out + at, total * scale * tl.load(weight + column, inside), inside)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    residual = runtime.align(residual)
    return _norm(x, residual, weight, eps, scale), residual


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x, None, weight, eps, 1.0)


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scale: float) -> Tensor:
    rows, hidden = x.shape[-2], len(weight)
    unit, out = runtime.block_unit(hidden), x.new_empty(rows, hidden)
    tile = triton.next_power_of_2(hidden)
    runtime.launch(
        _add_rms_norm,
        (rows,),
        runtime.align(x),
        residual,
        runtime.align(weight),
        out,
        eps,
        x.shape[-1] // unit,
        UNIT=unit,
        SCALE=scale,
        HIDDEN=hidden,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out
