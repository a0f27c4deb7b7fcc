"""A request for every output of a dense model, and transformers as its oracle."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tokenshard import SamplingParams

PROMPT = [(7 * i * i + 3) % 280 for i in range(70)]
EVERYTHING = SamplingParams(
    seed=5,
    max_tokens=12,
    ignore_eos=True,
    top_p=0.9,
    logprobs=5,
    prompt_logprobs=1,
    return_sampling_mask=True,
    return_prompt_logits=True,
    return_sample_logits=True,
)


def assert_close_to_transformers(model, result):
    choice = result.outputs[0]
    tokens = torch.tensor(result.prompt_token_ids + choice.token_ids)
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = oracle(tokens[None]).logits[0, :-1]
    expected = logits.log_softmax(-1)
    ours = np.concatenate([result.prompt_logprobs.logprobs, choice.logprobs.logprobs])
    np.testing.assert_allclose(ours, expected.gather(1, tokens[1:, None])[:, 0], atol=1e-3, rtol=0)
    best = expected[-len(choice.token_ids) :].topk(5)
    np.testing.assert_allclose(choice.logprobs.top_logprobs, best.values, atol=1e-3, rtol=0)
    dense = np.concatenate([result.prompt_logits, choice.sample_logits])
    np.testing.assert_allclose(dense, logits, atol=1e-3, rtol=0)
