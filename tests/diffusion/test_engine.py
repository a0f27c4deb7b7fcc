"""A diffusion model under the engine's features. The composition test mixes them at random."""

import ast
import itertools
import json
import re
import shutil
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

import tokenshard
from tests.checkpoints import edit_weights
from tests.compare import assert_same
from tests.diffusion.gemma import CANVAS, CONVERGING, random_gemma, tiny_gemma
from tests.driver.faults import Stepper, freeze
from tests.ranks import run, threaded_driver
from tokenshard import ConfigError, InvalidRequestError, SamplingParams
from tokenshard.api.errors import WorkerError
from tokenshard.driver.startup.settings import prepare
from tokenshard.protocol.diffusion import DenoisingOptions, DiffusionConfig
from tokenshard.protocol.plan import RowKind

PROMPTS = [list(range(10, 50)), [7, 8, 9], list(range(90, 107))]
PARAMS = SamplingParams(
    seed=4, n=2, max_tokens=11, ignore_eos=True, logprobs=2, return_sample_logits=True
)
SETTINGS = {"diffusion_config": CONVERGING}


@pytest.fixture(scope="module")
def alone(plain):
    return plain.generate(PROMPTS, PARAMS)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_batch_has_the_bits_of_solo_runs_at_any_tp_size(gemma, alone, size):
    plans, settings = [], {"tensor_parallel_size": size, "max_num_batched_tokens": 28}
    with threaded_driver(gemma, plans.append, **SETTINGS, **settings) as driver:
        assert_same(driver.generate(PROMPTS, PARAMS), alone)
        assert driver.stats().draft_tokens == 0
    # Canvases shared steps with a prompt and with each other, and every rank owned some.
    assert any(0 < len(plan.readouts) < len(plan.chunks) for plan in plans)
    assert max(len(plan.readouts) for plan in plans) == 3
    assert {readout.owner for plan in plans for readout in plan.readouts} == set(range(size))


def test_a_rank_that_dies_within_a_canvas_changes_no_bit(gemma, alone):
    steps, failing_steps = itertools.count(), {2, 12}  # in a first canvas, and in a second

    def fail(plan):
        if next(steps) in failing_steps:
            assert any(readout.kind is RowKind.CANVAS for readout in plan.readouts)
            raise WorkerError("rank 1 died")

    with threaded_driver(gemma, fail, tensor_parallel_size=2, **SETTINGS) as driver:
        assert_same(driver.generate(PROMPTS, PARAMS), alone)
        assert driver.stats().restarts == len(failing_steps)


def test_preemption_changes_no_bit(gemma, alone):
    with threaded_driver(gemma, num_kv_blocks=6, **SETTINGS) as driver:
        assert_same(driver.generate(PROMPTS, PARAMS), alone)
        assert driver.stats().preemptions


def test_an_abort_keeps_the_settled_canvas_and_drops_the_open_one(gemma, alone):
    steps = itertools.count()

    def abort(plan):
        if next(steps) == CONVERGING["max_denoising_steps"] + 3:
            driver.abort()

    with threaded_driver(gemma, abort, async_scheduling=False, **SETTINGS) as driver:
        [choice] = driver.generate(PROMPTS[:1], replace(PARAMS, n=1))[0].outputs
        assert driver.stats().kv_blocks_in_use == 0
    assert choice.finish_reason == "abort"
    assert_same(choice.sample_logits, alone[0].outputs[0].sample_logits[:CANVAS])


def test_the_prefix_cache_holds_settled_canvases_but_never_the_last(gemma, plain):
    params = replace(PARAMS, n=1, max_tokens=3 * CANVAS)
    with threaded_driver(gemma, **SETTINGS) as driver:
        [first] = driver.generate([PROMPTS[0]], params)
        longer = [*PROMPTS[0], *first.outputs[0].token_ids, 5]  # Its fourth block is full.
        [second] = driver.generate([longer], params)
    assert second.num_cached_tokens == 48
    assert_same([second], plain.generate([longer], params))


def test_max_model_len_cuts_a_canvas(gemma, alone):
    with threaded_driver(gemma, max_model_len=43, max_num_seqs=1, **SETTINGS) as driver:
        [result] = driver.generate(PROMPTS[:1], replace(PARAMS, max_tokens=None))
    assert [c.token_ids for c in result.outputs] == [c.token_ids[:3] for c in alone[0].outputs]


