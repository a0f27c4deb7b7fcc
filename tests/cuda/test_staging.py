"""Where an update that arrives on the GPU waits, on a fake one."""

import math
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tests.cuda.fake_gpu import DEVICE, fake_worker
from tests.cuda.plans import setup_of
from tokenshard.collectives import broadcast
from tokenshard.protocol.weight_transfer import TransferContents, TransferInit, WeightBroadcast
from tokenshard.weights import store

GIB, HIDDEN = 2**30, 72
VOCAB = GIB // HIDDEN // 2
TENSOR_BYTES = VOCAB * HIDDEN * 2
NAMES = ["model.embed_tokens.weight", "lm_head.weight"]


def arriving(init, contents, device, timeout):
    for name, shape in zip(contents.names, contents.shapes, strict=True):
        yield name, torch.empty(shape, dtype=torch.bfloat16, device=device)


def fabs(bound):
    assert bound.device == DEVICE, "the update was checked on the host"
    return 0


@pytest.fixture
def start(checkpoint, monkeypatch):
    """Starts a rank that leaves this many of the GPU's 80 GiB outside its share."""
    monkeypatch.setattr(store, "math", mock.Mock(math, fabs=fabs))
    monkeypatch.setattr(broadcast, "receive", arriving)

    def start(unclaimed, quantization=None):
        settings = {"gpu_memory_utilization": 1 - unclaimed / 80, "quantization": quantization}
        setup = setup_of(checkpoint, dtype="bfloat16", **settings)
        return fake_worker(replace(setup, spec=replace(setup.spec, vocab_size=VOCAB)))

    return start


def stage(gpu, maintenance):
    """How many of two tensors of 1 GiB wait on the GPU."""
    before = gpu.allocated
    contents = TransferContents(
        names=NAMES, dtype_names=["bfloat16"] * 2, shapes=[[VOCAB, HIDDEN]] * 2
    )
    init = TransferInit(master_address="unused", master_port=0, world_size=2)
    assert (
        maintenance.stage_broadcast(WeightBroadcast(init_info=init, update_info=contents)) is None
    )
    return (gpu.allocated - before) / TENSOR_BYTES


@pytest.mark.parametrize(("unclaimed", "blocks"), [(5, 1), (1, 0)], ids=["awake", "cache-asleep"])
def test_an_update_never_leaves_a_gpu_that_has_room(start, unclaimed, blocks):
    with start(unclaimed) as (gpu, rank):
        rank.maintenance.wake_cache(blocks)
        before = gpu.allocated
        with gpu.never_waiting():  # A copy to the host, or back, would wait.
            assert stage(gpu, rank.maintenance) == 2
            rank.maintenance.commit_staged()
        assert gpu.allocated == gpu.peak == before


def test_an_update_takes_no_memory_that_a_step_may_need(start):
    with start(unclaimed=4) as (gpu, rank):
        rank.maintenance.wake_cache(1)
        assert stage(gpu, rank.maintenance) == 1
        for name in NAMES:  # The rest waits in pinned memory, through which a backup goes too.
            [value] = rank._weights.export_staged(name).values()
            assert value.pinned


def test_sleeping_and_waking_move_an_open_update_out_of_the_way(start):
    with start(unclaimed=5) as (gpu, rank):
        before = gpu.allocated
        assert stage(gpu, rank.maintenance) == 2
        rank.maintenance.wake_cache(1)
        assert gpu.allocated - before < GIB / 2
        rank.maintenance.discard_staged()
        assert stage(gpu, rank.maintenance) == 2
        rank.maintenance.sleep(keep_weights=False)
        assert gpu.allocated < GIB / 2
        rank.maintenance.discard_staged()
        assert stage(gpu, rank.maintenance) == 0


@pytest.mark.parametrize("method", ["fp8", "int8"])
def test_weights_are_quantised_on_the_gpu_and_leave_it_only_without_room(start, method):
    name = "model.layers.0.mlp.down_proj.weight"
    with start(unclaimed=5, quantization=method) as (gpu, rank):
        weights = rank._weights
        tensor = torch.empty(HIDDEN, 101, dtype=torch.bfloat16, device=DEVICE)
        weights.offer_gpu_memory(0)
        weights.stage_tensor(name, tensor)
        [value] = weights._staged.values()
        assert value.weight.codes.pinned and value.weight.scales.pinned
        weights.discard_staged()
        weights.offer_gpu_memory(GIB)
        weights.stage_tensor(name, tensor)
        with gpu.never_waiting():
            assert weights.commit()
