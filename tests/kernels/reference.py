"""Each kernel in plain float64. The sampler's references take one row, as a list of floats."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate

import numpy as np
import torch

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.sampling import BITMAP_WORD, MASS_BITS
from tokenshard.utils import cdiv


def linear(x, weight, bias):
    return x.double() @ weight.double().T + (0 if bias is None else bias.double())


def rms_norm(x, weight, eps, bias=None, groups=1):
    x = x.double().unflatten(-1, (groups, -1))
    x = x if bias is None else x - x.mean(-1, keepdim=True)
    normed = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight.double()
    return normed if bias is None else normed + bias.double()


def activate(x, activation):
    curve = {
        Curve.IDENTITY: lambda x: x,
        Curve.SIGMOID: torch.sigmoid,
        Curve.SILU: lambda x: x * (activation.slope * x).sigmoid(),
        Curve.GELU_TANH: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
        Curve.GELU_ERF: torch.nn.functional.gelu,
        Curve.SQUARED_RELU: lambda x: x.relu().square(),
    }[activation.curve]
    if not activation.gated:
        return curve(x.double())
    (gate, up), limit = x.double().chunk(2, dim=-1), activation.limit
    return curve(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + activation.shift)


def route(logits, k, renormalise):
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = logits.double().softmax(1).gather(1, ids)
    return ids, weights / weights.sum(1, keepdim=True) if renormalise else weights


def experts_gate_up(x, weight, ids, activation=Activation.SILU, bias=None):
    """`weight` is [experts, activation.inputs * width, hidden], and `bias` lacks the last axis."""
    products = torch.einsum("ri,rkoi->rko", x.double(), weight.double()[ids])
    return activate(products + (0 if bias is None else bias[ids]), activation).flatten(1)


def experts_down(x, weight, ids, shares, bias=None):
    """`weight` is [experts, hidden, width], and `bias` [experts, hidden]."""
    by_choice = x.double().unflatten(1, (ids.shape[1], -1))
    products = torch.einsum("rki,rkoi->rko", by_choice, weight.double()[ids])
    return ((products + (0 if bias is None else bias[ids])) * shares[:, :, None]).sum(1)


def rotate(x, rotary):
    """`x` is [rows, heads, dim], and `rotary` [rows, dim] holds each row's cosines and sines."""
    first, second = x.double().chunk(2, dim=-1)
    cos, sin = rotary.double()[:, None].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rope(qkv, rotary, norm, heads):
    """Queries, keys and values, each [rows, heads, dim], of one sequence from its start."""
    split = qkv.double().unflatten(1, (-1, heads.dim))
    queries, keys, values = split.split([heads.queries, heads.kv, heads.kv], dim=1)
    if norm is not None:
        queries = rms_norm(queries, norm.query_weight, norm.eps)
        keys = rms_norm(keys, norm.key_weight, norm.eps)
        if norm.value_weight is not None:
            values = rms_norm(values, norm.value_weight, norm.eps)
    if rotary is None:
        return queries, keys, values
    return rotate(queries, rotary[: len(qkv)]), rotate(keys, rotary[: len(qkv)]), values


def attention(queries, keys, values, heads, window, scale=None, sinks=None, soft_cap=None):
    """[rows, queries * dim] for one whole sequence, given as `rope` returns it."""
    kv_head = (torch.arange(heads.queries) + heads.offset) // heads.group
    scores = torch.einsum("qhd,khd->hqk", queries, keys[:, kv_head]) * (scale or heads.dim**-0.5)
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    age = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
    scores = scores.masked_fill((age < 0) | (age >= (window or math.inf)), -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values[:, kv_head]).flatten(1)


def float32(x):
    with np.errstate(over="ignore"):
        return float(np.float32(x))


def penalise(row, prompt, output, repetition, frequency, presence):
    row = list(row)
    for token in {*prompt, *output}:
        x = float32(row[token] / repetition if row[token] > 0 else row[token] * repetition)
        if token in output:
            x = float32(float32(x - float32(frequency * output.count(token))) - presence)
        row[token] = x
    return row


def best_first(row):
    """The ids of the finite scores: score descending, then id ascending."""
    return sorted((i for i, x in enumerate(row) if x > -math.inf), key=lambda i: -row[i])


def masses(row, ids, temperature):
    peak = max(row)
    gaps = (float32((row[i] - peak) * (1 / (temperature or 1))) for i in ids)
    return [round(math.exp(gap) * 2**MASS_BITS) for gap in gaps]


def kept(row, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    """The ids that the filters keep, ascending."""
    ids = best_first(row)
    if temperature == 0:
        return ids[:1]
    if min_p > 0:
        floor = float32(max(row) + temperature * math.log(min_p))
        ids = [i for i in ids if row[i] >= floor]
    if top_k > 0:
        ids = ids[:top_k]
    if top_p < 1:
        sums = list(accumulate(masses(row, ids, temperature)))
        ids = ids[: bisect_left(sums, max(1, math.ceil(top_p * sums[-1]))) + 1]
    return sorted(ids)


def token(row, ids, temperature, noise):
    """The draw among the ascending `ids`, for `noise` in [0, 2**64)."""
    sums = list(accumulate(masses(row, ids, temperature)))
    return ids[bisect_right(sums, noise * sums[-1] >> 64)]


def log_mass(row, ids, temperature):
    return math.log(sum(masses(row, ids, temperature)) / 2**MASS_BITS)


def place(row, token):
    """A token's score and rank."""
    score = row[token] if token >= 0 else -math.inf
    return score, sum(x >= score for x in row)


def bitmap(id_lists, vocab):
    """int32 [rows, words] with these ids set."""
    bits = np.zeros((len(id_lists), cdiv(vocab, BITMAP_WORD) * BITMAP_WORD), dtype=bool)
    for row, ids in zip(bits, id_lists, strict=True):
        row[list(ids)] = True
    return torch.tensor(np.packbits(bits, axis=1, bitorder="little").view(np.int32))


def bitmap_ids(words):
    """The set bits of one row of a bitmap, ascending."""
    return np.flatnonzero(
        np.unpackbits(words.cpu().numpy().view(np.uint8), bitorder="little")
    ).tolist()