def test_the_longest_request_that_a_small_cache_admits_does_finish(gemma, alone):
    with threaded_driver(gemma, num_kv_blocks=3, **SETTINGS) as driver:
        with pytest.raises(InvalidRequestError, match="do not fit the KV cache of 32 tokens"):
            driver.generate(PROMPTS[2:], replace(PARAMS, max_tokens=17))
        [result] = driver.generate(PROMPTS[2:], replace(PARAMS, max_tokens=16))
    assert [c.token_ids[:11] for c in result.outputs] == [c.token_ids for c in alone[2].outputs]
    assert [len(choice.token_ids) for choice in result.outputs] == [16, 16]


@pytest.mark.slow
def test_a_canvas_longer_than_a_tile_of_logits_has_the_same_bits_on_two_ranks(gemma):
    config = {"canvas_length": 300, "max_denoising_steps": 2}
    one, two = (
        run(gemma, PROMPTS[1:2], PARAMS, diffusion_config=config, tensor_parallel_size=size)
        for size in (1, 2)
    )
    assert_same(one, two)
    assert len(one[0].outputs[1].token_ids) == PARAMS.max_tokens


def test_a_trainers_state_dict_updates_every_weight_and_survives_sleep(gemma, tmp_path, alone):
    fresh = run(tiny_gemma(tmp_path, seed=1), PROMPTS[:1], PARAMS, **SETTINGS)
    with threaded_driver(gemma, tensor_parallel_size=2, **SETTINGS) as driver:
        driver.generate(PROMPTS[:1], PARAMS)
        driver.update_weights(random_gemma(seed=1).state_dict())
        driver.sleep()
        driver.wake_up()
        [updated] = driver.generate(PROMPTS[:1], PARAMS)
    for got, expected in zip(updated.outputs, fresh[0].outputs, strict=True):
        assert_same(got.sample_logits, expected.sample_logits)
    assert updated.outputs[0].token_ids != alone[0].outputs[0].token_ids


def test_an_update_within_a_canvas_starts_it_again_on_the_new_weights(gemma, tmp_path):
    newer, params = tiny_gemma(tmp_path, seed=1), replace(PARAMS, n=1)
    steps, is_frozen = itertools.count(), threading.Event()

    def stop_in_the_first_canvas(plan):
        if next(steps) == 2:
            assert plan.readouts[0].kind is RowKind.CANVAS
            freeze(driver)
            is_frozen.set()

    with threaded_driver(gemma, stop_in_the_first_canvas, **SETTINGS) as driver:
        handle = driver.submit(PROMPTS[0], params)
        assert is_frozen.wait(60)
        driver.update_weights(newer)
        driver.resume()
        [choice] = handle.result().outputs
    [fresh] = run(newer, PROMPTS[:1], params, **SETTINGS)[0].outputs
    assert_same(choice.sample_logits, fresh.sample_logits)


def test_a_canvas_can_keep_its_state_across_an_update(gemma):
    params = replace(PARAMS, n=1)
    with Stepper(gemma, **SETTINGS) as (driver, advance):
        handle = driver.submit(PROMPTS[0], params)
        advance(3)
        driver.update_weights(gemma)
        driver.resume()
        [choice] = handle.result().outputs
        assert driver.stats().prefill_tokens == len(PROMPTS[0])
    assert [span.stale for span in choice.weight_versions] == [True]
    [whole] = run(gemma, PROMPTS[:1], params, **SETTINGS)[0].outputs
    assert_same(choice.sample_logits, whole.sample_logits)


def test_a_canvas_that_is_not_finite_ends_its_choice_with_an_error(gemma, tmp_path):
    """Self-conditioning overflows, so the first step is sound and the second is not."""
    folder = shutil.copytree(gemma, tmp_path / "nan")
    edit_weights(
        folder, lambda t: t["model.decoder.self_conditioning.down_proj.weight"].fill_(3e38)
    )
    with threaded_driver(str(folder), **SETTINGS) as driver:
        [failed] = driver.generate(PROMPTS[:1], PARAMS)
        assert driver.stats().kv_blocks_in_use == 0
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert "NaN or infinity" in failed.outputs[0].error


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 0.7},
        {"top_k": 1},
        {"top_p": 0.9},
        {"min_p": 0.1},
        {"repetition_penalty": 1.1},
        {"frequency_penalty": -1},
        {"presence_penalty": 1},
        {"bad_words": ["the"]},
        {"structured_outputs": {"json_object": True}},
        {"return_sampling_mask": True},
        {"trace_decode_token_ids": [5]},
    ],
    ids=str,
)
def test_a_parameter_without_meaning_is_refused_by_name(plain, params):
    [name] = params
    with pytest.raises(InvalidRequestError, match=f" {name} has no meaning for a diffusion model"):
        plain.generate([[5]], params)


