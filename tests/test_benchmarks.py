"""How `make bench` measures and compares engines. No test judges a real time."""

import contextlib
import dataclasses
import json
import os
import sys
import time

import psutil
import pytest

from benchmarks import (
    chart,
    engines,
    overheads,
    peers,
    quantised,
    serving,
    throughput,
    traces,
    workloads,
)
from benchmarks.figures import Figure, Options
from benchmarks.machine import Machine
from benchmarks.workloads import LONG, ROLLOUTS, STREAM
from tests.checkpoints import tiny_checkpoint
from tokenshard import Driver, EngineConfig
from tokenshard.server.config import ServerConfig
from tokenshard.server.server import Server

MACHINE = Machine("2 threads of a test", 2, 1e11, 1e10)
OPTIONS = Options("org/model", repeats=2, workloads=["rollouts", "stream"])


@pytest.fixture
def ours(monkeypatch):
    monkeypatch.setattr(throughput, "machine", lambda: MACHINE)
    monkeypatch.setattr(throughput, "_least_seconds", lambda *_: 0.1)
    kld = {"mean": 0.002, "same_top_token": 0.97, "tokens": 900}
    monkeypatch.setattr(throughput, "_bfloat16_kld", lambda *_: kld)
    seconds = {"float32": 4.0, "bfloat16": 2.0}
    monkeypatch.setattr(engines.Tokenshard, "seconds", lambda _, s, *__: seconds[s["precision"]])


@pytest.fixture
def figures(ours, monkeypatch):
    def llama_cpp(_, settings, workload, repeat):
        seconds = {"f16": 9, "bf16": 3, "f32": 12}[settings["precision"]]
        return seconds * (1 if settings["flash attention"] == "off" else 2)

    def openvino(_, settings, workload, repeat):
        return 1 if workload.sampled else 8

    for engine, seconds in (engines.LlamaCpp, llama_cpp), (engines.OpenVINO, openvino):
        monkeypatch.setattr(engine, "is_set_up", lambda _: True)
        monkeypatch.setattr(engine, "seconds", seconds)
    monkeypatch.setattr(engines.OpenVINO, "precisions", lambda _: ["f32"])
    return list(throughput.throughput(OPTIONS))


def test_our_faster_dtype_is_compared_with_each_workloads_fastest_peer(figures):
    rollouts, stream = figures
    assert rollouts.details["fastest_peer"] == "OpenVINO GenAI f32"
    assert rollouts.value == 0.5 and "at least 1.7: MISSED" in str(rollouts)
    assert stream.details["fastest_peer"] == "llama.cpp bf16"
    assert stream.details["settings"]["llama.cpp bf16"]["flash attention"] == "off"
    assert stream.value == 1.5 and "at least 1.25, or 92% of the limit (it is 5.0%): met" in str(
        stream
    )
    assert "In float32, the default, it is 0.75." in str(stream)
    assert stream.samples["Tokenshard float32"] == [STREAM.output_tokens / 4] * 2
    assert "mean KL of 0.002" in str(stream)


@pytest.mark.parametrize(("limit", "verdict"), [(108, "(it is 92.6%): met"), (110, "MISSED")])
def test_a_small_lead_meets_its_target_near_the_machines_limit(limit, verdict):
    samples = {"ours": [100], "theirs": [90]}
    assert verdict in str(Figure("", "", samples, 1.25, limit=limit, or_share_of_limit=0.92))


def test_two_ranks_are_compared_with_one_and_must_give_its_tokens(ours, monkeypatch):
    monkeypatch.setattr(engines.Tokenshard, "seconds", lambda _, s, *__: 4 if "ranks" in s else 3)
    monkeypatch.setattr(engines.Tokenshard, "last_tokens", lambda *_: [[1, 2]])
    rollouts, stream = throughput.tensor_parallel(OPTIONS)
    assert rollouts.value == 0.75 and "at least 0.8: MISSED" in str(rollouts)
    assert "at least 0.6: met" in str(stream)
    monkeypatch.setattr(engines.Tokenshard, "last_tokens", lambda _, s: [[1, len(s)]])
    with pytest.raises(SystemExit, match="different tokens"):
        list(throughput.tensor_parallel(OPTIONS))


