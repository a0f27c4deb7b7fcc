"""The real client packages, against a server on loopback. `make test-slow` installs them."""

import json
from pathlib import Path

import pytest

from tests.checkpoints import EOS
from tests.clients.launch import run_program
from tests.clients.programs import KEY
from tests.server.harness import GENERATE, serving, start_engine
from tests.server.thinkers import ids_of, thinker_checkpoint

pytestmark = pytest.mark.slow

# With these, a random model writes a call if it must, and otherwise answers "aaa".
BIASES = {EOS: 100, ids_of("a")[0]: 50, ids_of("<tool_call>")[0]: 30}
OBEDIENT = {"temperature": 0, "min_tokens": 3, "logit_bias": BIASES}


@pytest.fixture(scope="module")
def python(request):
    if not (folder := request.config.getoption("--clients")):
        pytest.skip("give --clients, as `make test-slow` does")
    return Path(folder, "bin", "python").absolute()


@pytest.fixture(scope="module")
def client(python, tmp_path_factory):
    with (
        start_engine(thinker_checkpoint(tmp_path_factory.mktemp("thinker"))) as engine,
        serving(engine, api_key=KEY, enable_tokenizer_info_endpoint=True) as client,
    ):
        client.headers["x-api-key"] = KEY
        yield client


@pytest.fixture
def run(python, client, tmp_path):
    def run(name):
        arguments = name, client.server.url, json.dumps(OBEDIENT)
        return run_program(python, "programs.py", arguments, tmp_path)

    return run


@pytest.mark.parametrize("name", ["agents_sdk", "anthropic_client"])
def test_a_tool_loop_finishes_whole_and_streamed(run, name):
    assert run(name) == {"asked": ["Oslo"] * 2, "answers": ["aaa"] * 2}


def test_inspect_ai_survives_a_sample_that_is_too_long_in_each_protocol(run):
    providers = "vllm", "chat", "responses", "messages"
    assert run("inspect_evaluation") == {name: [False, True] for name in providers}


def test_lm_evaluation_harness_scores_with_the_remote_tokenizer(run, client):
    scored = run("harness_scores")
    assert len(scored) >= 4
    for context, answer, score in scored:
        params = {"prompt_logprobs": 0, "max_tokens": 1}
        ids, start = ids_of(context + answer), len(ids_of(context))
        rows = client.ok(GENERATE, {"token_ids": ids, "sampling_params": params})["prompt_logprobs"]
        expected = sum(entry["logprob"] for row in rows[start:] for entry in row.values())
        assert score == pytest.approx(expected, abs=1e-9)
