"""The group over symmetric memory: on GPUs, and on gloo with a stand-in for torch's part."""

import functools
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.collectives.processes import LOOPBACK, run_ranks
from tokenshard.collectives import symmetric
from tokenshard.collectives.symmetric import SymmetricGroup, with_symmetric_memory
from tokenshard.kernels import kernels_for

BUFFER_BYTES = 1 << 16
FAULTS = {
    "is on another node": {"host": "192.0.2.1"},
    "has no multicast": {"has_multicast": False},
    "could not allocate it": {"raises_in": "empty"},
    "could not link it by multicast": {"multicast_ptr": 0},
    "failed the self-test": {"wrong_byte": 2 * BUFFER_BYTES - 50},
}


class StandIn(SimpleNamespace):
    """What the group uses of torch, with the demands of its kernel."""

    host, has_multicast, raises_in, multicast_ptr, wrong_byte = LOOPBACK, True, None, 1, None
    gathers = 0

    def choose(self, group):
        memory = SimpleNamespace(has_multicast_support=lambda kind, index: self.has_multicast)
        with (
            mock.patch.multiple(
                symmetric.symm_mem,
                empty=self.empty,
                rendezvous=self.rendezvous,
                _SymmetricMemory=memory,
            ),
            mock.patch.object(symmetric, "BUFFER_BYTES", BUFFER_BYTES),
            mock.patch.object(group, "is_nccl", True),
        ):
            torch.ops.symm_mem.multimem_all_gather_out = self.gather  # The process is the test's.
            return with_symmetric_memory(group, self.host, torch.device("cpu"))

    def empty(self, size, dtype, device):
        if self.raises_in == "empty":
            raise torch.OutOfMemoryError("no memory")
        self.memory = torch.empty(size, dtype=dtype)
        return self.memory

    def rendezvous(self, tensor, name):
        if self.raises_in == "rendezvous":
            raise RuntimeError("invalid argument")
        store = dist.distributed_c10d._resolve_process_group(name).get_group_store()
        store.set(f"{self.attempt}/{dist.get_rank()}", "")
        store.wait([f"{self.attempt}/{rank}" for rank in range(dist.get_world_size())])
        return self

    def gather(self, mine, name, out):
        assert out.untyped_storage() is self.memory.untyped_storage()
        assert mine.data_ptr() % 16 == out.data_ptr() % 16 == mine.nbytes % 16 == 0
        dist.all_gather(list(out.chunk(dist.get_world_size())), mine)
        self.gathers += 1
        if self.wrong_byte:
            self.memory[self.wrong_byte] ^= 1


def blocks_of(rank, device, size):
    """The first three suit symmetric memory. The rest are too odd, too small and too large."""
    values = (torch.arange(size // 8) * (rank + 1) % 251).to(device)
    few = values[:200]
    suited = [few[:96].bfloat16().view(3, 32), few.int()[rank + 1 :][:8], few[:8].view(2, 4).T]
    return [*suited, few[:3].short(), few[:0], values]


def gather_all(group, device, size):
    """Each result is read only after the next gather."""
    results, last = [], None
    for block in [*blocks_of(group.rank, device, size), torch.ones(4, device=device)]:
        gathered = group.all_gather(block)
        results += [] if last is None else [last.cpu().clone()]
        last = gathered
    every = zip(*(blocks_of(rank, "cpu", size) for rank in range(group.size)), strict=True)
    return all(map(torch.equal, results, map(torch.stack, every)))


def with_stand_in(group, device):
    stand_in = StandIn(attempt="sound")
    chosen = stand_in.choose(group)
    stand_in.gathers, before = 0, group.collectives
    is_right = gather_all(chosen, device, BUFFER_BYTES)
    return type(chosen), is_right, stand_in.gathers, group.collectives - before


def test_gathers_that_suit_it_go_through_symmetric_memory_and_the_rest_around_it():
    assert run_ranks(with_stand_in, 3) == [(SymmetricGroup, True, 4, 6)] * 3


def with_faults(group, device):
    """Only the last rank has each fault. In the last attempt, the others wait for it in vain."""
    symmetric._PATIENCE, outcomes = 0.5, []
    for attempt, fault in enumerate([*FAULTS.values(), {"raises_in": "rendezvous"}]):
        stand_in = StandIn(attempt=attempt, **fault if group.rank == 1 else {})
        with mock.patch.object(symmetric, "logger", mock.Mock(logging.Logger)) as logger:
            assert stand_in.choose(group) is group
        outcomes += [str(call.args[1]) for call in logger.info.call_args_list]
    return outcomes


def test_all_ranks_keep_nccl_if_one_fails_at_any_step():
    reasons = [f"rank 1 {reason}" for reason in FAULTS]
    assert run_ranks(with_faults, 2) == [[*reasons, "rank 0 could not link it by multicast"], []]


def on_gpus(group, device, *, in_a_graph):
    chosen = with_symmetric_memory(group, LOOPBACK, device)
    if not symmetric._has_multicast(device):
        return None
    assert isinstance(chosen, SymmetricGroup)
    if not in_a_graph:
        return gather_all(chosen, device, symmetric.BUFFER_BYTES)
    block = torch.zeros(1, 1024, device=device)

    def work():
        x = block
        for _ in range(9):  # The buffers take turns, and a replay starts on the one it ended on.
            x = chosen.all_gather(x).sum(0) / group.size + 1
        return x

    [replay] = kernels_for(device).record([work], device)
    results = [(block.fill_(2 * (step + group.rank)), replay(1).clone())[1] for step in range(100)]
    return all((result == 2 * step + 10).all() for step, result in enumerate(results))


@pytest.mark.parametrize("in_a_graph", [False, True], ids=["cuda-eager", "cuda-graph"])
def test_gpus_with_multicast_use_it(in_a_graph):
    outcomes = run_ranks(functools.partial(on_gpus, in_a_graph=in_a_graph), 2, device="cuda")
    if None in outcomes:
        pytest.skip("these GPUs have no multicast")
    assert all(outcomes)
