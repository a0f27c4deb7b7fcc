"""Caches, states and experts past element 2**31 give the bits that they give at the start.

Only the ends of these buffers are ever touched, so the host gives them almost no memory.
"""

from dataclasses import replace

import pytest
import torch

from tests.kernels import test_latent, test_recurrent
from tests.kernels.checks import assert_same_bits
from tests.kernels.paged import PagedLayer, sequences
from tests.kernels.quantised import quantised_weight
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cache_formats import CODES
from tokenshard.kernels.interface import Heads, Routes
from tokenshard.utils import cdiv

pytestmark = pytest.mark.parametrize("kernels", ["triton"], indirect=True)


def enough(*tensors):
    """How many items put the next one past element 2**31, in each of these tensors."""
    return max(cdiv(2**31, tensor[0].numel()) for tensor in tensors)


def after(count, tensor):
    """A buffer in which the items of `tensor` follow so many others."""
    buffer = tensor.new_empty(count + len(tensor), *tensor.shape[1:])
    buffer[count:] = tensor
    return buffer


@pytest.mark.parametrize("dtype", [torch.bfloat16, CODES], ids=str)
def test_the_kv_cache(kernels, dtype):
    heads = Heads(queries=2, kv=2, dim=64, group=1, offset=0)
    qkvs = sequences(heads, [18], torch.bfloat16)
    near, far = (PagedLayer(kernels, heads, qkvs, dtype=dtype) for _ in range(2))
    count, names = enough(far.cache.keys), ["keys", "values", *["scales"] * (dtype == CODES)]
    far.cache = replace(far.cache, **{n: after(count, getattr(far.cache, n)) for n in names})
    far.tables += count
    assert_same_bits(far.run()[0], near.run()[0])


def test_the_latent_cache_and_its_indexer(kernels):
    keys, queries = torch.randn(20, test_latent.DIM).half(), torch.randn(1, test_latent.DIM).half()
    [near], batch = test_latent.shares(keys, 1), test_latent.batch_at(19)
    count = enough(near.keys)
    far = replace(near, keys=after(count, near.keys * 0), block_tables=near.block_tables + count)
    kernels.cache_keys(keys, test_latent.batch_at(*range(20)), far)

    def attend(cache):
        selected = test_latent.select(kernels, queries, torch.ones(1, 1), 5, batch, [cache])
        return test_latent.attend(kernels, queries, selected, batch, [cache])

    assert_same_bits(attend(far), attend(near))


def test_recurrent_states(kernels):
    near, far = (test_recurrent.Layer(kernels, torch.bfloat16, rollback=12) for _ in range(2))
    conv, delta = far.conv, far.delta
    count = enough(conv.inputs)
    far.conv = replace(conv, inputs=after(count, conv.inputs), entries=conv.entries + count)
    count = enough(delta.matrices, delta.pending)
    fields = {n: after(count, getattr(delta, n)) for n in ("matrices", "lengths", "pending")}
    far.delta = replace(delta, **fields, entries=delta.entries + count)
    x = torch.randn(14, test_recurrent.CHANNELS + test_recurrent.GATES).bfloat16()
    for start, end in (0, 13), (13, 14):
        assert_same_bits(*(layer([(0, start, end)], x[start:end])[1] for layer in (far, near)))


@pytest.mark.parametrize("form", [None, "int4"])
def test_experts(kernels, form):
    x, weight = torch.randn(1, 1024).half(), quantised_weight("int4", 64, 1024, torch.float16)
    if form:
        count = cdiv(enough(weight.codes), 64)
        stack = weight.map(lambda tensor: after(64 * count, tensor))
    else:
        weight = weight.dequantise().half()
        count = cdiv(enough(weight), 64)
        stack = after(64 * count, weight)

    def last_expert(stack, experts):
        chosen, ends = torch.tensor([[experts - 1]]), torch.arange(experts) == experts - 1
        routes = Routes(chosen.int(), torch.ones(1, 1), torch.zeros(1).int(), ends.int())
        gate_up = kernels.prepare_experts_gate_up(stack, experts, Activation.SILU)
        down = kernels.prepare_experts_down(stack, experts)
        return torch.cat([gate_up(x, routes), down(x, routes)], dim=1)

    assert_same_bits(last_expert(stack, count + 1), last_expert(weight, 1))
