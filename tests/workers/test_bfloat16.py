"""Whole models in bfloat16 on the CPU. The composition test runs this dtype with every feature."""

import logging

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.ranks import PLAINEST, run, threaded_driver
from tests.workers.oracle import EVERYTHING, PROMPT
from tokenshard import Driver, EngineConfig
from tokenshard.workers import devices


def assert_as_precise_as_transformers(model, result):
    choice = result.outputs[0]
    tokens = torch.tensor(result.prompt_token_ids + choice.token_ids)[None]
    with torch.no_grad():
        oracle, theirs = (
            AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(tokens).logits[0, :-1].float()
            for dtype in (torch.float32, torch.bfloat16)
        )
    ours = torch.from_numpy(np.concatenate([result.prompt_logits, choice.sample_logits]))
    errors = [
        (x.log_softmax(1) - oracle.log_softmax(1)).square().mean().sqrt() for x in (ours, theirs)
    ]
    print("root mean square error of logprobs, ours and transformers':", errors)
    assert 1e-4 < errors[0] <= errors[1]  # The first bound shows that the dtype is not ignored.


def test_is_as_precise_as_transformers_with_the_same_bits_in_any_schedule(tmp_path):
    model = tiny_checkpoint(tmp_path, "qwen3", head_dim=24)
    (alone,) = run(model, [PROMPT], EVERYTHING, dtype="bfloat16", **PLAINEST)
    assert_as_precise_as_transformers(model, alone)
    for size, chunk, drafts in (1, 7, 3), (2, 33, 0), (3, 2048, 2):
        settings = {"tensor_parallel_size": size, "max_num_batched_tokens": chunk}
        prompts = [PROMPT[:40], PROMPT, PROMPT[5:]]
        batch = run(
            model, prompts, EVERYTHING, dtype="bfloat16", num_speculative_tokens=drafts, **settings
        )
        assert_same(batch[1], alone)


def test_sleep_keeps_the_bits_of_a_float32_embedding_that_is_also_the_head(tmp_path):
    model = tiny_checkpoint(tmp_path, tie_word_embeddings=True)
    with threaded_driver(model, dtype="bfloat16") as driver:
        before = driver.generate([PROMPT], EVERYTHING)
        driver.sleep(level=1)
        driver.wake_up()
        assert_same(driver.generate([PROMPT], EVERYTHING), before)


def test_fast_numerics_keep_the_dtype(checkpoint):
    (result,) = run(checkpoint, [PROMPT], EVERYTHING, dtype="bfloat16", numerics="fast")
    assert_as_precise_as_transformers(checkpoint, result)


@pytest.mark.slow
def test_smollm_is_as_precise_as_transformers():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    (result,) = run(model, [PROMPT], EVERYTHING, dtype="bfloat16")
    assert_as_precise_as_transformers(model, result)


@pytest.mark.parametrize(
    ("dtype", "instructions", "lines"),
    [("auto", True, 1), ("auto", False, 0), ("float32", True, 0)],
)
def test_start_up_says_when_bfloat16_would_be_faster(
    checkpoint, dtype, instructions, lines, monkeypatch, caplog
):
    monkeypatch.setattr(devices, "has_bfloat16_instructions", lambda: instructions)
    with caplog.at_level(logging.INFO, "tokenshard"):
        Driver(EngineConfig(checkpoint, dtype=dtype, executor="inline")).close()
    assert caplog.text.count("bfloat16 should be faster") == lines


def test_the_instructions_make_another_platform_in_bfloat16_alone(monkeypatch):
    names = {}
    for instructions in False, True:
        monkeypatch.setattr(devices, "has_bfloat16_instructions", lambda has=instructions: has)
        for dtype in torch.float32, torch.bfloat16:
            names[dtype, instructions] = devices.platform_name(torch.device("cpu"), dtype)
    assert names[torch.float32, False] == names[torch.float32, True]
    assert names[torch.bfloat16, False] != names[torch.bfloat16, True]
