"""What a policy from `make_exact` takes, gives and refuses."""

import copy

import peft
import pytest
import torch
from msgspec.structs import replace
from peft import get_peft_model_state_dict
from peft.helpers import rescale_adapter_scale

from tests.checkpoints import TOKENIZER_SIZE, oracle
from tests.mixtures import tiny_mixture
from tests.ranks import threaded_driver
from tests.training.exact_runs import (
    MASKED,
    PROMPTS,
    SMALL,
    assert_same_gradients,
    differing,
    gradients,
    replayed,
    roll_out,
    trainable_adapter,
)
from tokenshard import ConfigError, StructuredOutputsParams
from tokenshard.training import engine_weights, make_exact, pad_rollouts

UNMASKED = replace(MASKED, top_p=1.0, return_sampling_mask=False)
PROCESSED = replace(UNMASKED, logprobs_mode="processed_logprobs")
EDITS = {
    "logit_bias": {3: 4.0, 17: -2.5, 200: 6.0},
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "presence_penalty": -0.7,
}
IDS = torch.tensor([PROMPTS[2][:12]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_mixture(tmp_path_factory.mktemp("policy"), "qwen3_moe")


@pytest.fixture(scope="module")
def driver(folder):
    with threaded_driver(folder, **SMALL) as driver:
        yield driver


@pytest.fixture(scope="module")
def batch(driver):
    return roll_out(driver, replace(MASKED, max_tokens=30))  # The head takes this in three tiles.


@pytest.fixture
def policy(folder):
    return make_exact(oracle(folder).train())


@pytest.mark.parametrize(
    "params",
    [
        replace(MASKED, **EDITS),
        replace(MASKED, temperature=0, n=1),
        replace(MASKED, temperature=1e-40, top_p=1.0),
        replace(MASKED, top_p=1.0, structured_outputs=StructuredOutputsParams(regex="[a-k]{20}")),
    ],
    ids=["edits", "greedy", "cold", "grammar"],
)
def test_the_sampler_is_followed_within_masks(folder, driver, policy, params):
    results = driver.generate(PROMPTS, params) + driver.generate(PROMPTS[:1], MASKED)
    batch, plain = pad_rollouts(results), oracle(folder)
    logprobs = batch.logprobs_under(policy)
    assert differing(logprobs, batch.sampling_logprobs) == 0
    assert_same_gradients(gradients(policy, logprobs), gradients(plain, replayed(plain, batch)))


@pytest.mark.parametrize("params", [UNMASKED, PROCESSED, replace(PROCESSED, **EDITS)])
def test_without_masks_the_logprobs_are_those_of_the_requests_mode(driver, policy, params):
    assert policy.config.vocab_size > TOKENIZER_SIZE  # The sampler bans the ids in between.
    batch = roll_out(driver, params)
    logprobs = batch.logprobs_under(policy)
    assert differing(logprobs, batch.logprobs) == 0
    if params.logprobs_mode:  # Masks that hold every id describe the same distribution.
        masked = roll_out(driver, replace(params, return_sampling_mask=True))
        expected = gradients(policy, masked.logprobs_under(policy))
        assert_same_gradients(gradients(policy, logprobs), expected)


@pytest.mark.parametrize("narrowed", [{"top_k": 5}, {"min_tokens": 2}, {"bad_words": ["a"]}])
def test_processed_logprobs_that_need_masks_are_refused(driver, policy, narrowed):
    with pytest.raises(ValueError, match="set return_sampling_mask"):
        roll_out(driver, replace(PROCESSED, **narrowed)).logprobs_under(policy)


def test_an_explicit_temperature_takes_the_place_of_the_rollouts(folder, batch, policy):
    logits = oracle(folder)(batch.input_ids, attention_mask=batch.attention_mask).logits
    torch.testing.assert_close(batch.logprobs_under(policy, 2.0), batch.replay(logits, 2.0))


def test_logits_have_the_engines_bits_however_the_rows_are_padded_or_packed(driver, policy):
    params = replace(UNMASKED, n=1, max_tokens=1, return_prompt_logits=True, prompt_logprobs=0)
    params = replace(params, return_sample_logits=True)
    rows = [
        torch.tensor(rows)
        for result in driver.generate(PROMPTS, params)
        for rows in (result.prompt_logits, result.outputs[0].sample_logits)
    ]
    expected, prompts = torch.cat(rows), [*map(torch.tensor, PROMPTS)]
    for side in "left", "right":
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, side)
        with torch.autocast("cpu", torch.bfloat16):
            assert differing(policy(ids, ids >= 0).logits[ids >= 0], expected) == 0
    positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts])[None]
    packed = policy(torch.cat(prompts)[None], position_ids=positions, logits_to_keep=9).logits
    assert differing(packed[0], expected[-9:]) == 0


