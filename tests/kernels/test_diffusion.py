"""The operations that a diffusion model adds."""

import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits, strided
from tests.kernels.paged import NO_BLOCK, PagedLayer, sequences
from tests.kernels.sweeps import sweep
from tokenshard.kernels.interface import Batch, Canvases, HeadNorm, Heads
from tokenshard.kernels.sampling import Filters

HEADS = Heads(queries=2, kv=1, dim=8, group=2, offset=0)


# The second lies across a boundary at which the GPU splits a sequence between programs.
@sweep("canvas", quick=[(37, 35, 12), (505, 12, 3)], slow=[(1, 70, None)])
def test_a_canvas_sees_itself_and_the_window_of_its_first_row(kernels, canvas):
    start, length, window = canvas
    qkvs = sequences(HEADS, [start + length, 21])
    norm = HeadNorm(torch.rand(8) + 0.5, torch.rand(8) + 0.5, 0.01, torch.rand(8) + 0.5)
    layer = PagedLayer(kernels, HEADS, qkvs, norm=norm, window=window, stale=NO_BLOCK)
    layer.fed[0] = first_seen = max(0, start + 1 - window) if window else 0
    layer.skip([start - first_seen, 0])
    _, (denoised, causal) = layer.step([length, 21], canvases=[0])

    queries, keys, values = reference.rope(qkvs[0], layer.rotary, norm, HEADS)
    seen = slice(first_seen, None)
    shares = (queries[start:] @ keys[seen, 0].T * HEADS.dim**-0.5).softmax(-1)
    assert_near(denoised, (shares @ values[seen, 0]).flatten(1))
    layer.fed = [start, 0]
    assert_same_bits(layer.step([length, 0], canvases=[0])[1][0], denoised)
    assert_same_bits(layer.step([0, 21])[1][1], causal)


def test_norm_and_mix_match_reference(typed_kernels):
    kernels, dtype = typed_kernels
    (x, y), weight = torch.randn(2, 3, 37).to(dtype), torch.rand(37) + 0.5
    assert_near(kernels.rms_norm(x, weight, 0.01), reference.rms_norm(x, weight, 0.01))

    slots, factors = torch.tensor([2, 0, 1]), torch.rand(2, 2)
    batch, canvases = Batch(slots, slots, slots, 1, 3), Canvases(torch.tensor([-1, 0, 9]), 1)
    a, b = factors[[1, 0, 1]].double().split(1, dim=1)
    assert_near(kernels.mix_rows(x, y, factors.view(-1), batch, canvases), a * x + b * y)


def test_routes_are_scaled_by_their_experts(kernels):
    routes, scales = kernels.route(torch.randn(5, 7), 3, True, None), torch.rand(7)
    expected = routes.weights * scales[routes.experts]
    assert_same_bits(kernels.scale_routes(routes, scales).weights, expected)


def test_the_soft_cap_matches_reference_in_any_shard_and_keeps_nan(kernels):
    logits = 40 * torch.randn(3, 41)
    logits[0, :3] = torch.tensor([1e38, -1e38, 0])
    expected, shard = 30 * (logits.double() / 30).tanh(), logits[:, 5:].clone()
    nan = torch.tensor([[torch.nan]])
    logits, shard, nan = (kernels.soft_cap(each, 30.0) for each in (logits, shard, nan))
    assert_near(logits, expected)
    assert_same_bits(shard, logits[:, 5:])
    assert nan.isnan()


def test_softmax_and_entropy_match_reference(typed_kernels):
    kernels, dtype = typed_kernels
    scores, temperature = 3 * torch.randn(3, 283), torch.tensor([0.4, 2, 1e-6]).double()
    scores[0, ::2] = -torch.inf
    zeros = torch.zeros_like(temperature)
    filters = Filters(temperature, zeros, zeros.long(), zeros + 1)
    draw = kernels.draw(scores, filters, zeros.long())
    probabilities, entropy = kernels.softmax(strided(scores), temperature, draw, dtype)
    expected = (scores.double() / temperature[:, None]).softmax(1)
    assert probabilities.dtype == dtype
    assert_near(probabilities, expected)
    assert_near(entropy, torch.special.entr(expected).sum(1))
