"""Real TRL, against a real server on loopback."""

import contextlib
import socket
import sys

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tests.server.harness import GENERATE, serving, start_engine
from tokenshard import ConfigError, EngineError
from tokenshard.training.trl import GRPOConfig, GRPOTrainer

KEY = "a-key"
DIFFERENCE = "sampling/sampling_logp_difference/max"
PROMPTS = ["the rest is in", "a cat", "on the way to the sea", "it was"]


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
    with serving(engine, enable_admin_routes=True, api_key=KEY) as client:
        client.headers["authorization"] = f"Bearer {KEY}"
        yield client


def ascii_share(completions, **_):
    return [sum(map(str.isascii, text)) / (len(text) + 1) for text in completions]


def make_trainer(checkpoint, url, folder, api_key=KEY, peft_config=None, **settings):
    defaults = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": str(url),
        "max_steps": 3,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 1e-2,
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": 20,
        "logging_steps": 1,
    }
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    args = GRPOConfig(folder, use_cpu=True, bf16=False, **quiet, **defaults | settings)
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    return GRPOTrainer(
        checkpoint, ascii_share, args, dataset, peft_config=peft_config, api_key=api_key
    )


def assert_trains_on_policy(trainer, server):
    ids = [5, 17, 3, 40, 41]

    def scores():
        reply = server.ok(GENERATE, {"token_ids": ids, "sampling_params": {"prompt_logprobs": 0}})
        rows = zip(ids[1:], reply["prompt_logprobs"][1:], strict=True)
        return torch.tensor([row[str(token)]["logprob"] for token, row in rows])

    def own_scores():
        with torch.no_grad():
            logits = trainer.model(torch.tensor([ids])).logits[0, :-1]
        return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    before = own_scores()
    trainer.train()
    differences = [row[DIFFERENCE] for row in trainer.state.log_history if "grad_norm" in row]
    assert len(differences) == 3
    assert max(differences) < 1e-4
    assert (own_scores() - before).abs().max() > 1e-2  # so stale weights would have shown
    assert (own_scores() - scores()).abs().max() < 1e-4
    assert server.get("/weight_info").json() == {"weight_version": "step 3"}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"peft_config": LoraConfig(r=4, target_modules="all-linear")},
        {"top_p": 1.0, "top_k": 0},
        {"vllm_structured_outputs_regex": "[a-zé]+"},
    ],
    ids=["masks", "lora", "no masks", "regex"],
)
def test_the_trainer_and_the_engine_agree_at_every_step(checkpoint, server, tmp_path, settings):
    assert_trains_on_policy(make_trainer(checkpoint, server.base_url, tmp_path, **settings), server)
    assert "vllm" not in sys.modules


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


def test_what_is_missing_is_named_at_the_start(checkpoint, engine, server, tmp_path):
    with serving(engine) as closed, pytest.raises(ConfigError, match="--enable-admin-routes"):
        make_trainer(checkpoint, closed.base_url, tmp_path)
    with pytest.raises(ConfigError, match="pass api_key, or set TOKENSHARD_API_KEY"):
        make_trainer(checkpoint, server.base_url, tmp_path, api_key="another")
    with pytest.raises(ConfigError, match='set vllm_mode="server"'):
        make_trainer(checkpoint, server.base_url, tmp_path, vllm_mode="colocate")
    with contextlib.closing(socket.socket()) as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(EngineError, match="no server was ready in 0 s: cannot reach"):
            make_trainer(checkpoint, url, tmp_path, vllm_server_timeout=0)
