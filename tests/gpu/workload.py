"""Requests that reach every branch of a step, and that end one by one, so that batches shrink."""

import numpy as np

from tokenshard import SamplingParams

FEATURES = [
    {"temperature": 0, "logprobs": 2, "logprobs_mode": "processed_logprobs"},
    {"top_k": 5, "logprobs": 3, "return_sampling_mask": True, "n": 2},
    {
        "top_p": 0.9,
        "logprobs": 1,
        "logprobs_mode": "processed_logits",
        "return_sampling_mask": True,
    },
    {
        "min_p": 0.1,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "logprob_token_ids": [4, 9],
    },
    {"allowed_token_ids": [5, 6, 7], "logit_bias": {5: 2.0}, "return_sample_logits": True},
    {"bad_words": ["the", "he re"], "min_tokens": 2, "stop_token_ids": [3]},
    {"prompt_logprobs": 2, "return_prompt_logits": True},
    {"prompt_logprob_start": 1, "prompt_logprob_token_ids": [[4, -1]] * 3},
    {"trace_decode_token_ids": [8, 9], "trace_sampling_mask": [[7, 8], [9]], "logprobs": 0},
]


def requests(longest=40):
    """Prompts and their settings. The prompts repeat themselves, which makes for drafts."""
    lengths = [longest, 17, 1, 30, 9, 2, longest // 2, 5, 3]
    prompts = [[5 + (row + i) % (3 + row) for i in range(n)] for row, n in enumerate(lengths)]
    params = [
        SamplingParams(seed=row, max_tokens=11 - row, ignore_eos=True, **features)
        for row, features in enumerate(FEATURES)
    ]
    return prompts, params


def logits(driver):
    """[positions, vocab] over a fixed text: prefill rows, and then one row at a time."""
    params = SamplingParams(
        max_tokens=4, allowed_token_ids=[7], return_prompt_logits=True, return_sample_logits=True
    )
    [result] = driver.generate([list(range(5, 25))], params)
    return np.concatenate([result.prompt_logits, result.outputs[0].sample_logits])


def assert_close(got, expected, dtype):
    """Each row's error, against its size: some hundred roundings of float32, or a few of a half."""
    error = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert error.max() < {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}[dtype]
