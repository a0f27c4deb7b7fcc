"""Which cores a CPU rank takes."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tokenshard.executors.ray import cores
from tokenshard.executors.ray.cores import take_own_cores


def cores_of(index, ranks):
    take_own_cores(index, ranks)
    return os.sched_getaffinity(0)


def test_a_node_s_ranks_divide_its_cores_unless_there_are_too_few():
    def on_a_thread(*share):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(cores_of, *share).result()

    allowed = os.sched_getaffinity(0)
    shares = [on_a_thread(index, len(allowed)) for index in range(len(allowed))]
    assert sorted(map(tuple, shares)) == [(core,) for core in sorted(allowed)]
    assert on_a_thread(0, len(allowed) + 1) == on_a_thread(0, 1) == allowed


def test_a_share_of_cores_keeps_to_one_socket_and_has_whole_cores(tmp_path, monkeypatch):
    for number in range(8):  # Sockets alternate, and the cores' second threads come last.
        folder = tmp_path / f"cpu{number}"
        (folder / f"node{number % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sched_setaffinity", chosen := mock.Mock())
    for share in (0, 2), (1, 2), (1, 4):
        take_own_cores(*share)
    assert [set(c.args[1]) for c in chosen.call_args_list] == [{0, 2, 4, 6}, {1, 3, 5, 7}, {2, 6}]


def test_a_rank_that_may_not_choose_its_cores_starts_all_the_same(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(os, "sched_setaffinity", refuse := mock.Mock(side_effect=PermissionError))
    take_own_cores(0, 2)
    assert refuse.called
