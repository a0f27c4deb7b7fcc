"""Chooses each row's experts, weighs them, and groups the choices by expert."""

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.cpu import activation, simd
from tokenshard.kernels.cpu.jit import helper, share, threads
from tokenshard.kernels.cpu.recording import activations, launch
from tokenshard.kernels.cpu.simd import LANES, first, load, store
from tokenshard.kernels.interface import Routes, SigmoidRouter

_NO_LOG = np.empty((0, 0), np.int32)


def route(
    logits: Tensor,
    k: int,
    renormalise: bool,
    log: Tensor | None,
    sigmoid: SigmoidRouter | None = None,
) -> Routes:
    rows, count = logits.shape
    experts, weights = activations(rows, k).view(torch.int32), activations(rows, k)
    logged = _NO_LOG if log is None else log.numpy()
    operands = experts.numpy(), weights.numpy(), logged, logits.numpy(), int(renormalise)
    if sigmoid:
        rule = sigmoid.bias.numpy(), sigmoid.top_groups, float(sigmoid.scale)
        scratch = (activations(threads(), width).numpy() for width in (count, sigmoid.groups))
        launch(_choose_by_sigmoid, rows, *operands, *rule, *scratch)
    else:
        launch(_choose, rows, *operands)
    return Routes(experts, weights, *group_choices(experts, count))


def group_choices(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `order` and `ends` of `Routes`, for int32 `keys` [rows, k] below `count`."""
    order = activations(*keys.shape).view(torch.int32).view(-1)
    ends = activations(1, count).view(torch.int32).view(-1)
    launch(_group, len(keys), order.numpy(), ends.numpy(), keys.numpy())
    return order, ends


def scale_routes(routes: Routes, scales: Tensor) -> Routes:
    tensors = routes.weights, routes.experts, scales
    launch(_scale_routes, len(routes.weights), *(tensor.numpy() for tensor in tensors))
    return routes


@helper
def _choose(
    part: int,
    parts: int,
    rows: int,
    experts: np.ndarray,
    weights: np.ndarray,
    log: np.ndarray,
    logits: np.ndarray,
    renormalise: int,
) -> None:
    k = experts.shape[1]
    for row in share(rows, part, parts):
        chosen, scores = experts[row], weights[row]
        _top_k(chosen, scores, logits[row])
        for i in range(k):
            scores[i] = logits[row, chosen[i]]
            if len(log):
                log[row, i] = chosen[i]
        peak, among = scores[0], scores if renormalise else logits[row]
        sums = simd.splat(0.0)
        for i in range(0, len(among), LANES):
            sums = sums + simd.exp(load(among, i, first(len(among) - i), -np.inf) - peak)
        total = simd.lane_sum(sums)
        for i in range(0, k, LANES):
            lanes = first(k - i)
            store(scores, i, lanes, simd.exp(load(scores, i, lanes, -np.inf) - peak) / total)


@helper
def _choose_by_sigmoid(
    part: int,
    parts: int,
    rows: int,
    experts: np.ndarray,
    weights: np.ndarray,
    log: np.ndarray,
    logits: np.ndarray,
    renormalise: int,
    bias: np.ndarray,
    top_groups: int,
    scale: float,
    expert_scores: np.ndarray,  # this and the next are scratch memory, a row for each part
    group_scores: np.ndarray,
) -> None:
    k, scores = experts.shape[1], expert_scores[part]
    for row in share(rows, part, parts):
        for i in range(0, len(scores), LANES):
            lanes = first(len(scores) - i)
            unbiased = activation.sigmoid(load(logits[row], i, lanes, 0.0))
            store(scores, i, lanes, unbiased + load(bias, i, lanes, 0.0))
        _drop_groups(scores, group_scores[part], top_groups)
        _top_k(experts[row], weights[row], scores)
        total = 1e-20  # All the sigmoids may be zero.
        for i in range(k):
            logit = simd.splat(logits[row, experts[row, i]])
            store(weights[row], i, 1, activation.sigmoid(logit))
            total += weights[row, i]
            if len(log):
                log[row, i] = experts[row, i]
        for i in range(k):
            weights[row, i] *= scale / total if renormalise else scale


@helper
def _drop_groups(scores: np.ndarray, groups: np.ndarray, kept: int) -> None:
    """Give minus infinity to all experts outside the `kept` best groups."""
    size = len(scores) // len(groups)
    for group in range(len(groups)):
        best = second = np.float32(-np.inf)
        for score in scores[group * size : (group + 1) * size]:
            if score > second:
                best, second = max(best, score), min(best, score)
        groups[group] = best + second
    for group, own in enumerate(groups):
        ahead = 0
        for other, score in enumerate(groups):
            ahead += score > own or (score == own and other < group)
        if ahead >= kept:
            scores[group * size : (group + 1) * size] = -np.inf


@helper
def _top_k(ids: np.ndarray, best: np.ndarray, logits: np.ndarray) -> None:
    """An insertion sort. An expert passes only those with a lower logit, which settles ties."""
    k = len(ids)
    for expert in range(len(logits)):
        logit = -np.inf if np.isnan(logits[expert]) else logits[expert]
        place = min(expert, k)
        while place > 0 and logit > best[place - 1]:
            if place < k:
                ids[place], best[place] = ids[place - 1], best[place - 1]
            place -= 1
        if place < k:
            ids[place], best[place] = expert, logit


@helper
def _group(
    part: int, parts: int, rows: int, order: np.ndarray, ends: np.ndarray, experts: np.ndarray
) -> None:
    """A counting sort, which is too little work to share between threads."""
    if part > 0:
        return
    k = experts.shape[1]
    for expert in range(len(ends)):
        ends[expert] = 0
    for row in range(rows):
        for i in range(k):
            ends[experts[row, i]] += 1
    start = 0
    for expert in range(len(ends)):
        ends[expert], start = start, start + ends[expert]
    for row in range(rows):
        for i in range(k):
            order[ends[experts[row, i]]] = row * k + i
            ends[experts[row, i]] += 1


@helper
def _scale_routes(
    part: int, parts: int, rows: int, weights: np.ndarray, experts: np.ndarray, scales: np.ndarray
) -> None:
    for row in share(rows, part, parts):
        for choice in range(weights.shape[1]):
            weights[row, choice] *= scales[experts[row, choice]]
