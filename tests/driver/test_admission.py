import contextlib
import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checkpoints import VOCAB, tiny_checkpoint
from tests.compare import assert_same
from tests.ranks import threaded_driver
from tokenshard import ConfigError, Driver, EngineConfig, InvalidRequestError, SamplingParams
from tokenshard.api.prompts import Prompt
from tokenshard.driver.admission import Admission
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.startup.settings import prepare

FLOATS = "temperature top_p min_p repetition_penalty frequency_penalty presence_penalty".split()  # noqa: SIM905
BAD_PARAMS = [
    *({name: value} for name in FLOATS for value in (math.nan, math.inf, -3, "1", 10**400)),
    *(
        {name: value}
        for token in (VOCAB, -2, 2**70)
        for name, value in {
            "stop_token_ids": [token],
            "allowed_token_ids": [token],
            "logit_bias": {token: 1},
            "logprob_token_ids": [token],
            "prompt_logprob_token_ids": [[token], [1]],
            "trace_decode_token_ids": [token],
        }.items()
    ),
    {"trace_sampling_mask": [[4, VOCAB]], "trace_decode_token_ids": [4]},
    {"trace_sampling_mask": [[5]], "trace_decode_token_ids": [4]},
    {"trace_sampling_mask": [[4], [4]], "trace_decode_token_ids": [4]},
    {"trace_sampling_mask": [[4]]},
    {"stop_token_ids": [-1]},
    {"logit_bias": {1: math.nan}},
    {"logit_bias": {1: 1e39}},
    {"seed": 2**64},
    {"top_k": 0.01},
    {"top_k": -2},
    {"top_p": 0},
    {"n": 0},
    {"max_tokens": 0},
    {"min_tokens": 17},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [281]},
    {"bad_words": [""]},
    {"stop": [""]},
    {"stop": "a", "detokenize": False},
    {"logprobs": -2},
    {"logprobs_mode": "raw_logprob"},
    {"prompt_logprob_start": 1},
    {"prompt_logprob_start": 2, "prompt_logprobs": 0},
    {"prompt_logprob_token_ids": [[1]]},
    {"prompt_logprob_token_ids": [[], []]},
    {"structured_outputs": {"regex": "("}},
]


@pytest.mark.parametrize("params", BAD_PARAMS, ids=lambda params: str(params)[:60])
def test_a_bad_parameter_is_refused_by_name(driver, params):
    name = next(iter(params))
    with pytest.raises(InvalidRequestError, match=name) as caught:
        driver.generate([[4, 5, 6]], params)
    assert caught.value.param == name


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ([], "the prompt is empty"),
        ([4, VOCAB], f"id {VOCAB}, outside the vocabulary"),
        ([-1], "id -1, outside"),
        ([4, 1.5], "token_ids"),
        ([4] * 512, "512 tokens.*max_model_len 512"),
        ("lone \ud800", "not valid Unicode"),
        (None, "exactly one of"),
        ({"prompt": "a", "token_ids": [4]}, "exactly one of"),
        ({"promt": "a"}, "did you mean 'prompt'"),
        ({"prompt": "a", "continue_final_message": True}, "messages only"),
        ({"messages": []}, "messages is empty"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_of_the_batch_runs(driver, prompt, message):
    before = driver.stats().prefill_tokens
    with pytest.raises(InvalidRequestError, match=f"prompt 1: .*{message}"):
        driver.generate(["fine", prompt])
    assert driver.stats().prefill_tokens == before


@pytest.mark.parametrize("params", [{"extra_args": {"a": object()}}, {"stop": "\ud800"}])
def test_what_cannot_reach_the_workers_is_refused(driver, params):
    with pytest.raises(InvalidRequestError, match="cannot be sent"):
        driver.generate("a", params)


def holding_itself():
    values = []
    values.append(values)
    return values


UNREADABLE = {
    "huge": lambda: 10**5000,
    "huge in a list": lambda: [10**5000],
    "huge key": lambda: {10**5000: 1},
    "0-d array": lambda: np.array(5),
    "0-d tensor": lambda: torch.tensor(5),
    "tensor with no data": lambda: torch.ones(2, dtype=torch.int64, device="meta"),
    "3-d array": lambda: np.ones((1, 1, 1), int),
    "loop": holding_itself,
    "endless range": lambda: [range(10**30)],
    "bytes": lambda: b"\xff",
    "object": object,
}


@pytest.mark.parametrize("make", UNREADABLE.values(), ids=UNREADABLE)
def test_no_value_raises_anything_but_a_refusal(driver, make):
    with pytest.raises(InvalidRequestError):
        driver.generate(make())
    for name in Prompt.__struct_fields__:
        with pytest.raises(InvalidRequestError):
            driver.submit({"prompt": "a", name: make()})
    for name in SamplingParams.__struct_fields__:
        with contextlib.suppress(InvalidRequestError):  # some are valid, as a huge max_tokens is
            driver.engine.admission.admit("a", {name: make()})


@pytest.mark.parametrize(
    "prompt",
    ["the rest " * 10**6, [{"role": "user", "content": "é" * 10**6}]],
    ids=["text", "chat"],
)
def test_a_text_far_too_long_is_refused_before_it_is_all_tokenised(driver, monkeypatch, prompt):
    tokenizer, sizes = driver.engine.model.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, s: sizes.append(len(t)) or encode(t, s))
    with pytest.raises(InvalidRequestError, match=r"over 1024 tokens.*max_model_len 512"):
        driver.generate(prompt)
    assert sum(sizes) < 10**5


