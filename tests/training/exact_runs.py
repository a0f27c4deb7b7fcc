"""Rollouts of a tiny model, and the comparisons that exact training must pass."""

import torch

from tests.adapters import peft_model, tensors_of
from tokenshard import SamplingParams
from tokenshard.training import pad_rollouts

PROMPTS = [[7], [5, 17, 3, 40, 9, 17, 3], list(range(20, 65))]
MASKED = SamplingParams(
    n=2,
    seed=0,
    temperature=0.8,
    top_p=0.9,
    max_tokens=12,
    ignore_eos=True,
    logprobs=0,
    return_sampling_mask=True,
)
SMALL = {"num_kv_blocks": 64, "max_num_seqs": 6, "max_num_batched_tokens": 33}


def roll_out(driver, params=MASKED, prompts=PROMPTS, **fields):
    return pad_rollouts(driver.generate([{"token_ids": p} | fields for p in prompts], params))


def differing(ours, theirs):
    """How many values have other bits."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return int((ours.detach().view(torch.int32) != theirs.view(torch.int32)).sum())


def gradients(model, logprobs):
    """Those of a policy-gradient loss with fixed, random advantages."""
    model.zero_grad()
    advantages = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(1))
    (logprobs * advantages).sum().backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def replayed(model, batch):
    return batch.replay(model(batch.input_ids, attention_mask=batch.attention_mask).logits)


def assert_same_gradients(found, expected, tolerance=1e-4):
    """A gradient that is zero but for rounding, as a key bias's is, has the others' scale."""
    assert found.keys() == expected.keys()
    floor = 1e-2 * torch.stack([tensor.norm() for tensor in expected.values()]).median()
    errors = {
        n: float((found[n] - g).norm() / g.norm().clamp(min=floor)) for n, g in expected.items()
    }
    assert max(errors.values()) <= tolerance, max(errors.items(), key=lambda item: item[1])


def trainable_adapter(folder, **config):
    policy = peft_model(folder, **config)
    for tensor in tensors_of(policy)[0].values():
        tensor.requires_grad_()
    return policy
