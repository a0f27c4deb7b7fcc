"""The torch.distributed group, with each rank in a plain process."""

import functools
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests import forks
from tests.collectives.processes import LOOPBACK, run_ranks
from tokenshard.collectives.torch_group import CollectiveError, Rendezvous

DTYPES = [torch.float32, torch.bfloat16, torch.int16, torch.int64, torch.uint8, torch.bool]


def block_of(rank, dtype):
    return (torch.arange(6).reshape(3, 2) * (rank + 1) % 5).to(dtype).T  # not contiguous


def gather_blocks(group, device):
    blocks = [block_of(group.rank, dtype) for dtype in DTYPES]
    blocks += [torch.tensor(group.rank), torch.empty(0, 4)]
    return [group.all_gather(block.to(device)).cpu() for block in blocks]


@pytest.mark.parametrize(("device", "size"), [("cpu", 3), ("cuda", 1), ("cuda", 2)])
def test_all_gather_stacks_blocks_of_any_dtype_and_shape_in_rank_order(device, size):
    expected = [torch.stack([block_of(rank, dtype) for rank in range(size)]) for dtype in DTYPES]
    expected += [torch.arange(size), torch.empty(size, 0, 4)]
    for gathered in run_ranks(gather_blocks, size, device=device):
        torch.testing.assert_close(gathered, expected, rtol=0, atol=0)


# COUNTS[source][target]: rank 1 receives nothing, and rank 2 sends nothing.
COUNTS = [[2, 0, 3], [1, 0, 4], [0, 0, 0]]


def piece(source, target):
    return 100.0 * source + 10 * target + torch.arange(COUNTS[source][target])


def exchange_pieces(group, device):
    ranks = range(group.size)
    flat = torch.cat([piece(group.rank, target) for target in ranks]).to(device)
    send = [COUNTS[group.rank][target] for target in ranks]
    receive = [COUNTS[source][group.rank] for source in ranks]
    nothing = group.all_to_all(flat[:0], [0] * group.size, [0] * group.size)
    return group.all_to_all(flat, send, receive).cpu(), nothing.numel()


@pytest.mark.parametrize(("device", "size"), [("cpu", 3), ("cuda", 1), ("cuda", 2)])
def test_all_to_all_delivers_uneven_and_empty_pieces(device, size):
    for rank, (arrived, nothing) in enumerate(run_ranks(exchange_pieces, size, device=device)):
        assert torch.equal(arrived, torch.cat([piece(source, rank) for source in range(size)]))
        assert nothing == 0


def listening_hosts(*_):
    sockets = psutil.Process().net_connections("tcp")
    return {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}


def test_ranks_of_a_loopback_node_listen_on_loopback_whatever_the_environment_says():
    assert run_ranks(listening_hosts, 2) == [{LOOPBACK}, {LOOPBACK}]


def gather_without_rank_1(group, device, *, stall):
    if group.rank == 1:
        time.sleep(stall)
        return None
    start = time.monotonic()
    with pytest.raises(CollectiveError, match="all-gather failed"):
        group.all_gather(torch.ones(1))
    return time.monotonic() - start


def test_a_collective_fails_at_once_when_a_peer_has_left():
    waited, _ = run_ranks(functools.partial(gather_without_rank_1, stall=0), 2)
    assert waited < 10


def test_a_collective_gives_up_on_a_stalled_peer_at_its_timeout():
    waited, _ = run_ranks(functools.partial(gather_without_rank_1, stall=5), 2, timeout=3)
    assert 2.9 < waited < 4.5


def check_rendezvous_over_tcp(host):
    forks.DRIVER_MODULES.clear()  # This process has forks of its own, which need no driver.
    first, second = Rendezvous(host), Rendezvous(host)
    assert first.url != second.url
    assert listening_hosts() == {host}
    for gathered in run_ranks(gather_blocks, 2, host=host):
        assert gathered[-2].tolist() == [0, 1]


def test_a_node_with_a_network_address_meets_on_a_fresh_port_of_that_address_alone():
    host = "192.0.2.1"  # reserved for documentation, and ours only inside the network namespace
    set_up = f'ip link set lo up && ip address add {host}/32 dev lo && exec "$@"'
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", set_up, "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode != 0:
        pytest.skip("needs a network namespace")
    check = f"import {__name__} as tests; tests.check_rendezvous_over_tcp({host!r})"
    root = Path(__file__).parents[2]
    subprocess.run([*isolated, sys.executable, "-c", check], cwd=root, check=True, timeout=120)
