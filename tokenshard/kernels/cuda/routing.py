"""Chooses each row's experts, weighs them, and groups the choices by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.interface import Routes, SigmoidRouter
from tokenshard.utils import cdiv

TILE_ROWS = tl.constexpr(4)  # one for each warp
SCAN = tl.constexpr(1024)


@triton.jit
def _first_best(keys: tl.tensor, ids: tl.tensor, allowed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's best allowed key, and the lowest id that has it."""
    best = tl.max(tl.where(allowed, keys, -float("inf")), 1)[:, None]
    return best, tl.min(tl.where(allowed & (keys == best), ids, keys.shape[1]), 1)[:, None]


@triton.jit
def _drop_groups(
    keys: tl.tensor,
    expert: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Give minus infinity to all experts outside the best groups."""
    group, group_keys = expert // SIZE, tl.full(keys.shape, -float("inf"), tl.float32)
    for each in range(GROUPS):
        best, winner = _first_best(keys, expert, group == each)
        second, _ = _first_best(keys, expert, (group == each) & (expert != winner))
        group_keys = tl.where(group == each, best + second, group_keys)
    dropped = tl.full(keys.shape, 1, tl.int32)
    for _i in range(TOP_GROUPS):
        dropped = tl.where(group == _first_best(group_keys, group, dropped > 0)[1], 0, dropped)
    return tl.where(dropped > 0, -float("inf"), keys)


@runtime.kernel("logits")
def _choose_experts(
    logits: tl.tensor,  # float32 [rows, EXPERTS]
    experts: tl.tensor,  # int32 [rows, K]
    weights: tl.tensor,  # float32 [rows, K]
    log: tl.tensor,  # like `experts`, or None
    bias: tl.tensor,  # float32 [EXPERTS] for a `SigmoidRouter`, or None
    rows: tl.int32,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    expert = tl.arange(0, TILE_EXPERTS)[None, :]
    scores = tl.load(
        logits + row * EXPERTS + expert, (row < rows) & (expert < EXPERTS), -float("inf")
    )
    keys = scores
    if bias is not None:
        shares = tl.div_rn(1.0, 1 + tl.exp(-scores))
        keys = shares + tl.load(bias + expert, expert < EXPERTS, -float("inf"))
    keys = tl.where(keys == keys, keys, -float("inf"))
    if TOP_GROUPS < GROUPS:
        keys = _drop_groups(keys, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    # Each expert's place among the chosen, or K. Padding has the highest ids, so it never wins.
    place = tl.full((TILE_ROWS, TILE_EXPERTS), K, tl.int32)
    for i in range(K):
        place = tl.where(expert == _first_best(keys, expert, place == K)[1], i, place)

    if bias is None:
        shares = tl.exp(scores - tl.max(keys, 1)[:, None])
    if RENORMALISE or bias is None:
        total = tl.sum(tl.where(place < K, shares, 0.0) if RENORMALISE else shares, 1)[:, None]
        shares *= tl.div_rn(1.0, total + 1e-20)  # All the sigmoids may be zero.
    at, chosen = row * K + place, (row < rows) & (place < K)
    tl.store(experts + at, expert, chosen)
    tl.store(weights + at, shares * SCALE, chosen)
    if log is not None:
        tl.store(log + at, expert, chosen)


@runtime.kernel("experts")
def _group_by_expert(
    experts: tl.tensor,  # int32 [choices], as is `order`
    order: tl.tensor,
    ends: tl.tensor,  # int32 [programs]
    choices: tl.int32,
) -> None:
    """A program counts the choices of lower experts, and then lists those of its own."""
    own = tl.program_id(0)
    lower = tl.zeros((SCAN,), tl.int32)
    for start in range(0, choices, SCAN):
        choice = start + tl.arange(0, SCAN)
        lower += (tl.load(experts + choice, choice < choices, own) < own).to(tl.int32)
    end = tl.sum(lower)
    for start in range(0, choices, SCAN):
        choice = start + tl.arange(0, SCAN)
        found = (tl.load(experts + choice, choice < choices, -1) == own).to(tl.int32)
        tl.store(order + end + tl.cumsum(found) - 1, choice, found > 0)
        end += tl.sum(found)
    tl.store(ends + own, end)


def route(
    logits: Tensor,
    k: int,
    renormalise: bool,
    log: Tensor | None,
    sigmoid: SigmoidRouter | None = None,
) -> Routes:
    rows, count = logits.shape
    experts, weights = logits.new_empty(rows, k, dtype=torch.int32), logits.new_empty(rows, k)
    runtime.launch(
        _choose_experts,
        (cdiv(rows, TILE_ROWS.value),),
        runtime.align(logits),
        experts,
        weights,
        log,
        sigmoid.bias if sigmoid else None,
        rows,
        EXPERTS=count,
        K=k,
        RENORMALISE=renormalise,
        TILE_EXPERTS=triton.next_power_of_2(count),
        GROUPS=sigmoid.groups if sigmoid else 1,
        TOP_GROUPS=sigmoid.top_groups if sigmoid else 1,
        SCALE=sigmoid.scale if sigmoid else 1.0,
    )
    return Routes(experts, weights, *group_choices(experts, count))


def group_choices(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `order` and `ends` of `Routes`, for those of the int32 `keys` that are below `count`."""
    order, ends = keys.new_empty(keys.numel()), keys.new_empty(count)
    runtime.launch(_group_by_expert, (count,), keys, order, ends, keys.numel())
    return order, ends


@runtime.kernel()
def _scale_routes(
    weights: tl.tensor, experts: tl.tensor, scales: tl.tensor, choices: tl.int32
) -> None:
    at = tl.program_id(0) * SCAN + tl.arange(0, SCAN)
    inside = at < choices
    scale = tl.load(scales + tl.load(experts + at, inside, 0))
    tl.store(weights + at, tl.load(weights + at, inside) * scale, inside)


def scale_routes(routes: Routes, scales: Tensor) -> Routes:
    choices = routes.weights.numel()
    grid = (cdiv(choices, SCAN.value),)
    runtime.launch(_scale_routes, grid, routes.weights, routes.experts, scales, choices)
    return routes
