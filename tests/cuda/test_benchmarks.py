"""The GPU benchmark runs, and the traffic in the docs is what ranks send."""

import re
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, gpu_traffic
from benchmarks.gpu_models import MODELS, write_checkpoint
from tests.ranks import ThreadGroup, threaded_driver
from tokenshard import SamplingParams

STAND_IN_FOR_VLLM = """
from types import SimpleNamespace as SamplingParams

class LLM:
    def __init__(self, model, **settings):
        assert settings["max_num_seqs"] == 256

    def generate(self, prompts, params):
        choice = SamplingParams(token_ids=[0] * params.max_tokens)
        return [SamplingParams(outputs=[choice]) for _ in prompts]
"""


def test_the_benchmark_reports_each_target_and_what_it_skipped(capsys, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(STAND_IN_FOR_VLLM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    gpu.main(["--device=cpu", "--model=tiny", "--repeats=1", f"--vllm={sys.executable}"])
    report = capsys.readouterr().out
    assert re.findall(r"at (?:least|most) ([\d.]+): ", report) == ["0.15", "0.75", "1.1", "1.1"]
    beside_vllm = re.findall(r"tiny, (.*), TP 1.*\n.*\n  vLLM ", report)
    long = "batch 64 with one sequence of 64 tokens"
    assert beside_vllm == ["batch 1", "batch 64", "batch 128", "batch 256", long]
    assert "Skipping tensor parallelism" in report
    assert re.search(r"64 at a time \(s\)\n  graphs .*\n  eager ", report) and "backup" in report


def test_the_benchmark_times_gathers(tmp_path):
    [figure] = gpu.Bench("tiny", tmp_path, torch.device("cpu"), repeats=1).gathers(2)
    assert list(figure.samples) == ["gloo"] and figure.value > 0


@pytest.mark.parametrize(("size", "exact", "sharded"), [(2, True, False), (4, False, True)])
def test_the_traffic_formulas_match_a_real_step(tmp_path, monkeypatch, size, exact, sharded):
    config, rows, sent = MODELS["tiny"], 8, []
    write_checkpoint(config, tmp_path, torch.device("cpu"))
    monkeypatch.setattr("tests.ranks.shares_memory", lambda size: False)
    shares = {"all_gather": size - 1, "all_to_all": 1 - 1 / size, "all_reduce": 2 - 2 / size}

    def counted(name, collective):
        def call(group, tensor, *counts):
            if group.rank == 0:
                sent.append(shares[name] * tensor.nbytes)
            return collective(group, tensor, *counts)

        return call

    with threaded_driver(
        str(tmp_path),
        tensor_parallel_size=size,
        numerics="exact" if exact else "fast",
        enable_batch_sharded_sampling=sharded,
    ) as driver:
        for name in shares:
            monkeypatch.setattr(ThreadGroup, name, counted(name, getattr(ThreadGroup, name)))
        driver.generate([[row] for row in range(rows)], SamplingParams(max_tokens=1))

    forward = gpu_traffic.forward(config, size, exact, itemsize=4)
    sampling = gpu_traffic.sampling(config, size, sharded)
    assert (len(sent), sum(sent)) == (forward[0] + sampling[0], rows * (forward[1] + sampling[1]))


def test_the_docs_hold_the_table_of_those_formulas():
    assert gpu_traffic.table() in (Path(__file__).parents[2] / "docs/cuda.md").read_text()