def test_our_faster_int8_is_compared_with_q8_0_and_each_model_has_its_kl(figures, monkeypatch):
    def tokenshard(engine, settings, workload, repeat):
        seconds = {"": 4, "int8": 3, "W8A8": 2, "int4": 1}[engine.weights]
        slower = "bfloat16" if engine.weights == "W8A8" else "float32"
        return seconds * (2 if settings["precision"] == slower else 1)

    def kld(contender):
        return {"mean": 0.5 if contender.engine.weights else 0.0, "tokens": 900}

    monkeypatch.setattr(engines.Tokenshard, "seconds", tokenshard)
    monkeypatch.setattr(engines.LlamaCpp, "seconds", lambda *_: 4)
    monkeypatch.setattr(throughput, "kld_from_float32", lambda *_: kld)
    rollouts, stream = quantised.beside_peers(OPTIONS)
    assert list(rollouts.samples) == [
        "Tokenshard W8A8 float32",
        "llama.cpp Q8_0",
        "Tokenshard int4 bfloat16",
        "Tokenshard int8 bfloat16",
        "Tokenshard bfloat16",
        "OpenVINO GenAI Q8_0 f32",
        "llama.cpp Q4_0",
    ]
    assert rollouts.value == 2 and "at least 2.2: MISSED" in str(rollouts)
    assert "at least 1.5: met" in str(stream)
    assert "int4 bfloat16 has 4.00 times the 16-bit speed, and a mean KL of 0.5." in str(stream)


def test_the_chart_names_the_fastest_peer_of_each_workload(figures):
    about = {"part": "throughput", "model": OPTIONS.model}
    saved = [about | {"value": figure.value} | dataclasses.asdict(figure) for figure in figures]
    result = json.loads(json.dumps({"machine": dataclasses.asdict(MACHINE), "figures": saved}))
    assert [axes.get_title("right") for axes in chart.draw([result]).axes] == [
        "Rollouts\n0.50x OpenVINO GenAI, the fastest peer",
        "One greedy stream\n1.50x llama.cpp, the fastest peer",
    ]
    with pytest.raises(SystemExit, match="cannot hold both"):
        chart.draw([result, result | {"machine": {"name": "another"}}])


def test_missing_peers_are_named_and_no_target_is_judged(ours, tmp_path, capsys):
    options = dataclasses.replace(OPTIONS, peers=tmp_path)
    rollouts, _ = throughput.throughput(options)
    assert rollouts.at_least is None and "No peer ran" in str(rollouts)
    printed = capsys.readouterr().out
    assert "llama.cpp is not set up" in printed and "OpenVINO GenAI is not set up" in printed
    with pytest.raises(SystemExit, match="make peers"):
        list(throughput.throughput(dataclasses.replace(options, engines=["openvino:f32"])))


def test_llama_cpp_is_charged_one_prefill_for_a_prompts_samples(tmp_path, monkeypatch):
    def output(name, words):
        sequences, length, steps = (words[words.index(f) + 1] for f in ("-npl", "-npp", "-ntg"))
        assert words[words.index("--ctx-size") + 1] >= sequences * (length + steps)
        prefill, decode = length * (1 if "-pps" in words else sequences), sequences * steps
        return "a log line\n" + json.dumps({"t_pp": prefill, "t_tg": decode, "t": prefill + decode})

    monkeypatch.setattr(engines, "_output", output)
    engine = engines.LlamaCpp("org/model", peers.Peers(tmp_path), 2)
    settings = {"precision": "f16", "flash attention": "on"}
    assert engine.seconds(settings, ROLLOUTS, "") == 8 * 128 + 32 * 63
    assert engine.seconds(settings, LONG, "") == 4 * 2048 + 4 * 31


@pytest.fixture
def few_rollouts(monkeypatch):
    monkeypatch.setattr(overheads, "RUNNING", 6)
    monkeypatch.setattr(overheads, "TOKENS", 5)


def test_driver_time_is_taken_for_each_front_over_steps_of_all_requests(few_rollouts, monkeypatch):
    profiled, seen = traces.profiled, []

    def inline(model, stages, placement, **settings):
        seen.append(stages)
        return profiled(model, stages, executor="inline", **settings)

    monkeypatch.setattr(traces, "profiled", inline)
    figures = list(overheads.driver_time(OPTIONS))
    assert [(figure.name.split(", ")[-1], figure.at_most) for figure in figures] == [
        ("from generate", 1.5),
        ("over HTTP", 1.5),
        ("as streams", 3),
        ("as streams over HTTP", 3),
    ]
    for figure in figures:
        assert len(figure.samples["Tokenshard"]) == OPTIONS.repeats
        assert "plan" in figure.notes[0] and "wait" not in figure.notes[0]
    sizes = [stage.sequences for stage in seen[0] if stage.name == "launch"]
    assert sizes == [6] * (5 * len(figures) * OPTIONS.repeats)


