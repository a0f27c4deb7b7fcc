"""On a lone CPU rank, the head and the sampler of a run of decode steps are one recording."""

import pytest
from msgspec.structs import replace

from tests.compare import assert_same
from tests.ranks import run
from tokenshard import SamplingParams
from tokenshard.workers.sampling_table import SamplingTable

PROMPTS = [[5, 6, 7], [8, 9], [10, 11, 12, 13]]
PLAIN = SamplingParams(
    seed=3, top_k=9, frequency_penalty=0.7, logprobs=2, return_sampling_mask=True, ignore_eos=True
)


@pytest.fixture
def served(monkeypatch):
    """For each step of the requests, whether a table made its records."""
    steps, call = [], SamplingTable.__call__

    def watched(*arguments):
        steps.append((records := call(*arguments)) is not None)
        return records

    monkeypatch.setattr(SamplingTable, "__call__", watched)
    return steps


@pytest.mark.parametrize("drafts", [0, 2])
def test_it_gives_the_bits_of_eager_steps_as_sequences_end_and_take_over_slots(
    checkpoint, served, drafts
):
    params = [replace(PLAIN, max_tokens=length) for length in (6, 20, 9)]
    settings = {"max_num_seqs": 2, "num_speculative_tokens": drafts}
    results = run(checkpoint, PROMPTS, params, **settings)
    assert sum(served) > 5
    assert_same(results, run(checkpoint, PROMPTS, params, enforce_eager=True))


@pytest.mark.parametrize(
    "other", [{"logprobs": 4}, {"allowed_token_ids": [3, 4]}, {"return_sample_logits": True}]
)
def test_steps_that_it_cannot_serve_run_from_python(checkpoint, served, other):
    params = [replace(PLAIN, max_tokens=6), replace(PLAIN, max_tokens=6, **other)]
    results = run(checkpoint, PROMPTS[:2], params)
    assert served and not any(served)
    assert_same(results, run(checkpoint, PROMPTS[:2], params, enforce_eager=True))
