"""A first run shares out the compiling of its kernels, and a later one compiles nothing."""

import os
import subprocess
import sys
from unittest import mock

import filelock
import pytest

from tokenshard.kernels.cpu import compiling, jit, norm, table

# It prints the operations that this process has compiled itself.
RECORD = """
import logging, sys, torch
from tokenshard.kernels import cpu
from tokenshard.kernels.cpu import compiling, table

logging.basicConfig(level="INFO", format="%(message)s")
torch.set_num_threads(2)
compiling._LEAST_SHARE = 1
start_helper = compiling._helper

def finished_helper(operations):
    with start_helper(operations[:1]) as process:
        assert process.wait() == 0
    return start_helper([])

compiling._helper = finished_helper
x = torch.ones(2, 3)
[replay] = cpu.record([lambda: cpu.soft_cap(cpu.add(x, x), 100.0)], torch.device("cpu"))
assert replay(2).round().tolist() == [[2.0] * 3] * 2
print(*(each.function.__name__ for each, code in table._loaded.items() if not code.cache_hits))
"""


def test_another_process_compiles_some_kernels_and_a_later_run_none(tmp_path):
    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", RECORD]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    first, later = run(), run()
    assert first.stdout.split() == ["_add"]
    assert "compiling CPU kernel 2 of 2, once: soft_cap" in first.stderr
    assert later.stdout.split() == [] and "compiling" not in later.stderr


@pytest.mark.parametrize("waits", [True, False])
def test_a_kernel_that_another_process_has_taken_comes_last(tmp_path, monkeypatch, waits):
    monkeypatch.setattr(jit, "cache_folder", lambda: tmp_path)
    taken, free = (table.Operation(norm._rms_norm, (("f", axes),)) for axes in (1, 2))
    turns = compiling._in_turn([taken, free], waits)
    with filelock.FileLock(tmp_path / f"{table.cache_name(taken)}.lock"):
        assert next(turns) == free
    assert list(turns) == [taken] * waits


@pytest.mark.parametrize("lack", ["no interpreter", "a missing interpreter", "no locks"])
def test_a_process_compiles_alone_where_it_can_have_no_help(tmp_path, monkeypatch, lack):
    monkeypatch.setattr(jit, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(jit, "threads", lambda: 2)
    monkeypatch.setattr(compiling, "expected", {})
    monkeypatch.setattr(table, "load", (loaded := []).append)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone") if "missing" in lack else None)
    if lack == "no locks":
        monkeypatch.setattr(filelock.FileLock, "acquire", mock.Mock(side_effect=PermissionError))
    operations = [table.Operation(norm._rms_norm, (("f", axes),)) for axes in range(8)]
    compiling.compile_together(operations)
    assert loaded == operations
