"""verifiers' and SkyRL's real clients, against a server on loopback."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.adapters import peft_model, saved
from tests.checkpoints import oracle, tiny_tokenizer
from tests.clients.launch import run_program
from tests.mixtures import reference_run, tiny_mixture
from tests.server.harness import serving, start_engine
from tokenshard.training import masked_logprobs

pytestmark = pytest.mark.slow

QWEN_MARKERS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>"]
QWEN_MARKERS += ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def mixture(folder, seed=0):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(QWEN_MARKERS)
    model = tiny_mixture(folder, vocab_size=len(tokenizer), seed=seed)
    tokenizer.save_pretrained(folder)
    return model


@pytest.fixture
def model(tmp_path):
    return mixture(tmp_path / "model")


@pytest.fixture
def run(request, tmp_path):
    if not (folder := request.config.getoption("--rl-clients")):
        pytest.skip("give --rl-clients, as `make test-slow` does")
    path = os.pathsep.join([str(Path(folder).absolute()), str(Path(__file__).parents[2])])
    variables = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    return lambda *args: run_program(sys.executable, "rl_programs.py", args, tmp_path, **variables)


@pytest.fixture
def server(run, model):
    """Started with the flags that docs/trainers.md gives."""
    settings = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    settings |= {"enable_return_routed_experts": True, "enable_lora": True}
    shapes = {"return_tokens_as_token_ids": True, "return_raw_routed_experts": True}
    with (
        start_engine(model, **settings) as engine,
        serving(engine, enable_admin_routes=True, **shapes) as client,
    ):
        yield client


def assert_drawn_by(policy, rollout):
    """A trainer that has only what its client read gets the engine's logprobs and experts."""
    tokens, drawn = torch.tensor(rollout["token_ids"]), torch.tensor(rollout["drawn"])
    logits, experts = reference_run(policy, rollout["token_ids"][:-1])
    offsets = np.cumsum([0, *filter(None, rollout["mask_sizes"])])
    found = masked_logprobs(logits[drawn[1:]], tokens[drawn], rollout["mask_ids"], offsets, 0.7)
    torch.testing.assert_close(found, torch.tensor(rollout["logprobs"])[drawn], atol=1e-4, rtol=0)
    read = torch.tensor(rollout["routed_experts"][: len(experts)])
    assert torch.equal(read.sort().values, experts.sort().values)


def test_verifiers_collects_an_adapters_episode_with_masks_and_experts(run, server, model):
    policy = peft_model(model, **ATTENTION)
    server.ok("/load_lora_adapter", {"lora_name": "a", "lora_path": saved(policy, f"{model}-a")})
    episode = run("verifiers_episode", server.server.url, model, "a")
    assert np.count_nonzero(np.diff(np.array(episode["drawn"], int)) == 1) == 2
    assert_drawn_by(policy.base_model.model, episode)


def test_skyrl_sleeps_sends_weights_and_loads_an_adapter(run, server, model, tmp_path):
    newer = mixture(tmp_path / "newer", seed=1)
    adapted = peft_model(newer, **ATTENTION)
    rollouts = run("skyrl_steps", server.server.url, newer, saved(adapted, tmp_path / "adapter"))
    policies = oracle(model), oracle(newer), adapted.base_model.model
    for policy, rollout in zip(policies, rollouts, strict=True):
        assert_drawn_by(policy, rollout)
