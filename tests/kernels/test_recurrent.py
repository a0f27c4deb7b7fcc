"""The causal convolution and both recurrences, against float64 and under any chunking."""

from itertools import accumulate

import pytest
import torch
from torch.nn.functional import conv1d, silu, softplus

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.paged import rotary_table
from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.interface import Batch, HeadNorm, Heads, KVCache
from tokenshard.kernels.recurrent import ConvState, DeltaState, DeltaWeights, MambaWeights

KEY, VALUE, TAPS = 20, 35, 4
HEADS = Heads(queries=3, kv=2, dim=KEY, group=2, offset=1)  # as a rank in the middle has them
CHANNELS, GATES = 2 * 2 * KEY + 3 * VALUE, 3 * (VALUE + 2)


def batch_of(spans):
    """Of (slot, start, end) for each sequence."""
    rows = [(slot, position) for slot, start, end in spans for position in range(start, end)]
    slots, positions = torch.tensor(rows).T.contiguous()
    counts = [end - start for _, start, end in spans]
    return Batch(slots, positions, torch.tensor([0, *accumulate(counts)]), max(counts), 64)


class Layer:
    """Both operations over two slots, whose state starts as NaN."""

    def __init__(self, kernels, dtype, rollback):
        def stale(*shape, dtype=torch.float32):
            return torch.full((3, *shape), torch.nan, dtype=dtype)

        generator = torch.Generator(torch.get_default_device()).manual_seed(1)
        self.filter = torch.randn(TAPS, CHANNELS, generator=generator)
        a_log, dt_bias = torch.randn(2, 3, generator=generator)
        self.weights = DeltaWeights(
            a_log - 2, dt_bias, torch.randn(VALUE, generator=generator), 1e-6
        )
        self.kernels, entries = kernels, torch.tensor([[2], [0]], dtype=torch.int32)
        self.conv = ConvState(stale(TAPS - 1 + rollback, CHANNELS, dtype=dtype), entries)
        lengths = torch.full((3, 3), 2**30, dtype=torch.int32)
        pending = stale(3, max(1, rollback), KEY + VALUE + 2)
        self.delta = DeltaState(stale(3, KEY, VALUE), lengths, pending, entries, rollback)

    def __call__(self, spans, x):
        """`x` is [rows, CHANNELS + GATES]."""
        batch, (x, gates) = batch_of(spans), (t.contiguous() for t in x.split(CHANNELS, dim=1))
        qkv = self.kernels.causal_conv(x, self.filter, batch, self.conv)
        return qkv, self.kernels.gated_delta(qkv, gates, self.weights, HEADS, batch, self.delta)


class MambaLayer(Layer):
    """It leaves the last gates of `x` unread."""

    def __call__(self, spans, x):
        batch, (x, gates) = batch_of(spans), (t.contiguous() for t in x[:, :-3].split(CHANNELS, 1))
        cbx = self.kernels.causal_conv(x, self.filter, batch, self.conv)
        a_log, dt_bias, skip = self.weights.a_log, self.weights.dt_bias, self.weights.norm[:3]
        self.mamba = MambaWeights(a_log, dt_bias, skip, (0.3, 1.2))
        return cbx, self.kernels.mamba2(cbx, gates, self.mamba, HEADS, batch, self.delta)


def mamba2(cbx, gates, weights):
    c, b, x = cbx.double().split([2 * KEY, 2 * KEY, 3 * VALUE], dim=1)
    c, b = (each.view(-1, 2, KEY)[:, [0, 1, 1]] for each in (c, b))
    z, dt = gates.double().split([3 * VALUE, 3], dim=1)
    steps = softplus(dt + weights.dt_bias).clamp(*weights.dt_limits)[:, :, None, None]
    state, reads = torch.zeros(3, KEY, VALUE, dtype=torch.float64), []
    for t, value in enumerate(x.view(-1, 3, VALUE)):
        state = state * (-weights.a_log.double().exp()[:, None, None] * steps[t]).exp()
        state = state + steps[t] * b[t, :, :, None] * value[:, None]
        reads.append(torch.einsum("hk,hkv->hv", c[t], state) + weights.skip[:, None] * value)
    return torch.stack(reads).flatten(1) * silu(z)


def test_mamba2_matches_reference(typed_kernels):
    kernels, dtype = typed_kernels
    layer, x = MambaLayer(kernels, dtype, 0), (torch.randn(9, CHANNELS + GATES) / 2).to(dtype)
    cbx, out = layer([(1, 0, 9)], x)
    assert_near(out, mamba2(cbx, x[:, CHANNELS:-3], layer.mamba))


