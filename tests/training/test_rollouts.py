import pytest
import torch
from transformers import AutoModelForCausalLM

from tokenshard import SamplingParams
from tokenshard.training import masked_logprobs, pad_rollouts

MASKS = [[1, 4, 6], [2], [0, 1, 2, 3, 4, 5, 6]]
IDS, OFFSETS, TOKENS = [i for mask in MASKS for i in mask], [0, 3, 4, 11], [4, 2, 0]


@pytest.mark.parametrize("temperature", [1.0, 0.01, torch.tensor([0.5, 0.0, 2.0])])
def test_values_and_gradients_match_a_dense_mask(temperature):
    logits = torch.randn(3, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    logits.requires_grad_()
    inside = torch.tensor([[i in mask for i in range(7)] for mask in MASKS])
    scale = torch.as_tensor(temperature, dtype=torch.float64).expand(3).clamp(min=1e-9)[:, None]
    dense = (logits / scale).masked_fill(~inside, -torch.inf).log_softmax(1)[range(3), TOKENS]
    ours = masked_logprobs(logits, TOKENS, IDS, OFFSETS, temperature)
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), logits) for v in (ours, dense)))


@pytest.mark.parametrize(
    ("tokens", "ids", "message"),
    [
        ([4, 3, 0], IDS, "token 1 is not in its mask"),
        ([4, 2], IDS, "2 tokens need"),
        (TOKENS, IDS[1:], "span 11"),
    ],
)
def test_misaligned_inputs_are_refused(tokens, ids, message):
    with pytest.raises(ValueError, match=message):
        masked_logprobs(torch.zeros(3, 7), tokens, ids, OFFSETS)


def test_a_trainer_reproduces_the_sampling_logprobs_of_padded_rollouts(driver, checkpoint):
    common = {"seed": 1, "n": 2, "temperature": 0.8, "return_sampling_mask": True, "logprobs": 0}
    batch = [SamplingParams(top_k=4, max_tokens=3, **common), SamplingParams(top_p=0.9, **common)]
    results = driver.generate([[4, 5, 6, 7], [8]], batch)
    rollouts = pad_rollouts(results, pad_token_id=9).to("cpu")

    first = results[0].outputs[1]
    assert rollouts.groups.tolist() == [0, 0, 1, 1]
    assert rollouts.input_ids[1].tolist() == [4, 5, 6, 7, *first.token_ids] + [9] * 10
    assert rollouts.completion_mask[1].nonzero()[:, 0].tolist() == [4, 5, 6]
    assert rollouts.logprobs[1, 4:7].tolist() == first.logprobs.logprobs.tolist()

    trainer = AutoModelForCausalLM.from_pretrained(checkpoint)
    logits = trainer(rollouts.input_ids, attention_mask=rollouts.attention_mask).logits
    torch.testing.assert_close(
        rollouts.replay(logits, 0.8), rollouts.sampling_logprobs, atol=1e-4, rtol=0
    )


def test_results_that_do_not_fit_together_are_refused(driver):
    results = driver.generate([[4], [5]], [{"return_sampling_mask": True}, {}])
    with pytest.raises(ValueError, match="only some of the results have a sampling mask"):
        pad_rollouts(results)
    with pytest.raises(ValueError, match="no masks"):
        pad_rollouts(results[1:]).replay(torch.zeros(1, 17, 283))