def test_the_servers_cpu_time_is_set_beside_that_of_generate(few_rollouts):
    msgpack, as_json = overheads.server_cpu(OPTIONS)
    assert (msgpack.at_most, as_json.at_most) == (1.25, None)
    for figure in msgpack, as_json:
        counts = {label: len(times) for label, times in figure.samples.items()}
        assert [*counts.items()] == [("over HTTP", 2), ("Driver.generate", 2)]


def test_serving_reports_the_waits_of_streamed_completions(tmp_path, monkeypatch):
    def server(*_):
        announce = f"print('serving at {served.url}', file=sys.stderr); input()"
        return engines.Server("Ours", [sys.executable, "-c", f"import sys; {announce}"], "at")

    monkeypatch.setattr(throughput, "machine", lambda: MACHINE)
    monkeypatch.setattr(workloads, "PLAIN_IDS", range(2, 200))
    monkeypatch.setattr(engines.Tokenshard, "server", server)
    config = EngineConfig(tiny_checkpoint(tmp_path), device="cpu", executor="inline")
    options = dataclasses.replace(OPTIONS, engines=["tokenshard:float32"], shrink=16)
    with Driver(config) as driver, contextlib.closing(Server(ServerConfig(port=0))) as served:
        served.serve(driver.engine)
        rate, *latencies = serving.serving(options)
    assert rate.unit == "output tokens/s" and len(rate.samples["Tokenshard float32"]) == 2
    assert [figure.name.removesuffix(", shrunk 16 times") for figure in latencies] == [
        "Time to the first token, median",
        "Time to the first token, 99th percentile",
        "Time between tokens, median",
        "Time between tokens, 99th percentile",
    ]
    assert 0 < latencies[0].value <= latencies[1].value


def test_each_checkout_starts_from_an_empty_kernel_cache_and_then_from_its_own(
    tmp_path, monkeypatch
):
    script = f"""
import os, pathlib
cache = pathlib.Path(os.environ["NUMBA_CACHE_DIR"])
with open({str(tmp_path / "runs")!r}, "a") as runs:
    print(pathlib.Path(__file__).parents[1].name, len(os.listdir(cache)), file=runs)
(cache / "kernel").touch()
print("token")
"""
    for name in "new", "old":
        (tmp_path / name / "tokenshard").mkdir(parents=True)
        (tmp_path / name / "tokenshard/__init__.py").touch()
        (tmp_path / name / "tokenshard/__main__.py").write_text(script)
    monkeypatch.setattr(overheads, "ROOT", tmp_path / "new")
    first, later = overheads.start_up(Options("org/model", 1, baseline=tmp_path / "old"))
    assert (tmp_path / "runs").read_text().splitlines() == ["old 0", "old 1", "new 0", "new 1"]
    for figure in first, later:
        assert list(figure.samples) == ["Tokenshard", "Baseline"] and figure.at_most == 0.5


def test_an_engines_descendants_are_suspended_too_and_can_end_with_it():
    script = """
from subprocess import PIPE, Popen
input()
with Popen("cat", stdin=PIPE, start_new_session=True) as rank:
    print(rank.pid, flush=True)
    input()
"""
    with contextlib.closing(engines.Process("Ours", [sys.executable, "-c", script])) as process:
        rank, deadline = psutil.Process(process.call("start")), time.monotonic() + 30
        while rank.status() != psutil.STATUS_STOPPED:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert not rank.is_running()


def test_an_engine_is_suspended_between_its_turns_and_its_failure_is_shown():
    script = "import os\ninput(); print(os.getpid(), flush=True)\ninput(); exit('out of memory')"
    process = engines.Process("The peer", [sys.executable, "-c", script])
    try:
        child = psutil.Process(process.call("first"))
        os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
        assert child.status() == psutil.STATUS_STOPPED
        with pytest.raises(SystemExit, match=r"The peer failed.*\nout of memory"):
            process.call("second")
    finally:
        process.close()
    assert not child.is_running()
