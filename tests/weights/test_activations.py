"""A checkpoint's layers round their inputs as it says, with the same bits at any TP size."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationStatus,
)
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from safetensors.torch import load_file

from examples.quantisation import NVFP4, save
from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import Killer, eventually
from tests.latents import MTP, tiny_latent
from tests.mixtures import oracle, tiny_mixture
from tests.nvfp4 import NVFP4_MIXTURE, nvfp4_copy
from tests.ranks import run, threaded_driver
from tests.weights.folders import DOWN, set_quantisation
from tokenshard import ConfigError, SamplingParams, WeightUpdateError
from tokenshard.kernels.quantised import Encoding
from tokenshard.kernels.rounding import Rounding
from tokenshard.weights.checkpoint import open_checkpoint

PROMPT = [(7 * i * i + 3 * i) % 277 + 2 for i in range(40)]
PARAMS = SamplingParams(
    seed=1, max_tokens=4, ignore_eos=True, return_prompt_logits=True, return_sample_logits=True
)
INT8, FP8 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}
BY_CHANNEL, BY_TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
SCHEMES = {  # Each has its weights, and then its inputs.
    "int8 by token": (INT8 | BY_CHANNEL, INT8 | BY_TOKEN),
    "int8 static": (INT8 | BY_CHANNEL, INT8 | {"strategy": "tensor", "symmetric": False}),
    "fp8 by group": (
        FP8 | {"strategy": "block", "block_structure": [16, 16]},
        FP8 | {"strategy": "group", "group_size": 16, "dynamic": True},
    ),
}
GLM = {"hidden_size": 48, "q_lora_rank": 32, "v_head_dim": 8, "moe_intermediate_size": 16}
DOWN_SCALE = DOWN.replace("weight", "input_scale")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 6}
    return tiny_checkpoint(tmp_path_factory.mktemp("source"), "qwen2", **shape)


@pytest.fixture(scope="module")
def quantised(source, tmp_path_factory):
    """A folder for each scheme. No two static scales are the same, not even those of q, k and v."""

    def calibrate(tensors):
        for number, name in enumerate(sorted(n for n in tensors if n.endswith("input_scale"))):
            tensors[name] = torch.tensor([0.03 + number / 500])
            tensors[name.replace("scale", "zero_point")] = torch.tensor([number - 9]).char()

    folders = {name: tmp_path_factory.mktemp("quantised") for name in SCHEMES}
    for name, (weights, inputs) in SCHEMES.items():
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
        save(source, folders[name], config)
        edit_weights(folders[name], calibrate)
    return folders


def outputs(folder, **settings):
    [result] = run(str(folder), [PROMPT], PARAMS, num_kv_blocks=32, **settings)
    return np.concatenate([result.prompt_logits, result.outputs[0].sample_logits])


@torch.no_grad()
def kl_from(model, logits):
    with torch.compiler.set_stance("force_eager"):
        expected = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    return (expected.exp() * (expected - torch.tensor(logits[: len(expected)]).log_softmax(1))).sum(
        1
    )


def assert_rounds_as(model, folder):
    """A last bit can move a code, so only most positions must agree."""
    ours, alone = (outputs(folder, quantize_activations=on) for on in (True, False))
    assert kl_from(model, ours).abs().median() < 1e-6 < 2e-5 < kl_from(model, alone).median()


@pytest.mark.parametrize("name", SCHEMES)
def test_a_model_runs_as_in_compressed_tensors_with_one_ranks_bits(quantised, name):
    folder = quantised[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_rounds_as(model, folder)
    split = {"tensor_parallel_size": 3, "max_num_batched_tokens": 7, "enforce_eager": True}
    assert_same(outputs(folder, **split), outputs(folder))


def nvfp4_oracle(source, folder, scratch):
    """transformers on the widened weights, with compressed-tensors' rounding before each one."""
    widened = nvfp4_copy(source, folder, activations=True)
    model = oracle(edit_weights(shutil.copytree(source, scratch), lambda t: t.update(widened)))
    stored = load_file(folder / "model.safetensors")

    def rounded(layer, x):
        holder = torch.nn.Module()
        holder.quantization_status = QuantizationStatus.FROZEN
        holder.input_global_scale = 1 / stored[f"{layer}.input_scale"].reshape(1)
        return forward_quantize(holder, x, "input", QuantizationArgs(**NVFP4, dynamic="local"))

    def experts(name):
        def product(expert, part, x):
            layer = f"{name}.{expert}.{part}_proj"
            return rounded(layer, x) @ widened[f"{layer}.weight"].T

        def forward(x, chosen, weights):
            total = torch.zeros_like(x)
            for expert in chosen.unique().tolist():
                inner = torch.nn.functional.silu(product(expert, "gate", x))
                own = product(expert, "down", inner * product(expert, "up", x))
                total += own * (weights * (chosen == expert)).sum(1, keepdim=True)
            return total

        return forward

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = experts(name)
        elif f"{name}.input_scale" in stored:
            module.register_forward_pre_hook(lambda _, args, name=name: rounded(name, *args))
    return model


def test_each_expert_rounds_with_its_own_scale(tmp_path):
    source = tiny_mixture(tmp_path / "source", **NVFP4_MIXTURE)
    folder = tmp_path / "nvfp4"
    assert_rounds_as(nvfp4_oracle(source, folder, tmp_path / "widened"), folder)


def test_glm_in_nvfp4_has_one_plain_ranks_bits_with_context_ranks_and_drafts(tmp_path):
    source, folder = tiny_latent(tmp_path / "source", **GLM), tmp_path / "nvfp4"
    assert_rounds_as(nvfp4_oracle(source, folder, tmp_path / "widened"), folder)
    ranks = {"tensor_parallel_size": 4, "decode_context_parallel_size": 4}
    assert_same(outputs(folder, **ranks, speculative_config=MTP), outputs(folder))


