"""The second graph of a decode step, on real ranks with a stand-in for the graph."""

import pytest
from msgspec.structs import replace

from tests.compare import assert_same
from tests.cuda.replays import padded, run_again
from tests.ranks import PLAINEST, run
from tokenshard import SamplingParams
from tokenshard.kernels import cpu
from tokenshard.workers import forward, sampling_graphs

PROMPTS = [[5 + row, 6, 7, 5 + row, 6] for row in range(5)]
SCORED = {"top_k": 6, "logprobs": 3, "return_sampling_mask": True}


@pytest.fixture
def replayed(monkeypatch):
    """The graph of each replay."""
    replayed, record = [], cpu.record

    def capture(work):
        return lambda words: replayed.append(work) or run_again(work)(words)

    monkeypatch.setattr(cpu, "REPLAYS_FEWER_ROWS", False)
    monkeypatch.setattr(cpu, "record", lambda *args: [padded(r) for r in record(*args)])
    monkeypatch.setattr(cpu, "capturer", lambda device: capture)
    monkeypatch.setattr(cpu, "fused_sampler", lambda *_: None)
    return replayed


def requests(**shared):
    """They end one by one, and the first to end is the only one with a penalty."""
    first = SamplingParams(ignore_eos=True, top_p=0.9, **shared)
    return [
        replace(
            first,
            seed=row,
            max_tokens=5 + 3 * row,
            temperature=1 + row / 4,
            repetition_penalty=1.0 if row else 1.5,
        )
        for row in range(len(PROMPTS))
    ]


def assert_same_as_eager(checkpoint, params, **settings):
    expected = run(checkpoint, PROMPTS, params, enforce_eager=True, **PLAINEST)
    assert_same(run(checkpoint, PROMPTS, params, max_num_seqs=8, **settings), expected)


@pytest.mark.parametrize(
    ("shared", "settings"),
    [
        ({}, {}),
        (SCORED, {"tensor_parallel_size": 3, "num_speculative_tokens": 2}),
        (
            {"logprobs": 2, "logprobs_mode": "processed_logprobs", "return_sampling_mask": True},
            {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": False},
        ),
    ],
    ids=["plain", "sharded-drafts", "replicated"],
)
def test_replays_change_no_bit(checkpoint, replayed, shared, settings):
    assert_same_as_eager(checkpoint, requests(**shared), **settings)
    assert len(set(replayed)) >= 3


MASKED = {"return_sampling_mask": True}
MIXES = {
    "masks": [
        {"temperature": 0} | MASKED,
        {"top_k": 6} | MASKED,
        {},
        {"top_k": 3} | MASKED,
        MASKED,
    ],
    "scores": [{"logprobs": 1}, SCORED, MASKED, SCORED | {"temperature": 0}, {"logprobs": 1}],
    "processed": [
        SCORED | {"logprobs_mode": "processed_logprobs", "temperature": row % 2} for row in range(5)
    ],
}


@pytest.mark.parametrize("mix", MIXES)
def test_requests_with_different_outputs_share_a_graph(checkpoint, replayed, monkeypatch, mix):
    served, call = [], sampling_graphs.SamplingGraphs.__call__

    def watched(self, plan, *rest):
        records = call(self, plan, *rest)
        if len(plan.chunks) == len(PROMPTS):
            served.append(records is not None)
        return records

    monkeypatch.setattr(sampling_graphs.SamplingGraphs, "__call__", watched)
    params = [replace(p, **own) for p, own in zip(requests(), MIXES[mix], strict=True)]
    assert_same_as_eager(checkpoint, params, tensor_parallel_size=2, num_speculative_tokens=1)
    assert served and all(served) and replayed


@pytest.mark.parametrize("recorded_rows", [2048, 16], ids=["after-a-graph", "after-eager"])
def test_steps_with_prompts_and_forks_replay_the_sampler(
    checkpoint, replayed, monkeypatch, recorded_rows
):
    monkeypatch.setattr(forward, "MAX_RECORDED_ROWS", recorded_rows)
    monkeypatch.setattr(forward, "PROMPT_BUCKETS", (8, 12))
    prompts = [list(range(row, 2 * row + 9)) for row in range(8)]
    params = [SamplingParams(seed=row, max_tokens=1, n=1 + row % 2, **SCORED) for row in range(8)]
    settings = {"max_num_seqs": 3, "max_num_batched_tokens": 24, "tensor_parallel_size": 2}
    results = run(checkpoint, prompts, params, **settings)
    assert_same(results, run(checkpoint, prompts, params, enforce_eager=True, **PLAINEST))
    assert len(replayed) >= 4


@pytest.mark.parametrize(
    "odd",
    [{"logit_bias": {9: 4.0}}, {"logprob_token_ids": [4]}, {"return_sample_logits": True}],
    ids=str,
)
def test_a_step_with_one_odd_request_is_not_replayed(checkpoint, replayed, odd):
    params = requests()
    params[-1] = replace(params[-1], **odd | {"max_tokens": params[-2].max_tokens})
    assert_same_as_eager(checkpoint, params)
    assert not replayed


def test_steps_run_eagerly_once_there_are_enough_graphs(checkpoint, replayed, monkeypatch):
    monkeypatch.setattr(sampling_graphs, "MAX_GRAPHS", 3)  # The warm-up and the prompts take two.
    assert_same_as_eager(checkpoint, requests())
    assert len(set(replayed)) == 1
