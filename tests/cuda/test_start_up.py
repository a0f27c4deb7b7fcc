"""Memory, dtype, updates and launch counts of a worker on a fake GPU."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import triton
from msgspec.structs import replace

from benchmarks import gpu_counts
from benchmarks.gpu_models import MODELS
from tests.compare import assert_same
from tests.cuda.fake_gpu import (
    DEVICE,
    MEMORY,
    STREAMS,
    FakeGPU,
    LoneRank,
    StaleGather,
    StreamClash,
    fake_worker,
)
from tests.cuda.plans import setup_of
from tests.ranks import run, threaded_driver
from tokenshard import ConfigError, SamplingParams
from tokenshard.kernels import transfer
from tokenshard.kernels.cuda import recording
from tokenshard.protocol.plan import RowKind
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.workers import devices, worker
from tokenshard.workers.warmup import heaviest_plans


def test_a_trainers_memory_is_not_charged_to_the_engine(checkpoint):
    setup = setup_of(checkpoint, gpu_memory_utilization=0.4)
    with fake_worker(setup) as (_, first):
        trainer = torch.empty(32 << 30, dtype=torch.uint8, device=DEVICE)
        second = worker.Worker(setup, first._group, DEVICE)
        cache = second._states.bytes_for(second.max_kv_blocks())
    assert 0.39 * MEMORY < cache < 0.4 * MEMORY < MEMORY - trainer.nbytes


@pytest.mark.parametrize(
    ("dtype", "warns"), [("auto", True), ("float32", False), ("float16", False)]
)
def test_float32_is_never_chosen_in_silence(checkpoint, caplog, dtype, warns):
    setup = setup_of(checkpoint, dtype=dtype)
    with fake_worker(replace(setup, spec=replace(setup.spec, dtype="float32"), checkpoint=None)):
        assert ("no tensor cores" in caplog.text) == warns


@pytest.mark.parametrize(
    ("release", "capability", "numerics", "is_refused"),
    [
        ("3.6.0", (10, 0), "exact", True),
        ("3.6.0", (10, 0), "fast", False),
        ("3.6.0", (9, 0), "exact", False),
        ("3.7.1", (10, 0), "exact", False),
    ],
)
def test_exact_numerics_refuse_a_compiler_that_would_break_them(
    checkpoint, monkeypatch, release, capability, numerics, is_refused
):
    setup, refusal = setup_of(checkpoint, numerics=numerics), "Triton 3.7 or later"
    monkeypatch.setattr(triton, "__version__", release)
    with (
        fake_worker(setup) as (_, first),
        mock.patch.object(torch.cuda, "get_device_capability", lambda _: capability),
        pytest.raises(ConfigError, match=refusal) if is_refused else contextlib.nullcontext(),
    ):
        worker.Worker(setup, first._group, DEVICE)


def test_a_cache_of_a_given_size_needs_no_rehearsal(checkpoint):
    with fake_worker(setup_of(checkpoint, num_kv_blocks=8)) as (gpu, rank):
        gpu.launches.clear()
        rank.max_kv_blocks()
        assert gpu.launches == []


def test_the_rehearsals_dense_logits_do_not_grow_with_the_step(checkpoint):
    setup = setup_of(checkpoint, max_num_batched_tokens=16384, max_num_seqs=256)
    for plan in heaviest_plans(setup):
        dense = {join.slot for join in plan.joins if join.settings.params.return_sample_logits}
        assert sum(readout.rows for readout in plan.readouts) > 10 * setup.max_dense_rows
        assert sum(r.rows for r in plan.readouts if r.slot in dense) == setup.max_dense_rows + 1


def test_a_step_returns_no_more_dense_logits_than_its_limit(checkpoint, monkeypatch):
    common = {"seed": 1, "max_tokens": 6, "ignore_eos": True}
    prompts = [list(range(5, 25)), [9] * 12, [8, 7], [3] * 30]
    params = [
        SamplingParams(**common, return_prompt_logits=True),
        SamplingParams(**common, return_sample_logits=True, n=7),
        SamplingParams(**common, return_sample_logits=True, trace_decode_token_ids=[4] * 6),
        SamplingParams(**common, prompt_logprobs=1),
    ]
    expected, by_slot, dense, rows = run(checkpoint, prompts, params), {}, [], []

    def count(plan):
        for join in plan.joins:
            is_shared = isinstance(join.settings, int)
            by_slot[join.slot] = by_slot[join.settings] if is_shared else join.settings.params
        names = [
            "return_prompt_logits" if r.kind is RowKind.PROMPT else "return_sample_logits"
            for r in plan.readouts
        ]
        pairs = zip(plan.readouts, names, strict=True)
        dense.append(sum(r.rows for r, name in pairs if getattr(by_slot[r.slot], name)))
        rows.extend(chunk.rows for chunk in plan.chunks)

    monkeypatch.setattr(WorkerSetup, "max_dense_rows", 4)
    with threaded_driver(checkpoint, count, num_speculative_tokens=2) as driver:
        assert_same(driver.generate(prompts, params), expected)
    assert (max(dense), max(rows)) == (4, 30)


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_leaves_the_random_state_to_other_threads(fails):
    seen = []

    def work():
        seen.append(gpu.generator.state)
        return 1 / (not fails)

    with FakeGPU().installed() as gpu, contextlib.suppress(ZeroDivisionError):
        seen.append(recording.capturer(DEVICE)(work).graph.generator_state != "the default")
    assert seen == ["the default", True][: 2 - fails]
    assert not gpu.capturing


def capture_and_download(streams_of_others):
    for _ in range(STREAMS):
        transfer.Download(torch.zeros(1, device=DEVICE))
        for _ in range(streams_of_others):
            torch.cuda.Stream(DEVICE)
        recording.capturer(DEVICE)(lambda: None)


@pytest.mark.parametrize("streams_of_others", [0, STREAMS - 1])
def test_no_graph_is_captured_on_the_stream_of_downloads(streams_of_others):
    with FakeGPU().installed():
        capture_and_download(streams_of_others)


def test_the_fake_gpu_deals_out_a_stream_twice(monkeypatch):
    downloads = functools.cache(lambda device: torch.cuda.Stream(device))
    monkeypatch.setattr(transfer, "_download_stream", downloads)
    with FakeGPU().installed(), pytest.raises(StreamClash):
        capture_and_download(STREAMS - 1)


def test_the_fake_gpu_notices_a_gather_that_is_read_too_late():
    with FakeGPU().installed() as gpu:
        group, block = LoneRank(gpu, 0, 2), torch.zeros(4, device=DEVICE)
        first, second, _ = (group.all_gather(block) for _ in range(3))
        second.sum()
        with pytest.raises(StaleGather):
            first.sum()


def test_the_fake_gpu_counts_pinned_memory_as_torch_keeps_it():
    with FakeGPU().installed() as gpu:
        on_device = torch.empty(5 << 20, dtype=torch.uint8, device=DEVICE)
        slices = [on_device.to("cpu", non_blocking=True) for _ in range(3)]
        assert gpu.pinned == 24 << 20
        slices[:] = slices[:1]
        slices.append(torch.empty(7 << 20, dtype=torch.uint8, pin_memory=True))
        assert gpu.pinned == 24 << 20
        devices.return_free_memory(DEVICE)
        assert gpu.pinned == 16 << 20


@pytest.mark.parametrize(
    ("params", "launches"),
    [([gpu_counts.GREEDY], 7), ([gpu_counts.SAMPLED], 7), (gpu_counts.MIXED, 12)],
    ids=["greedy", "sampled", "mixed"],
)
def test_a_decode_step_is_two_graphs_and_a_few_launches(params, launches):
    step = gpu_counts.trace(MODELS["Llama-3-8B"] | {"num_hidden_layers": 2}, 8, 64, *params)
    assert len(step.outside) <= launches and len(step.graphs) == 2, step.outside
    forward, sampling = ([launch.name for launch in graph] for graph in step.graphs)
    assert len(forward) <= 5 + 2 * 17 and forward.count("_deal") == 1, forward
    assert {"all_to_all", "_pick_tokens", "all_gather"} <= set(sampling)


def test_no_copy_follows_the_all_gathers_of_a_mixture_of_experts():
    mixture = {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
    }
    forward = [
        launch.name for launch in gpu_counts.trace(mixture, 4, 2, gpu_counts.GREEDY).graphs[0]
    ]
    assert forward.count("all_gather") == 5 and "_multiply_grouped" in forward
    assert "cat" not in forward