def test_parameters_that_ask_for_nothing_are_accepted(plain):
    idle = {"temperature": 1, "top_k": -1, "top_p": 1, "bad_words": [], "presence_penalty": 0}
    [result] = plain.generate([[5]], idle | {"return_sampling_mask": False, "max_tokens": 1})
    assert len(result.outputs[0].token_ids) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_speculative_tokens": 2}, "num_speculative_tokens has no meaning"),
        ({"enable_return_routed_experts": True}, "enable_return_routed_experts has no meaning"),
        ({"return_sampling_mask": True}, "return_sampling_mask has no meaning"),
        ({"sampler": "tests.extensions:WithinTwo"}, "sampler has no meaning"),
        ({"logits_processors": ["tests.extensions:Echo"]}, "logits_processors has no meaning"),
        ({"override_generation_config": {"top_k": 5}}, "generation_config, top_k has no meaning"),
        ({"max_num_batched_tokens": 7}, "must hold a whole canvas, and canvas_length is 8"),
        ({"diffusion_config": {"canvas_lenght": 4}}, "did you mean 'canvas_length'"),
        ({"diffusion_config": {"canvas_length": 4097}}, "canvas_length=4097"),
        ({"diffusion_config": {"t_min": 0.1}}, "t_min belongs in model_options"),
        ({"diffusion_config": {"model_options": 3}}, "model_options must be a JSON object"),
        ({"diffusion_config": {"model_options": {"t_min": 0.9}}}, "t_min=0.9 exceeds t_max=0.8"),
        ({"diffusion_config": {"model_options": {"t_max": float("nan")}}}, "t_max=nan"),
        ({"hf_overrides": {"use_bidirectional_attention": "all"}}, "prompts are causal"),
        ({"hf_overrides": {"tie_word_embeddings": False}}, "unties the encoder"),
        ({"hf_overrides": {"hidden_activation": "silu"}}, "'silu' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_hold_is_refused_at_start_up(gemma, settings, message):
    with pytest.raises(ConfigError, match=message):
        prepare({"model": gemma, **settings})


def test_an_autoregressive_model_takes_no_diffusion_config_and_no_diffusion_drafter(
    gemma, checkpoint
):
    with pytest.raises(ConfigError, match="llama is not a diffusion model"):
        prepare({"model": checkpoint, "diffusion_config": {"canvas_length": 4}})
    drafter = {"model": gemma, "num_speculative_tokens": 1}
    with pytest.raises(ConfigError, match="a diffusion model cannot be a draft model"):
        threaded_driver(checkpoint, speculative_config=drafter)


def test_the_setting_overrides_the_checkpoint_key_by_key(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "copy")
    sampler = {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.3}
    stored = {"max_denoising_steps": 9, "t_min": 0.1, "t_max": 0.2, "sampler_config": sampler}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    given = {"canvas_length": None, "model_options": {"t_max": 2}}
    assert prepare({"model": str(folder), "diffusion_config": given}).setup.diffusion == (
        DiffusionConfig(
            canvas_length=CANVAS,
            max_denoising_steps=9,
            model_options=DenoisingOptions(t_min=0.1, t_max=2, entropy_bound=0.3),
        )
    )


def test_the_driver_never_asks_whether_a_model_is_a_diffusion_model():
    root = Path(tokenshard.__file__).parent
    packages = "driver", "scheduler", "executors", "text"
    files = [file for package in packages for file in (root / package).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    conditions = [node.test for node in nodes if hasattr(node, "test")]
    conditions += [node for node in nodes if isinstance(node, ast.Compare | ast.BoolOp)]
    assert conditions
    texts = map(ast.unparse, conditions)
    assert [text for text in texts if re.search("(?i)diffusion|canvas", text)] == []
