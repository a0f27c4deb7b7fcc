import json

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.capture.commands import tokenshard
from tests.ranks import run
from tests.server.harness import COMPLETIONS, GENERATE, MSGPACK, serving
from tokenshard import LLM, GenerateReply, RequestOutput, SamplingParams, decode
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
        rollouts.replay(logits), rollouts.sampling_logprobs, atol=1e-4, rtol=0
    )


def test_results_that_do_not_fit_together_are_refused(driver):
    results = driver.generate([[4], [5]], [{"return_sampling_mask": True}, {}])
    with pytest.raises(ValueError, match="only some of the results have a sampling mask"):
        pad_rollouts(results)
    with pytest.raises(ValueError, match="no masks"):
        pad_rollouts(results[1:]).replay(torch.zeros(1, 17, 283))


PROMPT = [4, 9, 4, 6]
# With so few ids, the output soon repeats itself and the prompt.
ROLLOUT = {"seed": 2, "n": 2, "max_tokens": 12, "allowed_token_ids": [*range(3, 11)], "logprobs": 1}
ROLLOUT["return_sampling_mask"] = True
EVERY_EDIT = {
    "temperature": 1.7,
    "logit_bias": {4: 1.5, 10: -2.0},
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "presence_penalty": -0.6,
}


@pytest.fixture(scope="module")
def policy(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint)


def assert_replays(batch, policy, **options):
    logits = policy(batch.input_ids, attention_mask=batch.attention_mask).logits
    replayed = batch.replay(logits, **options)
    torch.testing.assert_close(replayed, batch.sampling_logprobs, atol=1e-4, rtol=0)


def test_each_row_is_replayed_under_its_own_settings(driver, policy):
    each = [{name: value} for name, value in EVERY_EDIT.items()]
    each += [{}, EVERY_EDIT | {"top_p": 0.8, "max_tokens": 5}, {"logit_bias": {3: 3e38, 5: 3e38}}]
    each += [{"temperature": 0, "presence_penalty": 2}, {"temperature": 1e-60}]
    prompts = [PROMPT[: 2 + index % 3] for index in range(len(each))]
    results = driver.generate(prompts, [ROLLOUT | own for own in each])
    assert_replays(pad_rollouts(results, pad_token_id=4).to("cpu"), policy)


def test_gradients_pass_through_bias_and_penalties(driver):
    batch = pad_rollouts(driver.generate([PROMPT], ROLLOUT | EVERY_EDIT | {"max_tokens": 4}))
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 8, 11, dtype=torch.float64, generator=generator, requires_grad=True)
    assert torch.autograd.gradcheck(batch.replay, logits, fast_mode=True)


def test_results_of_every_front_and_file_give_the_same_batch(checkpoint, policy, tmp_path):
    params = ROLLOUT | EVERY_EDIT
    body = {"token_ids": PROMPT, "sampling_params": params, "return_token_ids": True}
    llm = LLM(checkpoint, executor="inline", num_kv_blocks=32)
    with llm.driver as driver, serving(driver.engine) as client:
        expected = pad_rollouts(driver.generate([PROMPT], params))
        results = [
            *llm.generate([PROMPT], SamplingParams(**params), use_tqdm=False),
            RequestOutput.join([*driver.submit(PROMPT, params | {"output_kind": 1})]),
            client.ok(GENERATE, body),
            decode(client.post(GENERATE, json=body, headers=MSGPACK).content, GenerateReply),
        ]
        for reply, message in [
            (client.ok(GENERATE, body | {"return_token_ids": False}), "set return_token_ids"),
            (client.post(GENERATE, json={"token_ids": [999]}).json(), "outside the vocabulary"),
            (client.ok(COMPLETIONS, {"prompt": PROMPT}), "not a reply of the generate route"),
        ]:
            with pytest.raises(ValueError, match=message):
                pad_rollouts([reply])
    (source := tmp_path / "in.jsonl").write_text(json.dumps(body))
    results.append(json.loads(tokenshard("generate", checkpoint, f"--input={source}").out))
    for result in results:
        batch = pad_rollouts([result])
        for name, value in vars(expected).items():
            own = getattr(batch, name)
            assert torch.equal(own, value) if isinstance(value, torch.Tensor) else own == value
    assert_replays(expected, policy)


def test_a_result_without_its_settings_needs_a_temperature(driver, policy):
    [result] = driver.generate([PROMPT], ROLLOUT | {"temperature": 0.6})
    batch = pad_rollouts([result, msgspec.structs.replace(result, sampling_settings=None)])
    with pytest.raises(ValueError, match="do not say how they were sampled"):
        assert_replays(batch, policy)
    assert_replays(batch, policy, temperature=0.6)


def test_replay_refuses_only_the_rollouts_that_an_extension_edited(checkpoint, policy):
    each = [ROLLOUT, ROLLOUT | {"extra_args": {"echo": 1.0}}]
    results = run(checkpoint, [PROMPT] * 2, each, logits_processors=("tests.extensions:Echo",))
    assert_replays(pad_rollouts(results[:1]), policy)
    with pytest.raises(ValueError, match=r"sampled through tests\.extensions:Echo"):
        assert_replays(pad_rollouts(results), policy, temperature=1.0)
