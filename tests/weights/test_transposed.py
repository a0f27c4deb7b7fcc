"""AWQ and GPTQ checkpoints load in their own layouts."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_config, edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.mixtures import tiny_mixture
from tests.nvfp4 import NVFP4_MIXTURE
from tests.ranks import threaded_driver
from tests.transposed import AWQ, GPTQ, GPTQMODEL, quantised, transposed_copy
from tests.weights.folders import DOWN, answer, quantised_products, read
from tokenshard import ConfigError
from tokenshard.driver.startup.settings import prepare
from tokenshard.kernels.quantised import QuantisedWeight
from tokenshard.weights.checkpoint import open_checkpoint

LAYER, SHAPE = DOWN.removesuffix(".weight"), (48, 80)
VARIANTS = {
    "awq": AWQ,
    "awq-channel": AWQ | {"group_size": -1, "version": "GEMM"},
    "gptq": GPTQ,
    "gptq-symmetric": GPTQ | {"sym": True},
    "gptq-8": GPTQ | {"bits": 8},
    "gptq-reordered": GPTQ | {"desc_act": True},
    "gptq-v2": GPTQMODEL | {"checkpoint_format": "gptq_v2"},
    "gptqmodel": GPTQMODEL,
    "gptqmodel-8": GPTQMODEL | {"bits": 8, "group_size": -1, "desc_act": True},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source"), **NVFP4_MIXTURE)


def stored(folder):
    with open_checkpoint(str(folder), None) as checkpoint:
        return checkpoint.read_stored(DOWN, SHAPE, (slice(None), slice(None)))


@pytest.mark.parametrize("name", VARIANTS)
def test_any_slice_has_the_values_of_its_codes(name, source, tmp_path):
    expected = transposed_copy(source, tmp_path, VARIANTS[name])[DOWN]
    for rows in slice(None), slice(5, 19), slice(47, 48), slice(8, 8):
        for columns in slice(None), slice(3, 51), slice(79, 80), slice(24, 64), slice(7, 7):
            found = read(tmp_path, shape=SHAPE, part=(rows, columns))
            assert torch.equal(found, expected[rows, columns])
    weight = stored(tmp_path)
    assert isinstance(weight, QuantisedWeight) == (name != "gptq-reordered")
    if isinstance(weight, QuantisedWeight):
        assert (weight.zero_points is None) == (name == "gptq-symmetric")


def test_awq_has_the_bits_of_the_converter_in_compressed_tensors(source, tmp_path):
    transposed_copy(source, tmp_path, AWQ)
    converter = AutoAWQConverter.from_autoawq_config(AWQ)
    converted = converter.process(load_file(tmp_path / "model.safetensors"))
    own = {k.removeprefix(f"{LAYER}."): t for k, t in converted.items() if k.startswith(LAYER)}
    own["weight_scale"] = own["weight_scale"].float()
    (scheme,) = converter.update_config(None).config_groups.values()
    expected = PackedQuantizationCompressor.decompress(own, scheme)["weight"]
    assert torch.equal(read(tmp_path, shape=SHAPE), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["plain", "reordered"])
def test_gptq_has_the_bits_of_autogptq(kind, bits, tmp_path):
    """AutoGPTQ 0.7.1 packed these layers, and `expected` is their product with the identity."""
    tensors = load_file(Path(__file__).with_name("autogptq.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    declared = GPTQ | {"bits": bits, "group_size": 32, "desc_act": kind == "reordered"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(declared))
    found = read(tmp_path, f"{kind}{bits}.weight", (32, 64))
    assert torch.equal(found, tensors[f"{kind}{bits}.expected"])


@pytest.mark.parametrize("declared", [AWQ, GPTQ], ids=["awq", "gptq"])
def test_a_slice_reads_only_its_codes_and_their_scales(declared, source, tmp_path, fetched):
    transposed_copy(source, tmp_path, declared)
    read(tmp_path, shape=SHAPE, part=(slice(8, 32), slice(16, 48)))
    counts = {key: fetched[f"{LAYER}.{key}"] for key in ("qweight", "scales", "qzeros")}
    assert counts == {"qweight": 24 * 32 // 8, "scales": 24 * 2, "qzeros": 3 * 2}


def test_a_mixture_stays_packed_and_has_the_bits_of_its_floats_in_updates_too(tmp_path):
    source, expected = tiny_mixture(tmp_path / "source", **NVFP4_MIXTURE), {}
    for name, declared in ("awq", AWQ), ("gptq", GPTQ | {"sym": True}):
        values = transposed_copy(source, tmp_path / name, declared)
        floats = shutil.copytree(source, tmp_path / f"{name}-floats")
        edit_weights(floats, lambda tensors, values=values: tensors.update(values))
        with threaded_driver(str(floats), num_kv_blocks=32) as driver:
            expected[name] = answer(driver)
    settings = {"tensor_parallel_size": 3, "num_kv_blocks": 32, "quantization": "awq_marlin"}
    with threaded_driver(str(tmp_path / "awq"), **settings) as driver:
        for name in "awq", "gptq":
            assert len(quantised_products(driver)) == 3 * 4
            assert_same(answer(driver), expected[name])
            driver.update_weights(str(tmp_path / "gptq"))


def test_a_config_may_lie_in_the_tools_own_file(source, tmp_path):
    old_awq = {"w_bit": 4, "q_group_size": 16, "zero_point": True, "version": "GEMM"}
    old_gptq = {
        "bits": 4,
        "group_size": 16,
        "sym": False,
        "model_file_base_name": "gptq-4bit",
    }
    for file, declared, own in ("quant", AWQ, old_awq), ("quantize", GPTQ, old_gptq):
        expected = transposed_copy(source, folder := tmp_path / file, declared)[DOWN]
        edit_config(folder, quantization_config=None)
        (folder / f"{file}_config.json").write_text(json.dumps(own))
        assert torch.equal(read(folder, shape=SHAPE), expected)
        prepare({"model": str(folder), "quantization": declared["quant_method"]})
    (folder / "model.safetensors").rename(folder / "gptq-4bit.safetensors")
    assert torch.equal(read(folder, shape=SHAPE), expected)


@pytest.mark.parametrize(
    ("declared", "config"),
    [
        (AWQ, transformers.AwqConfig(bits=4, group_size=16, desc_act=True)),
        (GPTQ, transformers.GPTQConfig(bits=4, group_size=16, sym=False)),
    ],
    ids=["awq", "gptq"],
)
def test_the_configs_that_transformers_saves_read_the_same(declared, config, source, tmp_path):
    expected = transposed_copy(source, tmp_path, declared)[DOWN]
    edit_config(tmp_path, quantization_config=config.to_dict())
    assert torch.equal(read(tmp_path, shape=SHAPE), expected)


def test_another_tools_file_beside_float_weights_is_passed_over(folder):
    (folder / "quant_config.json").write_text(json.dumps({"algorithm": "smoothquant"}))
    assert prepare({"model": str(folder), "quantization": "fp8"}).setup.quantization == "fp8"


def test_dynamic_gives_some_layers_other_sizes(source, tmp_path):
    changes = {"bits": 8, "group_size": 40}
    weight = load_file(f"{source}/model.safetensors")[DOWN]
    parts, expected = quantised(weight, GPTQ | changes, torch.Generator())
    transposed_copy(source, tmp_path, GPTQ)
    edit_weights(tmp_path, lambda t: t.update({f"{LAYER}.{key}": parts[key] for key in parts}))
    with pytest.raises(ConfigError, match=r"down_proj.*fits none of the schemes"):
        stored(tmp_path)
    dynamic = {"-:.*lm_head": {}, r"+:.*\.0\..*down_proj": changes}
    edit_config(tmp_path, quantization_config=GPTQ | {"dynamic": dynamic})
    assert torch.equal(read(tmp_path, shape=SHAPE), expected)


def test_a_bias_that_the_model_lacks_passes_only_if_it_is_zero(source, tmp_path):
    transposed_copy(source, tmp_path, GPTQ)
    edit_weights(tmp_path, lambda tensors: tensors.update({f"{LAYER}.bias": torch.zeros(48)}))
    threaded_driver(str(tmp_path), num_kv_blocks=32).close()
    edit_weights(tmp_path, lambda tensors: tensors[f"{LAYER}.bias"][47].fill_(1e-3))
    with pytest.raises(ConfigError, match=f"does not account for, such as {LAYER}.bias"):
        threaded_driver(str(tmp_path), num_kv_blocks=32)


@pytest.mark.parametrize(
    ("declared", "removed", "message"),
    [
        (GPTQ, "qzeros", "fits none"),
        (GPTQ, "scales", "fits none"),
        (GPTQ | {"desc_act": True}, "g_idx", "no weight_g_idx"),
        (AWQ, None, "fits none"),
        ({"quant_method": "fp8"}, None, "fits none"),
    ],
)
def test_tensors_unlike_the_config_are_refused(declared, removed, message, source, tmp_path):
    transposed_copy(source, tmp_path, GPTQ)
    edit_weights(tmp_path, lambda tensors: tensors.pop(f"{LAYER}.{removed}", None))
    edit_config(tmp_path, quantization_config=declared)
    with pytest.raises(ConfigError, match=message):
        stored(tmp_path)
