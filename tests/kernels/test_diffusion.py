"""The operations that a diffusion model adds."""

import pytest
import torch

from tests.kernels import reference
from tests.kernels.checks import assert_near, assert_same_bits
from tests.kernels.paged import NO_BLOCK, PagedLayer
from tests.kernels.test_attention import sequences
from tokenshard.kernels.interface import HeadNorm, Heads

HEADS = Heads(queries=2, kv=1, dim=8, group=2, offset=0)


@pytest.mark.parametrize(
    ("start", "length", "window"), [(1, 70, None), (37, 20, 12), (505, 12, 3), (510, 5, None)]
)
def test_a_canvas_sees_itself_and_the_window_of_its_first_row(kernels, start, length, window):
    qkvs = sequences(HEADS, [start + length, 21])
    norm = HeadNorm(torch.rand(8) + 0.5, torch.rand(8) + 0.5, 0.01, torch.rand(8) + 0.5)
    layer = PagedLayer(kernels, HEADS, qkvs, norm=norm, window=window, stale=NO_BLOCK)
    layer.skip([start, 0])
    _, (canvas, causal) = layer.step([length, 21], canvases=[0])

    queries, keys, values = reference.rope(qkvs[0], layer.rotary, norm, HEADS)
    seen = slice(max(0, start + 1 - window) if window else 0, None)
    shares = (queries[start:] @ keys[seen, 0].T * HEADS.dim**-0.5).softmax(-1)
    assert_near(canvas, (shares @ values[seen, 0]).flatten(1))
    layer.fed = [start, 0]
    assert_same_bits(layer.step([length, 0], canvases=[0])[1][0], canvas)
    assert_same_bits(layer.step([0, 21])[1][1], causal)


def test_gelu_matches_reference_alone_and_in_experts(typed_kernels):
    kernels, dtype = typed_kernels
    gate_up = (2 * torch.randn(3, 2 * 37)).to(dtype)
    gate_up[0, :2] = torch.tensor([-6e4, 40])
    assert_near(kernels.gelu_mul(gate_up), reference.gelu_mul(gate_up))

    x, weight = torch.randn(3, 24).to(dtype), (torch.randn(4, 2 * 19, 24) / 5).to(dtype)
    routes = kernels.route(torch.randn(3, 4), 2, True, None)
    products = torch.einsum("ri,rkoi->rko", x.double(), weight.double()[routes.experts])
    experts = kernels.prepare_experts_gate_up(weight.flatten(0, 1), 4, gelu=True)
    assert_near(experts(x, routes), reference.gelu_mul(products).flatten(1))
