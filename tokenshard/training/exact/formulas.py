"""The derivative of each operation, as a torch formula that takes the kernel's own arguments.

A formula gives no value that anyone reads, so it may sum in any order. It need not round.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence, unpad_sequence

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.interface import Batch, Canvases, HeadNorm, Heads, SigmoidRouter
from tokenshard.kernels.latent import NO_CANDIDATE, PairRope, PrefixNorm
from tokenshard.kernels.recurrent import (
    QK_NORM_EPS,
    ConvState,
    DeltaState,
    DeltaWeights,
    MambaWeights,
)

_CHUNK = 128  # how many positions of a recurrence are differentiated at once
_CURVES: dict[Curve, Callable[[Tensor], Tensor]] = {
    Curve.IDENTITY: lambda x: x,
    Curve.SIGMOID: torch.sigmoid,
    Curve.SILU: F.silu,
    Curve.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Curve.GELU_ERF: F.gelu,
    Curve.SQUARED_RELU: lambda x: x.relu().square(),
}


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, groups: int = 1
) -> Tensor:
    runs = x.float().unflatten(-1, (groups, -1))
    normed = (F.rms_norm if bias is None else F.layer_norm)(runs, runs.shape[-1:], eps=eps)
    scaled = normed.flatten(-2) * weight
    return scaled if bias is None else scaled + bias


def activate(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    if activation.gated and up is None:
        x, up = x.chunk(2, dim=1)
    if (limit := activation.limit) < math.inf:
        x, up = x.clamp(max=limit), None if up is None else up.clamp(-limit, limit)
    slope = activation.slope
    value = _CURVES[activation.curve](x) if slope == 1 else x * (slope * x).sigmoid()
    return value if up is None else value * (up + activation.shift if activation.shift else up)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return cap * (logits / cap).tanh()


def add_gated(x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    return x + gates.sigmoid() * y


def mix_rows(x: Tensor, y: Tensor, factors: Tensor, batch: Batch, canvases: Canvases) -> Tensor:
    """Every row of a trainer's batch is causal."""
    return factors[0] * x + factors[1] * y


def route_weights(
    logits: Tensor, experts: Tensor, renormalise: bool, sigmoid: SigmoidRouter | None
) -> Tensor:
    """The weights of the `experts` that the kernel chose. The choice itself has no derivative."""
    if sigmoid is None and renormalise:
        return logits.gather(1, experts).softmax(1)
    chosen = (logits.sigmoid() if sigmoid else logits.softmax(1)).gather(1, experts)
    chosen = chosen / (chosen.sum(1, keepdim=True) + 1e-20) if renormalise else chosen
    return chosen * sigmoid.scale if sigmoid else chosen


def head_squares(qkv: Tensor, heads: Heads) -> Tensor:
    return qkv.unflatten(1, (-1, heads.dim))[:, : heads.queries + heads.kv].square().sum(2)


def attention_inputs(
    qkv: Tensor,
    rotary: Tensor | None,
    norm: HeadNorm | None,
    heads: Heads,
    batch: Batch,
    squares: Tensor | None = None,
    query_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of `rope_and_cache`, each [rows, heads, dim]."""
    counts = [heads.queries, heads.kv]
    q, k, v = qkv.unflatten(1, (-1, heads.dim)).split([*counts, heads.kv], dim=1)
    if norm and norm.spans_heads:
        assert squares is not None
        weights = norm.query_weight, norm.key_weight
        q, k = (
            x * (own.mean(1) / heads.dim + norm.eps).rsqrt()[:, None, None] * w.view(x.shape[1:])
            for x, own, w in zip((q, k), squares.split(counts, dim=1), weights, strict=True)
        )
    elif norm:
        q, k = rms_norm(q, norm.query_weight, norm.eps), rms_norm(k, norm.key_weight, norm.eps)
        v = v if norm.value_weight is None else rms_norm(v, norm.value_weight, norm.eps)
    if rotary is not None:
        cos, sin = rotary[batch.positions, None].chunk(2, dim=2)
        half = cos.shape[2]
        pieces = (x.split([half, half, heads.dim - 2 * half], dim=2) for x in (q, k))
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2) for a, b, rest in pieces)
    return q if query_scales is None else q * query_scales[batch.positions, None, None], k, v


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    seen: Tensor | None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """One sequence's attention, from [rows, heads, dim]. Without `seen` [rows, rows], causal."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    is_plain = sinks is None and not cap
    # Given grouped heads with a mask, in float32 or very wide, torch's GPU path keeps every score.
    if q.is_cuda or not is_plain:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if is_plain:
        out = F.scaled_dot_product_attention(
            q, k, v, seen, is_causal=seen is None, scale=scale, enable_gqa=True
        )
        return out[0].transpose(0, 1)
    scores = (q @ k.mT).float() * scale
    scores = soft_cap(scores, cap) if cap else scores
    scores = scores.where(within(q.shape[2], None, q.device) if seen is None else seen, -math.inf)
    total = scores.logsumexp(3, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks[:, None, None])
    return ((scores - total).exp().to(v.dtype) @ v)[0].transpose(0, 1)


def within(rows: int, window: int | None, device: torch.device) -> Tensor:
    """bool [rows, rows]: each row's own position, and the earlier ones in its window."""
    causal = torch.ones(rows, rows, dtype=torch.bool, device=device).tril()
    return causal.triu(1 - window) if window else causal


def among(candidates: Tensor) -> Tensor:
    """bool [rows, rows]: the positions that an indexer chose for each row of one sequence."""
    rows = len(candidates)
    positions = (~candidates & 0x7FFFFFFF).where(candidates != NO_CANDIDATE, rows)
    seen = torch.zeros(rows, rows + 1, dtype=torch.bool, device=candidates.device)
    return seen.scatter_(1, positions, True)[:, :rows]


def each_sequence(function: Callable[..., Tensor], batch: Batch, *tensors: Tensor) -> Tensor:
    lengths = batch.row_starts.diff().tolist()
    pieces = zip(*(tensor.split(lengths) for tensor in tensors), strict=True)
    return torch.cat([function(*piece) for piece in pieces])


def norm_and_rotate(
    x: Tensor, dim: int, norm: PrefixNorm | None, rope: PairRope | None, batch: Batch
) -> Tensor:
    x = x.unflatten(1, (-1, dim))
    if norm:
        normed, rest = x.tensor_split([len(norm.weight)], dim=2)
        x = torch.cat([rms_norm(normed, norm.weight, norm.eps, norm.bias), rest], dim=2)
    if rope:
        cos, sin = rope.table[batch.positions, None].chunk(2, dim=2)
        before, pairs, after = x.tensor_split([rope.start, rope.start + 2 * cos.shape[2]], dim=2)
        a, b = pairs.unflatten(2, (-1, 2)).unbind(3)
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(2)
        x = torch.cat([before, rotated, after], dim=2)
    return x.flatten(1)


def multiply_heads(x: Tensor, weight: Tensor) -> Tensor:
    inputs, rest = x.float().unflatten(1, (len(weight), -1)).tensor_split([weight.shape[1]], dim=2)
    return torch.cat([torch.einsum("rhi,hio->rho", inputs, weight.float()), rest], dim=2).flatten(1)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    batch: Batch,
    state: ConvState,
    bias: Tensor | None = None,
    curve: Curve = Curve.SILU,
) -> Tensor:
    total = x * weight[-1] if bias is None else x * weight[-1] + bias
    for back in range(1, len(weight)):
        total = total + x.roll(back, 0) * (batch.positions >= back)[:, None] * weight[-1 - back]
    return _CURVES[curve](total)


