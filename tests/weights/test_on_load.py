"""`quantization` gives a float model the bits of compressed-tensors' export of it."""

import shutil
from functools import partial

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams

from examples.quantisation import save
from tests.checkpoints import edit_config, edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.composition import DIFFUSION
from tests.diffusion.gemma import tiny_gemma
from tests.driver.faults import Killer
from tests.hybrids import tiny_hybrid
from tests.latents import TWO_LAYERS, tiny_latent
from tests.mixtures import tiny_mixture
from tests.ranks import threaded_driver
from tests.updates import V_PROJ, tensors_of
from tests.weights.folders import DOWN, answer, quantised_products
from tokenshard import ConfigError, WeightUpdateError
from tokenshard.driver.startup.settings import prepare
from tokenshard.training import WeightSender
from tokenshard.weights import on_load

PRESETS = {"fp8": "FP8_DYNAMIC", "int8": "W8A8"}
FLOATS = (
    *("lm_head", "embed_tokens", "mlp.gate.", "router"),
    *("shared_expert_gate", "in_proj_a", "in_proj_b", "weights_proj", "conv1d"),
)
FAMILIES = {
    "tied-stacks": (partial(tiny_mixture, family="granitemoe"), "int8"),
    "hybrid": (partial(tiny_hybrid, family="qwen3_5_moe"), "fp8"),
    "latent": (partial(tiny_latent, **TWO_LAYERS), "int8"),
    "diffusion": (tiny_gemma, "fp8"),
}


def engine(model, ranks=1, **settings):
    return threaded_driver(str(model), tensor_parallel_size=ranks, num_kv_blocks=32, **settings)


def answer_of(model, ranks=1, **settings):
    with engine(model, ranks, **settings) as driver:
        return answer(driver)


def config_of(method):
    scheme = preset_name_to_scheme(PRESETS[method], ["Linear"])
    return QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])


def codes_and_scales(weight, method):
    args = config_of(method).config_groups["group_0"].weights
    rows = weight.flatten(0, -2)
    scales, zeros = calculate_qparams(*rows.aminmax(dim=1, keepdim=True), args)
    codes = quantize(rows, scales, zeros, args, dtype=args.pytorch_dtype())
    return codes.view(weight.shape), scales.view(*weight.shape[:-1], 1)


def export_tensors(source, folder, method):
    """The library does not reach stacks of experts in a model, so it gets each tensor."""

    def edit(tensors):
        for name, weight in list(tensors.items()):
            if weight.dim() > 1 and not any(word in name for word in FLOATS):
                tensors[name], tensors[f"{name}_scale"] = codes_and_scales(weight, method)

    declared = config_of(method).model_dump(mode="json")
    declared |= {"format": "naive-quantized", "quantization_status": "compressed"}
    edit_weights(shutil.copytree(source, folder), edit)
    return edit_config(folder, quantization_config=declared)


