"""Ranks in processes of their own, over torch.distributed."""

import pytest
import torch

from tests.collectives.processes import run_ranks
from tests.gpu import workload
from tests.gpu.engines import SMALL, alone, assert_same_as_alone
from tests.gpu.processes import process_driver
from tokenshard.kernels import kernels_for

GROUPS = pytest.mark.parametrize(("backend", "size"), [("gloo", 2), ("nccl", 1), ("nccl", 2)])


def start(model, device, backend, size, **settings):
    if backend == "nccl" and (device == "cpu" or torch.cuda.device_count() < size):
        pytest.skip(f"NCCL needs a GPU for each of {size} ranks")
    # Gloo moves CUDA tensors through the host, which no graph can hold.
    settings |= {"tensor_parallel_size": size, "enforce_eager": backend == "gloo"}
    return process_driver(model.folder, backend, device=device, **SMALL, **settings)


@GROUPS
def test_exact_numerics_have_the_bits_of_one_rank(model, device, backend, size):
    with start(model, device, backend, size, num_speculative_tokens=2) as driver:
        assert_same_as_alone(driver, model.folder, device, model.longest)


@GROUPS
def test_fast_numerics_stay_close_to_exact_through_an_update(model, device, backend, size):
    def check(folder):
        _, exact = alone(folder, device, model.longest)
        workload.assert_close(workload.logits(driver), exact, model.dtype)

    with start(model, device, backend, size, numerics="fast") as driver:
        check(model.folder)
        driver.update_weights(model.retrained)
        check(model.retrained)


def replay_collectives(group, device):
    def collectives(x):
        return group.all_gather(group.all_reduce(x * 2)).view(1, -1)

    kernels, block = kernels_for(device), torch.zeros(1, 2, device=device)
    [replay] = kernels.record(
        [lambda: kernels.run_torch(collectives, block, 2 * group.size)], device
    )
    block.fill_(group.rank + 1)
    return replay(1).view(-1, 2).tolist()


@pytest.mark.parametrize("size", [1, 2])
def test_a_recording_replays_collectives_on_new_values_and_the_group_then_closes(device, size):
    total = size * (size + 1)
    assert run_ranks(replay_collectives, size, device=device) == [[[total] * 2] * size] * size