def test_fields_that_ask_for_nothing_pass(driver):
    prompt = {"prompt": "a", "add_generation_prompt": None, "chat_template_kwargs": {}, "tools": []}
    params = {
        "seed": 1,
        "structured_outputs": None,
        "user": "me",
        "stop": "",
        "logprob_token_ids": [],
    }
    assert_same(driver.generate(prompt, params), driver.generate("a", {"seed": 1}))


def test_numpy_and_torch_values_work_like_pythons(driver):
    params = {"seed": 3, "top_p": 0.5, "logit_bias": {4: 2.0}, "allowed_token_ids": [4, 5, 6]}
    arrays = {
        "seed": np.int64(3),
        "top_p": torch.tensor(0.5),
        "logit_bias": {np.int32(4): np.float32(2)},
        "allowed_token_ids": np.arange(4, 7),
    }
    expected = driver.generate([7, 8], params)
    for prompts in np.array([[7, 8]]), torch.tensor([7, 8]), [{"prompt_token_ids": (7, 8)}]:
        assert_same(driver.generate(prompts, SamplingParams(**arrays)), expected)


def test_limits_are_refused_with_the_sizes_at_fault(checkpoint):
    limits = {"max_logprobs": 5, "max_output_bytes": 20_000, "num_kv_blocks": 4}
    with threaded_driver(checkpoint, **limits) as driver:
        for params, message in [
            ({"logprobs": 6}, "asks for 6 scores a token, but max_logprobs is 5"),
            ({"prompt_logprobs": -1}, f"asks for {VOCAB} scores"),
            (
                {"return_sample_logits": True, "n": 2},
                "36,480 bytes, but max_output_bytes is 20,000",
            ),
            ({"return_prompt_logits": True}, "33,188 bytes"),
            ({"max_tokens": 36}, "do not fit the KV cache of 64 tokens"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                driver.generate([4] * 30, params)


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_small_cache_runs_what_fits_and_never_passes_the_rest_off_as_whole(
    checkpoint, driver, drafts
):
    prompt, params = [4] * 30, {"seed": 3, "max_tokens": None, "allowed_token_ids": [*range(9, 99)]}
    [whole] = driver.generate([prompt], params | {"max_tokens": 35})[0].outputs
    ends = {"stop_token_ids": [whole.token_ids[3]]}
    with threaded_driver(checkpoint, num_kv_blocks=4, num_speculative_tokens=drafts) as small:
        assert_same(*(each.generate([prompt], params | ends) for each in (small, driver)))
        [cut] = small.generate([prompt], params)[0].outputs
        assert (cut.finish_reason, "filled the KV cache" in cut.error) == ("error", True)
        assert cut.token_ids == whole.token_ids
        for sure in {"ignore_eos": True}, {"min_tokens": 40}, {"trace_decode_token_ids": [9] * 40}:
            with pytest.raises(InvalidRequestError, match="do not fit the KV cache of 64 tokens"):
                small.generate([prompt], params | sure)


def test_a_checkpoints_max_new_tokens_beyond_the_cache_refuses_no_request(checkpoint):
    model = prepare({"model": checkpoint})
    admit = Admission(
        dataclasses.replace(model, generation_config={"max_new_tokens": 99}), 64
    ).admit
    assert admit([5], None, defaults=Defaults.CHAT).params.max_tokens == 99


def test_the_engines_defaults_give_way_to_the_request(checkpoint):
    with threaded_driver(
        checkpoint, return_sampling_mask=True, logprobs_mode="raw_logits"
    ) as driver:
        own = {"logprobs": 1, "return_sampling_mask": False, "logprobs_mode": "raw_logprobs"}
        first, second = (r.outputs[0] for r in driver.generate(["a"] * 2, [{"logprobs": 1}, own]))
    assert (first.sampling_mask is None, second.sampling_mask is None) == (False, True)
    assert first.logprobs.top_logprobs[0, 0] > 0 > second.logprobs.top_logprobs[0, 0]


def test_start_up_reports_every_bad_setting_together(checkpoint):
    settings = {
        "model": checkpoint,
        "tensor_parallel_size": 10,
        "executor": "inline",
        "max_model_len": 513,
        "block_size": 24,
        "gpu_memory_utilization": math.nan,
        "logprobs_mode": "raw",
        "device": "cpu",
        "dtype": "float16",
        "sampler": "nowhere:Nothing",
        "max_num_seq": 4,
    }
    with pytest.raises(ConfigError) as caught:
        Driver(settings)
    assert str(caught.value).startswith("9 problems")
    for cause in (
        "only 9 query heads",
        "inline executor runs one rank",
        "max_model_len=513",
        "block_size=24",
        "gpu_memory_utilization=nan",
        "one of raw_logprobs, raw_logits",
        "float32 or bfloat16 only",
        "No module named 'nowhere'",
        "did you mean 'max_num_seqs'",
    ):
        assert cause in str(caught.value)


def test_a_checkpoint_without_a_tokenizer_takes_ids(tmp_path, checkpoint):
    tiny_checkpoint(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with Driver(EngineConfig(str(tmp_path), executor="inline")) as driver:
        choice = driver.generate([4], {"allowed_token_ids": [282]})[0].outputs[0]
        assert (choice.token_ids, choice.text) == ([282] * 16, "")
        with pytest.raises(InvalidRequestError, match="no tokenizer"):
            driver.generate("text")
    with Driver(EngineConfig(str(tmp_path), tokenizer=checkpoint, executor="inline")) as driver:
        assert driver.generate("the")[0].prompt == "the"


def test_settings_may_hold_paths_and_must_be_settings(checkpoint):
    assert prepare(EngineConfig(Path(checkpoint))).name == checkpoint
    with pytest.raises(ConfigError, match="expected an EngineConfig, got a str"):
        Driver(checkpoint)


@pytest.mark.parametrize(
    ("defaults", "top_k", "lengths"),
    [
        (Defaults.DRIVER, 0, [16, 16]),
        (Defaults.GENERATE, 0, [511, 9]),
        (Defaults.COMPLETIONS, 3, [16, 16]),
        (Defaults.CHAT, 3, [511, 9]),
        (Defaults.LLM, 3, [16, 9]),
    ],
)
def test_each_front_takes_its_own_defaults_from_the_checkpoint(
    checkpoint, defaults, top_k, lengths
):
    model = prepare({"model": checkpoint})
    for length, max_new_tokens in zip(lengths, [None, 9], strict=True):
        generation = {"top_k": 3, "max_new_tokens": max_new_tokens}
        admit = Admission(dataclasses.replace(model, generation_config=generation), 512).admit
        params = admit([5], None, defaults=defaults).params
        assert (params.top_k, params.max_tokens) == (top_k, length)
        params = admit([5], {"top_k": 7, "max_tokens": 20}, defaults=defaults).params
        assert (params.top_k, params.max_tokens) == (7, 20)
