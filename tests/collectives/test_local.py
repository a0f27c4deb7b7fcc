"""Collectives through shared memory, between threads and between processes."""

import os
import random
import time
from unittest import mock

import pytest
import torch

from tests.collectives.processes import run_ranks
from tests.collectives.test_torch_group import exchange_pieces, gather_blocks
from tests.ranks import Ranks, executor_of, threaded_driver
from tokenshard.collectives import local, shared_memory
from tokenshard.collectives.columns import span
from tokenshard.collectives.local import LocalGroup, with_shared_memory
from tokenshard.collectives.torch_group import CollectiveError
from tokenshard.kernels import cpu

CPU = torch.device("cpu")


def any_bits(*shape, seed=0):
    """Floats with every kind of bit pattern, NaNs among them."""
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)
    return words.view(torch.float32)


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


@pytest.fixture
def small_slots(monkeypatch):
    monkeypatch.setattr(local, "SLOT_BYTES", 256)


def over_both_transports(group, device):
    shared = with_shared_memory(group, "node", 60)
    assert isinstance(shared, LocalGroup)
    return [
        (gather_blocks(each, device), exchange_pieces(each, device)) for each in (group, shared)
    ]


def test_processes_get_what_gloo_gives_and_leave_no_file():
    before = set(os.listdir("/dev/shm"))
    for over_gloo, over_memory in run_ranks(over_both_transports, 3):
        torch.testing.assert_close(over_memory, over_gloo, rtol=0, atol=0)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "tokenshard" in name]


@pytest.mark.parametrize("size", [2, 3])
def test_blocks_of_many_rounds_arrive_whole_between_gathers_of_columns(size, small_slots):
    def on_rank(group):
        draw, rank = random.Random(0), group.rank
        torch.set_num_threads(1 + rank % 2)  # Ranks need not have the same number of threads.
        for seed in range(25):
            rows, runs = draw.choice([0, 1, 2, 9]), draw.choice([1, 3])
            widths = [draw.choice([0, 1, 17, 64, 150]) for _ in range(size)]
            whole = any_bits(rows, runs, sum(widths), seed=seed)
            mine = whole[:, :, span(widths, rank)].flatten(1).contiguous()
            assert same_bits(group.gather_columns(mine, widths, runs), whole.flatten(1))

            blocks = any_bits(size, draw.choice([1, 64, 65, 200]), seed=seed)
            assert same_bits(group.all_gather(blocks[rank]), blocks)

            counts = [[draw.choice([0, 3, 100]) for _ in range(size)] for _ in range(size)]
            sent = [any_bits(sum(each), seed=source) for source, each in enumerate(counts)]
            expected = [flat.split(each)[rank] for flat, each in zip(sent, counts, strict=True)]
            arrived = group.all_to_all(sent[rank], counts[rank], list(map(len, expected)))
            assert same_bits(arrived, torch.cat(expected))

    threads = torch.get_num_threads()
    Ranks(size, local=True).run(on_rank)
    torch.set_num_threads(threads)


def test_gathers_do_not_cut_a_recording(checkpoint):
    def steps(size):
        with threaded_driver(checkpoint, tensor_parallel_size=size) as driver:
            [recording] = executor_of(driver)._workers[0]._forward._replays.values()
        return len(recording.steps)

    # The embedding's gather lies between two torch calls, so it has a table of its own.
    assert steps(2) == steps(1) + 1 < steps(3)


def lonely_group(timeout):
    return LocalGroup(torch.zeros(LocalGroup.nbytes(2, 1), dtype=torch.uint8), 0, 2, 1, timeout)


def test_a_rank_sleeps_while_it_waits_and_gives_up_at_its_timeout():
    with pytest.raises(CollectiveError):  # This compiles the barrier.
        lonely_group(0).all_gather(torch.ones(1))
    group, start, cpu_start = lonely_group(1.0), time.monotonic(), time.thread_time()
    with pytest.raises(CollectiveError, match="did not reach a collective within 1 s"):
        group.all_gather(torch.ones(1))
    assert time.thread_time() - cpu_start < 0.5 and time.monotonic() - start >= 1
    assert group.collectives == 1


def test_a_replay_whose_gather_gave_up_returns_nothing():
    group, x = lonely_group(0.01), torch.ones(4, 2)
    [replay] = cpu.record([lambda: group.gather_columns(x, [2, 2], 1)], CPU)
    with pytest.raises(CollectiveError):
        replay(3)


def test_ranks_share_memory_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # conda's has none.
    groups = Ranks(2).run(lambda group: with_shared_memory(group, "node", 60))
    assert all(isinstance(group, LocalGroup) for group in groups)


def test_ranks_on_different_nodes_keep_their_group():
    ranks = Ranks(2)
    assert ranks.run(lambda g: with_shared_memory(g, f"node {g.rank}", 60)) == ranks.groups


@pytest.mark.parametrize("step", ["create", "attach"])
def test_all_ranks_keep_their_group_if_one_cannot_map_the_memory(step, monkeypatch, caplog):
    monkeypatch.setattr(shared_memory, step, mock.Mock(side_effect=PermissionError("hidden")))
    ranks = Ranks(2)
    assert ranks.run(lambda group: with_shared_memory(group, "node", 60)) == ranks.groups
    assert "cannot share memory, so the ranks use gloo: hidden" in caplog.text
