"""A real worker on a fake GPU, given the plans that an engine on the CPU made for the workload."""

import msgspec
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from tests.checkpoints import tiny_checkpoint
from tests.cuda.fake_gpu import DEVICE, MEMORY, FakeGPU, HiddenWait, fake_worker
from tests.cuda.plans import record
from tests.mixtures import tiny_mixture
from tests.ranks import threaded_driver
from tokenshard import ConfigError
from tokenshard.workers import decoders, readouts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"tensor_parallel_size": 3, "num_speculative_tokens": 2},
        pytest.param(
            {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": False, "numerics": "fast"},
            marks=pytest.mark.slow,
        ),
        {"enforce_eager": True},
        pytest.param(
            {"tensor_parallel_size": 2, "enable_return_routed_experts": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["sharded", "replicated-fast", "eager", "experts"],
)
def test_steps_never_wait_compile_or_outgrow_the_measured_memory(
    model, settings, tmp_path, monkeypatch
):
    routed = "enable_return_routed_experts" in settings  # Only rank 0 reports the routes.
    setup, plans = record(tiny_mixture(tmp_path, "granitemoe") if routed else model, **settings)
    monkeypatch.setattr(readouts, "TILE_ROWS", 16)  # a step has several tiles, as at real sizes
    with fake_worker(setup, 0 if routed else setup.config.tensor_parallel_size - 1) as (gpu, rank):
        rank.allocate_cache(rank.max_kv_blocks())
        warmed, gpu.replayed = set(gpu.binaries), []
        gpu.forget_peak()
        for index, plan in enumerate(plans):
            with gpu.never_waiting():
                rank.launch(plan)
            if index:
                rank.collect()

    assert gpu.binaries == warmed
    assert bool(gpu.replayed) != setup.config.enforce_eager
    allowed = MEMORY * setup.config.gpu_memory_utilization
    assert allowed - 200e6 < gpu.peak <= allowed


def test_a_step_that_cannot_fit_is_refused_at_start_up(model, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with threaded_driver(model) as driver:
        setup = driver.engine.model.setup
    monkeypatch.setattr(decoders.BatchSampler, "__call__", run_out)
    config = msgspec.structs.replace(setup.config, enforce_eager=True, max_num_seqs=2)
    with (
        fake_worker(msgspec.structs.replace(setup, config=config)) as (_, rank),
        pytest.raises(ConfigError, match="lower max_num_batched_tokens"),
    ):
        rank.max_kv_blocks()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[torch.arange(2)],
        lambda x: x.__setitem__(x.long(), 0),
        lambda x: x.__setitem__(slice(2), torch.ones(2)),
        lambda x: torch.tensor([1, 2], device=x.device),
        lambda x: torch.ones(2).to(x.device, non_blocking=True),
        lambda x: torch.cuda.current_stream(x.device).record_event().synchronize(),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_the_fake_gpu_notices_each_way_to_wait(mistake, inference):
    waits = HiddenWait, DataDependentOutputException, DynamicOutputShapeException
    with FakeGPU().installed() as gpu, torch.inference_mode(inference):
        x = torch.zeros(4, device=DEVICE)
        with gpu.never_waiting(), pytest.raises(waits):
            mistake(x)