def test_the_loss_and_the_balancing_loss_are_those_of_transformers(folder, batch, policy):
    labels = batch.input_ids.masked_fill(~batch.completion_mask, -100)
    given = {"attention_mask": batch.attention_mask, "labels": labels, "output_router_logits": True}
    plain = oracle(folder)
    policy.config.router_aux_loss_coef = plain.router_aux_loss_coef = 0.5
    policy.activation_checkpointing_enable({"use_reentrant": True})
    ours, theirs = (model(batch.input_ids, **given) for model in (policy, plain))
    torch.testing.assert_close((ours.loss, ours.aux_loss), (theirs.loss, theirs.aux_loss))
    real = batch.attention_mask.flatten()
    torch.testing.assert_close(ours.router_logits[-1][real], theirs.router_logits[-1][real])
    assert_same_gradients(gradients(policy, ours.loss), gradients(plain, theirs.loss))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("adapted", [False, True])
def test_checkpointing_saves_less_and_changes_no_gradient(folder, batch, reentrant, adapted):
    policy = make_exact(trainable_adapter(folder) if adapted else oracle(folder)).train()

    def run():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            logprobs = batch.logprobs_under(policy)
        return len(saved), gradients(policy, logprobs)

    count, expected = run()
    policy.activation_checkpointing_enable({"use_reentrant": reentrant})
    fewer, found = run()
    assert fewer < count / 2
    assert_same_gradients(found, expected, tolerance=1e-6)


def test_a_copy_reads_its_own_weights_and_a_second_call_changes_the_dtype(batch, policy):
    twin = copy.deepcopy(policy)
    policy.model.norm.weight.data.mul_(2)
    assert differing(batch.logprobs_under(twin), batch.sampling_logprobs) == 0
    assert differing(batch.logprobs_under(policy), batch.sampling_logprobs) > 100
    rounded = batch.logprobs_under(make_exact(twin, torch.bfloat16))
    assert differing(rounded, batch.sampling_logprobs) > 100
    assert {tensor.dtype for _, tensor in engine_weights(twin)} == {torch.bfloat16}


def test_generate_and_save_pretrained_still_work(folder, policy, tmp_path):
    expected = oracle(folder).generate(IDS, max_new_tokens=4, do_sample=False)
    for use_cache in True, False:
        found = policy.eval().generate(IDS, max_new_tokens=4, do_sample=False, use_cache=use_cache)
        assert torch.equal(found, expected)
    policy.save_pretrained(tmp_path)
    assert torch.equal(oracle(tmp_path)(IDS).logits, oracle(folder)(IDS).logits)