def test_a_rounding_comes_and_goes_with_its_weight_and_outlives_sleep_and_ranks(source, quantised):
    def served():
        [result] = driver.generate([PROMPT], PARAMS)
        return np.concatenate([result.prompt_logits, result.outputs[0].sample_logits])

    with threaded_driver(source, tensor_parallel_size=2, num_kv_blocks=32) as driver:
        floats, killer = served(), Killer(driver)
        for restarts, name in enumerate(["int8 by token", "int8 static"], 1):
            driver.update_weights(str(quantised[name]))
            assert_same(served(), expected := outputs(quantised[name]))
            driver.sleep(1)
            driver.wake_up()
            assert_same(served(), expected)
            killer.kill()
            assert_same(served(), expected)
            eventually(lambda restarts=restarts: driver.stats().restarts == restarts)
        driver.update_weights(load_file(f"{source}/model.safetensors"))
        assert_same(served(), floats)


def with_inputs(folder, **changes):
    def edit(config):
        [group] = config["config_groups"].values()
        group.update(changes)
        return config

    set_quantisation(folder, edit)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"output_activations": INT8 | BY_TOKEN}, "output_activations"),
        ({"input_activations": {"num_bits": 6} | BY_TOKEN}, "dynamic int6"),
        ({"input_activations": INT8 | BY_CHANNEL}, "static int8, strategy channel"),
        ({"input_activations": FP8 | BY_TOKEN | {"scale_dtype": "torch.uint8"}}, "uint8 scales"),
        ({"input_activations": INT8 | BY_TOKEN | {"rotation": 4}}, "with rotation"),
        ({"input_activations": INT8}, r"q_proj\.weight has no input_scale"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_the_weights_can_run_alone(
    quantised, tmp_path, changes, cause
):
    folder = shutil.copytree(quantised["int8 by token"], tmp_path / "model")
    with_inputs(folder, **changes)
    with pytest.raises(ConfigError, match=f"{cause}.*--no-quantize-activations"):
        outputs(folder)
    threaded_driver(str(folder), quantize_activations=False, num_kv_blocks=32).close()


def test_an_update_with_a_bad_scale_leaves_the_old_weights(source, quantised, tmp_path):
    folder = shutil.copytree(quantised["int8 static"], tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors[DOWN_SCALE].zero_())
    with threaded_driver(source, num_kv_blocks=32) as driver:
        with pytest.raises(WeightUpdateError, match=r"input scale of 0\.0"):
            driver.update_weights(str(folder))
        assert driver.weight_version == "default"


def test_fast_numerics_refuse_only_a_scale_that_two_ranks_would_share(source, quantised):
    fast = {"numerics": "fast", "tensor_parallel_size": 3}
    with pytest.raises(ConfigError, match=r"o_proj\.weight scales its inputs by columns that"):
        outputs(quantised["int8 by token"], **fast)
    with threaded_driver(source, **fast) as driver, pytest.raises(WeightUpdateError, match="fast"):
        driver.update_weights(str(quantised["int8 by token"]))
    ours, exact = (outputs(quantised["int8 static"], **each) for each in (fast, {}))
    assert torch.tensor(ours - exact).abs().median() < 1e-4


def test_an_expert_whose_gate_and_up_scales_differ_is_refused(tmp_path):
    folder = tmp_path / "nvfp4"
    nvfp4_copy(tiny_mixture(tmp_path / "source", **NVFP4_MIXTURE), folder, activations=True)
    name = next(n for n in load_file(folder / "model.safetensors") if "3.up_proj.input" in n)
    edit_weights(folder, lambda tensors: tensors[name].mul_(2))
    with pytest.raises(ConfigError, match=r"3\.gate_proj\.weight and .*3\.up_proj\.weight share"):
        outputs(folder)


E4M3, MODELOPT = Encoding.E4M3, {"quant_method": "modelopt"}
MIXED = {
    "model.layers.0.mlp": {"quant_algo": "FP8"},
    "model.layers.1.mlp": {"quant_algo": "W4A16_NVFP4"},
}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"quant_method": "fp8"}, Rounding(E4M3)),
        ({"quant_method": "fp8", "activation_scheme": "static"}, Rounding(E4M3, True, scale=0.25)),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 64], "scale_fmt": "ue8m0"},
            Rounding(E4M3, group=64, power_of_two=True),
        ),
        ({"quant_method": "fbgemm_fp8"}, Rounding(E4M3, max_magnitude=1200)),
        (MODELOPT | {"quant_algo": "NVFP4"}, Rounding(Encoding.E2M1, group=16, scale=4)),
        (MODELOPT | {"quant_algo": "W4A16_NVFP4"}, None),
        (MODELOPT | {"quant_algo": "NVFP4", "config_groups": {"a": {"weights": NVFP4}}}, None),
        (MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, Rounding(E4M3)),
        (
            MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
            Rounding(E4M3, True, scale=0.25),
        ),
    ],
    ids=lambda value: "-".join(map(str, value.values()))[:40] if isinstance(value, dict) else "",
)
def test_other_tools_schemes_are_read_for_the_layers_that_have_weight_scales(
    folder, declared, expected
):
    scales = {f"{DOWN}_scale": torch.ones(1), DOWN_SCALE: torch.tensor(0.25)}
    edit_weights(folder, lambda tensors: tensors.update(scales))
    set_quantisation(folder, lambda _: declared)
    with open_checkpoint(str(folder), None) as checkpoint:
        assert checkpoint.input_rounding(DOWN, (72, 120)) == expected
        assert checkpoint.input_rounding(DOWN.replace("down", "up"), (120, 72)) is None