@pytest.mark.parametrize("method", PRESETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_codes_and_scales_are_the_librarys(method, dtype):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(40, 333, generator=generator) * torch.logspace(-8, 3, 40)[:, None]
    weight[7] = 0
    codes, scales = codes_and_scales(weight := weight.to(dtype), method)
    before = weight.clone()
    found = on_load.quantise(weight, range(5, 300), on_load.ENCODINGS[method])
    assert torch.equal(found.scales, scales.float())
    assert torch.equal(found.dequantise(), codes[:, 5:300].float() * scales.float())
    assert torch.equal(weight, before)


@pytest.mark.parametrize("method", PRESETS)
def test_any_tp_size_has_the_bits_of_the_librarys_export(method, tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen2", dtype=torch.bfloat16)
    save(source, exported := tmp_path / "exported", config_of(method))
    expected = answer_of(exported, quantization=method)
    for ranks in 1, 3:
        with engine(source, ranks, quantization=method) as driver:
            assert_same(answer(driver), expected)
            assert len(quantised_products(driver)) == 2 * 4

    alone = answer_of(source, quantization=method, quantize_activations=False)
    assert_same(alone, answer_of(exported, quantize_activations=False))
    assert (alone[0].prompt_logits != expected[0].prompt_logits).any()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_leaves_its_routers_and_gates_as_floats(name, tmp_path):
    make, method = FAMILIES[name]
    source = make(tmp_path / "source")
    exported = export_tensors(source, tmp_path / "exported", method)

    decoding = DIFFUSION if name == "diffusion" else {}

    def result(model, ranks, **settings):
        with engine(model, ranks, **settings, **decoding) as driver:
            if name == "hybrid" and settings:  # A widened weight must not be rounded twice.
                driver.sleep(1)
                driver.wake_up()
            (output,) = driver.generate([[5, 6, 7]], {"seed": 1, "max_tokens": 3, "logprobs": 2})
        return output.outputs[0].logprobs

    assert_same(result(source, 2, quantization=method), result(exported, 1))


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    """Two float mixtures, each with the answer of its FP8 export."""
    root = tmp_path_factory.mktemp("policies")
    sources = [
        tiny_mixture(root / str(s), "granitemoe", seed=s, dtype=torch.bfloat16) for s in (0, 1)
    ]
    return [(path, answer_of(export_tensors(path, f"{path}-fp8", "fp8"))) for path in sources]


def test_every_update_is_rounded_and_written_in_place(policies):
    (old, old_answer), (new, new_answer) = policies
    with engine(old, 2, quantization="fp8") as driver:
        products = quantised_products(driver)
        for source, expected in (tensors_of(new), new_answer), (old, old_answer):
            driver.update_weights(source)
            assert_same(answer(driver), expected)
            assert quantised_products(driver) == products
        sender = WeightSender(2, timeout=20)
        driver.update_weights(sender.send(tensors_of(new)))
        sender.wait()
        assert_same(answer(driver), new_answer)
        driver.update_weights({V_PROJ: tensors_of(old)[V_PROJ].float()})
        assert quantised_products(driver) == products

        driver.update_weights(f"{new}-fp8")
        assert_same(answer(driver), new_answer)
        with pytest.raises(WeightUpdateError, match="quantised weights are not converted"):
            driver.update_weights(export_tensors(old, f"{old}-int8", "int8"))
        for value in torch.nan, torch.inf:
            broken = tensors_of(old)[V_PROJ].clone()
            broken[3, 4] = value
            with pytest.raises(WeightUpdateError, match="NaN, infinity"):
                driver.update_weights({V_PROJ: broken})
        assert_same(answer(driver), new_answer)


def test_sleep_and_recovery_keep_the_rounded_weights(policies):
    (old, old_answer), (new, new_answer) = policies
    with engine(old, 2, quantization="fp8") as driver:
        killer = Killer(driver)
        killer.kill()
        assert_same(answer(driver), old_answer)
        driver.sleep(2)
        driver.update_weights(tensors_of(new))
        driver.wake_up()
        assert_same(answer(driver), new_answer)
        driver.sleep(1)
        driver.wake_up()
        killer.kill()
        assert_same(answer(driver), new_answer)
        assert (driver.stats().restarts, len(quantised_products(driver))) == (2, 2 * 4)


def test_an_engine_with_dummy_weights_rounds_those_that_replace_them(policies):
    model, expected = policies[0]
    with engine(model, quantization="fp8", load_format="dummy") as driver:
        products = quantised_products(driver)
        driver.update_weights(tensors_of(model))
        assert_same(answer(driver), expected)
        assert quantised_products(driver) == products


def test_an_engine_that_starts_from_an_export_rounds_the_floats_that_follow(checkpoint, tmp_path):
    scheme = preset_name_to_scheme(PRESETS["fp8"], ["Linear"])
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    save(tiny_checkpoint(tmp_path / "other", seed=1), tmp_path / "export", config)
    with engine(tmp_path / "export", quantization="fp8") as driver:
        driver.update_weights(tensors_of(checkpoint), "default")
        assert_same(answer(driver), answer_of(checkpoint, quantization="fp8"))


def test_a_rank_with_part_of_a_row_takes_the_whole_rows_scale(checkpoint):
    weights_only = {"quantization": "int8", "quantize_activations": False}
    with engine(checkpoint, 3, numerics="fast", **weights_only) as driver:
        loaded = answer(driver)[0].prompt_logits
        driver.update_weights({DOWN: tensors_of(checkpoint)[DOWN]})
        assert (answer(driver)[0].prompt_logits == loaded).all()
    expected = answer_of(checkpoint, **weights_only)[0].prompt_logits
    torch.testing.assert_close(loaded, expected, atol=1e-4, rtol=0)
    with pytest.raises(ConfigError, match="use numerics exact"):
        engine(checkpoint, 3, numerics="fast", quantization="int8")


def test_other_methods_are_refused_for_a_float_model(checkpoint):
    with pytest.raises(ConfigError, match=r"quantization='awq'.* only fp8 and int8"):
        prepare({"model": checkpoint, "quantization": "awq"})
