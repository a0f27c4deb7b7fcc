"""Whom the executor blames, and how it shares out a node. These start no Ray."""

import logging

import pytest

from tokenshard.api.errors import ConfigError
from tokenshard.executors.ray.actor import show_log
from tokenshard.executors.ray.blame import RankReport, blame
from tokenshard.executors.ray.executor import check_devices, core_shares
from tokenshard.executors.ray.messages import Fault, FaultKind, Location, RankStatus


def status(collectives=0, stack=(), kind=None):
    fault = kind and Fault(kind=kind, message=kind.value, traceback="")
    return RankStatus(collectives=collectives, stack=list(stack), fault=fault)


VICTIM = RankReport("rank 0", status(kind=FaultKind.COLLECTIVE))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (RankReport("rank 1", status(kind=FaultKind.OWN)), "rank 1 raised own"),
        (RankReport("rank 1", loss="its node is gone"), "rank 1 died: its node is gone"),
        (RankReport("rank 1"), "rank 1 stopped answering"),
        (RankReport("rank 1", status()), "rank 0 raised collective"),
    ],
)
def test_a_failed_collective_is_blamed_only_when_nothing_else_is_wrong(other, message):
    assert str(blame([VICTIM, other], None)) == message


def test_ranks_that_are_equally_far_are_named_together_and_a_finished_one_is_not():
    reports = [RankReport(f"rank {rank}", status(7, ["step", "wait"])) for rank in (0, 1)]
    error = blame([*reports, RankReport("rank 2", status(7))], "step_timeout (3 s)")
    assert str(error) == "rank 0, rank 1 got stuck in wait, and missed step_timeout (3 s)"


STOCK = "The actor died unexpectedly before finishing this task.\n\tclass_name: A\n\tpid: 53\n"


@pytest.mark.parametrize(
    ("account", "cause"),
    [
        (
            f"{STOCK}The actor died because its node has died. Node Id: 6411d0",
            "its node has died",
        ),
        (
            f"{STOCK}The actor is dead because its worker process has died. Worker exit type: X "
            "Worker exit detail: Its group was removed. Placement group id: 93, bundle index: 0",
            "Its group was removed",
        ),
        (
            "The actor died because of an error raised in its creation task, ray::A.__init__()\n"
            "  File 'a.py', line 1\nModuleNotFoundError: No module named 'tokenshard'\n",
            "ModuleNotFoundError: No module named 'tokenshard'",
        ),
    ],
)
def test_rays_account_of_a_death_is_cut_to_its_cause(account, cause):
    assert str(blame([RankReport("rank 0", loss=account)], None)) == f"rank 0 died: {cause}"


def place(node, device="cpu", cores=8):
    return Location(node_id=node, host=node, pid=1, device=device, cores=cores)


def test_each_nodes_cores_are_divided_among_its_own_ranks():
    places = [place("a"), place("a"), place("a"), place("b"), *[place("c", cores=1)] * 2]

    def thread_counts(places, cpus_per_worker):
        return [share.threads for share in core_shares(places, cpus_per_worker)]

    assert thread_counts(places, None) == [2, 2, 2, 8, 1, 1]
    assert thread_counts(places, 4) == [4, 4, 4, 4, 1, 1]
    assert thread_counts(places, 0.25) == [1] * 6
    turns = [(share.index, share.ranks) for share in core_shares(places, None, {"a": 1})]
    assert turns == [(0, 3), (1, 3), (2, 3), (0, 1), (0, 2), (1, 2)]


def test_devices_that_nccl_cannot_join_are_refused():
    check_devices([place("a", "cuda:0"), place("a", "cuda:1"), place("b", "cuda:0")])
    with pytest.raises(ConfigError, match="ranks 0 and 2 were both given cuda:0 on a"):
        check_devices([place("a", "cuda:0"), place("a", "cuda:1"), place("a", "cuda:0")])
    with pytest.raises(ConfigError, match="no GPU on the node of rank 1"):
        check_devices([place("a", "cuda:0"), place("b", "cpu")])


@pytest.mark.parametrize("job_has_a_handler", [False, True])
def test_rank_0_prints_each_line_of_its_log_once(monkeypatch, capsys, job_has_a_handler):
    package = logging.Logger("tokenshard")
    package.parent = logging.Logger("root")
    if job_has_a_handler:
        package.parent.addHandler(logging.StreamHandler())
    with monkeypatch.context() as patch:
        patch.setattr(logging, "getLogger", lambda name: package)
        show_log(logging.INFO)
    package.info("compiling")
    assert capsys.readouterr().err == "compiling\n"