def gated_delta(qkv, gates, weights):
    q, k, v = qkv.double().split([2 * KEY, 2 * KEY, 3 * VALUE], dim=1)
    q, k = (x.view(-1, 2, KEY)[:, [0, 1, 1]] for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    z, b, a = gates.double().split([3 * VALUE, 3, 3], dim=1)
    decay = (-weights.a_log.double().exp() * softplus(a + weights.dt_bias)).exp()
    state, reads = torch.zeros(3, KEY, VALUE, dtype=torch.float64), []
    for t, value in enumerate(v.view(-1, 3, VALUE)):
        state = state * decay[t, :, None, None]
        delta = b[t, :, None].sigmoid() * (value - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * delta[:, None]
        reads.append(torch.einsum("hk,hkv->hv", q[t] * KEY**-0.5, state))
    return reference.rms_norm(torch.stack(reads), weights.norm, weights.eps).flatten(1) * silu(z)


def test_both_match_their_references(typed_kernels):
    kernels, dtype = typed_kernels
    layer, x = Layer(kernels, dtype, 0), torch.randn(9, CHANNELS + GATES).to(dtype)
    qkv, out = layer([(1, 0, 9)], x)
    filters = layer.filter.T[:, None].double()
    convolved = conv1d(x[:, :CHANNELS].double().T, filters, padding=TAPS - 1, groups=CHANNELS)
    assert_near(qkv, silu(convolved[:, :9].T))
    assert_near(out, gated_delta(qkv, x[:, CHANNELS:], layer.weights))


@pytest.mark.parametrize("rollback", [0, 2])
@pytest.mark.parametrize("kind", [Layer, MambaLayer])
def test_chunks_neighbours_and_rejected_drafts_change_no_bit(kernels, kind, rollback):
    x = torch.randn(12, CHANNELS + GATES)
    whole = kind(kernels, x.dtype, 0)([(0, 0, 12)], x)[1]
    layer, outputs, start = kind(kernels, x.dtype, rollback), [], 0
    for step, end in enumerate([1, 2, 7, 8, 9, 12]):
        wrong = torch.randn(step % 3 if rollback else 0, CHANNELS + GATES)
        spans = [(0, step, step + 1), (1, start, end + len(wrong))]
        outputs.append(layer(spans, torch.cat([torch.randn_like(x[:1]), x[start:end], wrong]))[1])
        outputs[-1], start = outputs[-1][1 : 1 + end - start], end
    assert_same_bits(torch.cat(outputs), whole)


@pytest.mark.parametrize("curve", [Curve.IDENTITY, Curve.SILU])
def test_a_filter_may_have_a_bias_and_no_silu(typed_kernels, curve):
    kernels, dtype = typed_kernels
    layer, bias = Layer(kernels, dtype, 0), torch.randn(CHANNELS)
    x = torch.randn(9, CHANNELS).to(dtype)
    chunks = [
        kernels.causal_conv(x[a:b], layer.filter, batch_of([(1, a, b)]), layer.conv, bias, curve)
        for a, b in [(0, 2), (2, 9)]
    ]
    filters = layer.filter.T[:, None].double()
    convolved = conv1d(x.double().T, filters, bias.double(), padding=TAPS - 1, groups=CHANNELS)
    expected = reference.activate(convolved[:, :9].T, Activation(curve, gated=False))
    assert_near(torch.cat(chunks), expected)


def test_only_the_first_dimensions_rotate_if_the_table_is_narrower_than_a_head(kernels):
    heads, rotary = Heads(queries=2, kv=1, dim=40, group=2, offset=0), rotary_table(5, 12)
    qkv, norm = torch.randn(5, 4 * 40), HeadNorm(torch.randn(40), torch.randn(40), 1e-6)
    keys, values = (
        torch.zeros(1, *shape) for shape in kernels.block_shapes(heads, 16, torch.float32)
    )
    cache = KVCache(keys, values, torch.zeros(1, 1, dtype=torch.int32), 16)
    batch = batch_of([(0, 0, 5)])
    queries = kernels.rope_and_cache(qkv, rotary, norm, heads, batch, cache)

    def rotated(x, weight):
        low, high, rest = reference.rms_norm(x, weight, 1e-6).split([6, 6, 28], dim=2)
        cos, sin = rotary.double()[:, None].chunk(2, dim=2)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)

    q, k, v = qkv.view(5, 4, 40).split([2, 1, 1], dim=1)
    q, k = rotated(q, norm.query_weight), rotated(k, norm.key_weight)
    assert_near(queries, q.flatten(1))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().expand(5, 2, 40).transpose(0, 1) for x in (q, k, v)), is_causal=True
    )
    assert_near(
        kernels.attention(queries, heads, heads.dim**-0.5, batch, cache, None),
        expected.transpose(0, 1).flatten(1),
    )