def test_a_peft_model_sends_its_active_adapter_and_may_switch_it_off(folder, batch):
    policy = make_exact(trainable_adapter(folder))
    policy.add_adapter("ref", policy.peft_config["default"])
    saved = get_peft_model_state_dict(policy, save_embedding_layers=False)
    torch.testing.assert_close(dict(engine_weights(policy)), saved, rtol=0, atol=0)
    assert len(list(engine_weights(policy, base=True))) == len(oracle(folder).state_dict())

    assert differing(batch.logprobs_under(policy), batch.sampling_logprobs) > 100
    with policy.disable_adapter():
        assert differing(batch.logprobs_under(policy), batch.sampling_logprobs) == 0
    policy.set_adapter("ref")  # A new adapter adds zeros.
    assert differing(batch.logprobs_under(policy), batch.sampling_logprobs) == 0
    policy.get_input_embeddings().requires_grad_()
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is trained too"):
        engine_weights(policy)
    policy.merge_adapter()
    with pytest.raises(ValueError, match="is merged"):
        batch.logprobs_under(policy)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input_ids": None, "inputs_embeds": torch.zeros(1, 3, 8)}, "inputs_embeds"),
        ({"pixel_values": torch.zeros(1, 3)}, "pixel_values"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"token_type_ids": torch.ones_like(IDS)}, "token_type_ids"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12])}, "cu_seq_lens_q"),
        ({"position_ids": torch.arange(12)[None] + 1}, "start each sequence at 0"),
        ({"position_ids": torch.arange(12)[None] * 2}, "rise by 1"),
        ({"attention_mask": torch.arange(12)[None] != 4}, "a gap"),
        ({"attention_mask": torch.ones(1, 1, 12, 12)}, r"\[rows, length\]"),
        ({"attention_mask": torch.arange(12)[None] // 6 + 1}, "only 0 and 1"),
        ({"attention_mask": torch.zeros_like(IDS)}, "nothing but padding"),
        ({"input_ids": IDS.repeat(1, 1000)}, "12000 tokens, but the model allows"),
        ({"input_ids": IDS + 1000}, "an id outside"),
    ],
)
def test_an_input_that_cannot_be_honoured_is_named(policy, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        policy(**{"input_ids": IDS} | arguments)


def test_a_model_that_cannot_be_honoured_is_named(folder, batch, policy):
    with pytest.raises(ValueError, match="needs a policy from make_exact"):
        batch.logprobs_under(oracle(folder))
    with pytest.raises(ConfigError, match="no causal language model"):
        make_exact(oracle(folder).model)
    with pytest.raises(ConfigError, match="must be one of"):
        make_exact(oracle(folder), "int8")
    with pytest.raises(ConfigError, match="use_dora"):
        make_exact(trainable_adapter(folder, use_dora=True, target_modules=["q_proj"]))
    noisy = trainable_adapter(folder, lora_dropout=0.1, target_modules=["q_proj"])
    with pytest.raises(ValueError, match=r"lora_dropout\.default\.p is 0\.1"):
        batch.logprobs_under(make_exact(noisy).train())

    policy.model.layers[1].self_attn.attention_dropout = 0.2
    with pytest.raises(ValueError, match=r"attention_dropout is 0\.2"):
        policy(IDS)
    policy.eval().model.layers[0].gain = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=r"layers\.0\.gain is trainable, but no layer"):
        policy(IDS)


def test_float16_is_left_to_the_device_of_the_first_pass(folder):
    policy = make_exact(oracle(folder), "float16")  # It may be on a GPU, or move to one.
    with pytest.raises(ConfigError, match="the CPU computes"):
        policy(IDS)


def test_what_peft_would_apply_beside_an_adapters_config_is_refused(folder):
    policy = make_exact(trainable_adapter(folder, use_rslora=True)).eval()
    expected = policy(IDS).logits
    with pytest.raises(ValueError, match="adapter_names"):
        policy(IDS, adapter_names=["__base__"])
    with rescale_adapter_scale(policy, 0.5), pytest.raises(ValueError, match="is rescaled"):
        policy(IDS)
    assert torch.equal(policy(IDS).logits, expected)
    targets = {"target_modules": ["q_proj"], "inference_mode": True}
    for config in peft.HRAConfig(**targets), peft.AdaLoraConfig(total_step=9, **targets):
        with pytest.raises(ConfigError, match=f"peft_type is '{config.peft_type.value}'"):
            make_exact(peft.get_peft_model(oracle(folder), config))
