"""The RMS norm and the layer norm, alone or after a sum with the residual stream."""

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime


@runtime.kernel("x", "residual", "weight", "bias", "out")
def _add_rms_norm(
    x: tl.tensor,  # [blocks, rows, block_units * UNIT]
    residual: tl.tensor,  # [rows, HIDDEN], as is `out`; or None
    weight: tl.tensor,  # float32 [HIDDEN], as is `bias`
    bias: tl.tensor,  # or None
    out: tl.tensor,
    eps: tl.float32,
    block_units: tl.int32,
    UNIT: tl.constexpr,
    SCALE: tl.constexpr,
    HIDDEN: tl.constexpr,
    RUN: tl.constexpr,  # the columns that share a norm
    TILE: tl.constexpr,
) -> None:
    column = tl.program_id(1) * RUN + tl.arange(0, TILE)
    inside = tl.arange(0, TILE) < RUN
    row, block = tl.program_id(0).to(tl.int64), block_units * UNIT
    at, skipped = row * HIDDEN + column, column // block * (tl.num_programs(0) - 1)
    total = tl.load(x + (row + skipped) * block + column, inside, 0.0).to(tl.float32) * SCALE
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
        # Normalise the sum as it is stored, which is what the next layer will add to.
        stored = total.to(residual.dtype.element_ty)
        total = stored.to(tl.float32)
    if bias is not None:
        total = tl.where(inside, total - tl.sum(total) / RUN, 0.0)
    scale = tl.rsqrt(tl.sum(total * total) / RUN + eps)
    if residual is not None:
        tl.store(residual + at, stored, inside)
    total = total * scale * tl.load(weight + column, inside)
    if bias is not None:
        total += tl.load(bias + column, inside)
    tl.store(out + at, total, inside)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    scale: float = 1.0,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    residual = runtime.align(residual)
    return _norm(x, residual, weight, bias, eps, scale, 1), residual


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, groups: int = 1
) -> Tensor:
    return _norm(x, None, weight, bias, eps, 1.0, groups)


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    scale: float,
    groups: int,
) -> Tensor:
    rows, hidden = x.shape[-2], len(weight)
    unit, out = runtime.block_unit(hidden), x.new_empty(rows, hidden)
    tile = triton.next_power_of_2(hidden // groups)
    runtime.launch(
        _add_rms_norm,
        (rows, groups),
        runtime.align(x),
        residual,
        runtime.align(weight),
        None if bias is None else runtime.align(bias),
        out,
        eps,
        x.shape[-1] // unit,
        UNIT=unit,
        SCALE=scale,
        HIDDEN=hidden,
        RUN=hidden // groups,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out