def gated_delta(
    qkv: Tensor, gates: Tensor, weights: DeltaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    count, keys = heads.queries, heads.kv * heads.dim
    q, k, v = qkv.float().tensor_split([keys, 2 * keys], dim=1)
    z, b, a = gates.float().tensor_split([v.shape[1], v.shape[1] + count], dim=1)
    q, k = (x.unflatten(1, (heads.kv, -1)).repeat_interleave(heads.group, 1) for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + QK_NORM_EPS).rsqrt() for x in (q, k))
    log_decay = -weights.a_log.exp() * F.softplus(a + weights.dt_bias)
    v = v.unflatten(1, (count, -1))
    read = linear_attention(batch, q * heads.dim**-0.5, k, v, log_decay, b.sigmoid())
    return rms_norm(read, weights.norm, weights.eps).flatten(1) * F.silu(z)


def mamba2(
    cbx: Tensor, gates: Tensor, weights: MambaWeights, heads: Heads, batch: Batch, state: DeltaState
) -> Tensor:
    keys = heads.kv * heads.dim
    c, b, x = cbx.float().tensor_split([keys, 2 * keys], dim=1)
    z, dt = gates.float().tensor_split([x.shape[1]], dim=1)
    c, b = (t.unflatten(1, (heads.kv, -1)).repeat_interleave(heads.group, 1) for t in (c, b))
    step = F.softplus(dt + weights.dt_bias).clamp(*weights.dt_limits)
    x = x.unflatten(1, (heads.queries, -1))
    read = linear_attention(batch, c, b, x * step[..., None], -weights.a_log.exp() * step)
    return (read + weights.skip[:, None] * x).flatten(1) * F.silu(z)


def linear_attention(
    batch: Batch, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> Tensor:
    """Each row's `q @ S`, where `S = S * exp(log_decay) + outer(k, u)`, a chunk of rows at once.

    `u` is `v`, or with `beta` the delta rule's `beta * (v - k @ S)`. The tensors are [rows, heads]
    or [rows, heads, dim].
    """
    lengths = batch.row_starts.diff().cpu()
    inputs = q, k, v, log_decay[..., None], *([] if beta is None else [beta[..., None]])
    padded = [pad_sequence(x.split(lengths.tolist()), True).transpose(1, 2) for x in inputs]
    state, outputs = q.new_zeros(len(lengths), *k.shape[1:], v.shape[2]), []
    for q, k, u, steps, *betas in zip(*(x.split(_CHUNK, dim=2) for x in padded), strict=True):
        since_start = steps.cumsum(2)
        causal = within(steps.shape[2], None, q.device)
        decay = (since_start - since_start.mT).where(causal, -math.inf).exp()
        for beta in betas:  # Each row's `u` depends on those of the chunk's earlier rows.
            target = beta * (u - (k * since_start.exp()) @ state)
            earlier = beta * (k @ k.mT) * decay
            u = torch.linalg.solve_triangular(earlier, target, upper=False, unitriangular=True)
        outputs.append((q * since_start.exp()) @ state + (q @ k.mT * decay) @ u)
        state = state * since_start[:, :, -1:].exp() + (k * decay[:, :, -1:].mT).mT @ u
    return torch.cat(unpad_sequence(torch.cat(outputs, 2).transpose(1, 2), lengths, True))
