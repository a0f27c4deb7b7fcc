"""Where an update that arrives on the GPU waits, on a fake one."""

import contextlib
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tests.cuda.fake_gpu import DEVICE, fake_worker
from tests.cuda.plans import setup_of
from tests.mixtures import tiny_mixture
from tokenshard.collectives import broadcast
from tokenshard.kernels import transfer
from tokenshard.protocol.weight_transfer import (
    TransferContents,
    TransferInit,
    WeightBroadcast,
    lay_out,
)

GIB, HIDDEN = 2**30, 72
VOCAB = GIB // HIDDEN // 2
TENSOR_BYTES = VOCAB * HIDDEN * 2
NAMES = ["model.embed_tokens.weight", "lm_head.weight"]


def arriving(init, contents, device, timeout):
    layouts = lay_out(contents)
    data = torch.empty(max(each.nbytes for each in layouts), dtype=torch.uint8, device=device)
    for layout in layouts:
        yield layout, data[: layout.nbytes]


@pytest.fixture
def start(checkpoint, monkeypatch):
    """Starts a rank that leaves this many of the GPU's 80 GiB outside its share."""
    monkeypatch.setattr(broadcast, "receive", arriving)

    @contextlib.contextmanager
    def start(unclaimed, quantization=None, model=checkpoint):
        settings = {"gpu_memory_utilization": 1 - unclaimed / 80, "quantization": quantization}
        setup = setup_of(model, dtype="bfloat16", **settings)
        setup = replace(setup, spec=replace(setup.spec, vocab_size=VOCAB))
        with fake_worker(setup) as (gpu, rank), gpu.answering():
            yield gpu, rank

    return start


def send(maintenance, shapes):
    contents = TransferContents(
        names=list(shapes), dtype_names=["bfloat16"] * len(shapes), shapes=list(shapes.values())
    )
    init = TransferInit(master_address="unused", master_port=0, world_size=2)
    assert not maintenance.stage_broadcast(WeightBroadcast(init_info=init, update_info=contents))


def stage(gpu, maintenance):
    """How many of two tensors of 1 GiB wait on the GPU."""
    before = gpu.allocated
    send(maintenance, dict.fromkeys(NAMES, (VOCAB, HIDDEN)))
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


def test_an_update_and_its_backup_pin_two_small_buffers(start):
    with start(unclaimed=4) as (gpu, rank):
        rank.maintenance.wake_cache(1)
        before = gpu.pinned
        stage(gpu, rank.maintenance)
        assert len(rank.maintenance.export_staged(NAMES)) == 2
        rank.maintenance.commit_staged()
        assert gpu.pinned - before == 64 << 20


@pytest.mark.parametrize("size", [0, 7, 8, 16, 43])
def test_any_size_passes_whole_through_the_pinned_buffers(monkeypatch, size):
    class OnGPU(torch.Tensor):
        is_cuda = True

    empty, flat = torch.empty, torch.arange(size, dtype=torch.int16)
    monkeypatch.setattr(transfer, "_PINNED_BYTES", 16)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch, "empty", lambda size, dtype, **_: empty(size, dtype=dtype))
    assert torch.equal(transfer.to_host(flat.as_subclass(OnGPU)), flat)


def test_a_buffer_of_many_tensors_takes_a_few_launches_and_one_read(start, tmp_path):
    with start(unclaimed=5, model=tiny_mixture(tmp_path, "qwen3_moe")) as (gpu, rank):
        parts = [part for parts in rank._weights._parts.values() for part in parts]
        shapes = {part.name: part.shape for part in parts if ".experts." in part.name}
        gpu.launches.clear()
        send(rank.maintenance, shapes)
        assert gpu.reads == 1 and len(gpu.launches) < 10 < len(shapes) / 2, gpu.launches
        gpu.launches.clear()
        assert len(rank.maintenance.export_staged(list(shapes))) == len(shapes)
        assert len(gpu.launches) == 2, gpu.launches


def test_a_parameter_keeps_no_buffer_alive(start):
    names = "model.layers.0.mlp.down_proj.weight", "model.layers.1.mlp.down_proj.weight"
    with start(unclaimed=5) as (gpu, rank):
        for parameter in rank._weights._parameters:
            if parameter.parts[0].name == names[0]:
                parameter.release()  # A change of format, too, makes it keep what it is given.
        before = gpu.allocated
        send(rank.maintenance, dict.fromkeys(names, (HIDDEN, 101)))
        rank.maintenance.commit_staged()
        assert gpu.allocated - before == HIDDEN * 101 * 2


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
        weights.stage_tensors([(name, tensor)])
        [value] = weights._staged.values()
        assert value.weight.codes.is_cpu and value.weight.scales.is_cpu
        weights.discard_staged()
        weights.offer_gpu_memory(GIB)
        weights.stage_tensors([(name, tensor)])
        with gpu.never_waiting():
            assert weights.commit()
