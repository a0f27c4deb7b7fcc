"""Real TRL, against a real server on loopback."""

import contextlib
import socket
import sys

import pytest
from peft import LoraConfig

from examples import trl_grpo
from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tests.driver.faults import Killer
from tests.ranks import threaded_driver
from tests.server.harness import serving, start_engine
from tests.training.trl_runs import (
    KEY,
    ascii_share,
    assert_trains_on_both_replicas,
    assert_trains_on_policy,
    make_trainer,
    serving_a_trainer,
)
from tokenshard import ConfigError, EngineError
from tokenshard.workers.maintenance import Maintenance


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Without masks, TRL could not know of ids that the tokenizer lacks and the engine skips."""
    return tiny_checkpoint(tmp_path_factory.mktemp("policy"), vocab_size=TOKENIZER_SIZE)


@pytest.fixture(scope="module")
def engine(checkpoint):
    with start_engine(checkpoint) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving_a_trainer(engine) as client:
        yield client


def test_two_replicas_agree_with_the_trainer_under_top_p_and_top_k(checkpoint, tmp_path):
    with threaded_driver(checkpoint, data_parallel_size=2) as driver:
        assert_trains_on_both_replicas(driver, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"peft_config": LoraConfig(r=4, target_modules="all-linear")},
        {"top_p": 1.0, "top_k": 0},
        {"vllm_structured_outputs_regex": "[a-zé]+"},
    ],
    ids=["lora", "no masks", "regex"],
)
def test_the_trainer_and_the_engine_agree_at_every_step(checkpoint, server, tmp_path, settings):
    assert_trains_on_policy(make_trainer(checkpoint, server.base_url, tmp_path, **settings), server)
    assert "vllm" not in sys.modules


def test_the_examples_reward_rises(checkpoint, server, tmp_path, monkeypatch):
    monkeypatch.setattr(trl_grpo, "without_e", ascii_share)  # a random model writes no words
    monkeypatch.setenv("TOKENSHARD_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    history = trl_grpo.train(checkpoint, str(server.base_url), steps=20, rate=3e-3)
    first, last = (sum(step["reward"] for step in part) / 3 for part in (history[:3], history[-3:]))
    assert last > first + 0.1
    trl_grpo.plot(history, "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_custom_rollout_gets_alternatives_in_trls_order(
    checkpoint, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKENSHARD_API_KEY", KEY)
    trainer = make_trainer(checkpoint, f"{server.base_url}/v1", tmp_path, api_key=None)
    output = trainer.vllm_generation.vllm_client.generate(["a cat"], n=2, logprobs=3, top_k=2)
    assert output["prompt_ids"] == [trainer.processing_class("a cat").input_ids]
    for tokens, ids, logprobs in zip(
        output["completion_ids"], output["logprob_token_ids"], output["logprobs"], strict=True
    ):
        for token, candidates, (best, second) in zip(tokens, ids, logprobs, strict=True):
            assert token in candidates and best >= second


def test_a_custom_rollout_by_chat_gets_processed_logprobs(checkpoint, server, tmp_path):
    client = make_trainer(checkpoint, server.base_url, tmp_path).vllm_generation.vllm_client
    output = client.chat([[{"role": "user", "content": "a cat"}]], top_k=1, max_tokens=3)
    assert {token[0] for token in output["logprobs"][0]} == {0.0}
    with pytest.raises(ConfigError, match="text only"):
        client.image_features([[object()]])


def test_weights_still_arrive_when_a_replica_is_lost_for_good_in_the_sync(checkpoint, tmp_path):
    with (
        threaded_driver(checkpoint, data_parallel_size=2, max_restarts=0) as driver,
        serving_a_trainer(driver.engine) as server,
    ):
        generation = make_trainer(checkpoint, server.base_url, tmp_path).vllm_generation
        Killer(driver, 0).fatal_methods.append(Maintenance.check_staged)
        generation.sync_weights()
        assert (driver.weight_version, len(driver.workers)) == ("step 0", 1)


def test_what_is_missing_is_named_at_the_start(checkpoint, engine, server, tmp_path):
    with serving(engine) as closed, pytest.raises(ConfigError, match="--enable-admin-routes"):
        make_trainer(checkpoint, closed.base_url, tmp_path)
    with pytest.raises(ConfigError, match="pass api_key, or set TOKENSHARD_API_KEY"):
        make_trainer(checkpoint, server.base_url, tmp_path, api_key="another")
    with contextlib.closing(socket.socket()) as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(EngineError, match="no server was ready in 0 s: cannot reach"):
            make_trainer(checkpoint, url, tmp_path, vllm_server_timeout=0)
