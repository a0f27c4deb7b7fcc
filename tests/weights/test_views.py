"""Layers that are fused, reordered or transposed outside the engine: as floats, and quantised."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import edit_config, edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.ranks import threaded_driver
from tests.transposed import AWQ, transposed_copy
from tests.weights.folders import answer, quantised_products
from tokenshard import ConfigError, WeightUpdateError
from tokenshard.weights.mapper import WeightsMapper, fused
from tokenshard.weights.parameters import TensorSlice

WIDTHS = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 6, "head_dim": 16}
QKV = "model.layers.0.self_attn.qkv_proj.weight"


def answer_of(folder, **settings):
    with threaded_driver(str(folder), num_kv_blocks=32, **settings) as driver:
        return answer(driver), len(quantised_products(driver))


def test_a_slice_is_found_under_a_trainers_name_and_passes_gradients_back():
    views = fused("attn.qkv", ("q", 2), ("k", 2), ("v", 2), groups=3, transposed=True)
    name, weight = "module.model.layers.0.attn.qkv.weight", torch.randn(5, 18, requires_grad=True)
    part = TensorSlice.of("model.layers.0.attn.k.weight", (6, 5), slice(1, 4), slice(2, 5))
    location = WeightsMapper(views=views).locate([part], {name: weight.shape})[part]
    assert (location.name, list(location.rows)) == (name, [3, 8, 9])
    location.of(weight).sum().backward()
    assert weight.grad.nonzero().tolist() == [[i, o] for i in (2, 3, 4) for o in (3, 8, 9)]
    with pytest.raises(ValueError, match=r"no tensor model.layers.0.attn.qkv.weight \[5, 18\]"):
        WeightsMapper(views=views).locate([part], {name: (18, 5)})


@pytest.mark.parametrize("family", ["phi3", "glm4"])
def test_awq_stays_packed_and_has_the_bits_of_its_floats(family, tmp_path):
    floats = tiny_checkpoint(tmp_path / "floats", family, num_hidden_layers=1, **WIDTHS)
    values = transposed_copy(floats, tmp_path / "awq", AWQ)
    expected, _ = answer_of(edit_weights(floats, lambda tensors: tensors.update(values)))
    found, packed = answer_of(tmp_path / "awq", tensor_parallel_size=3)
    assert_same(found, expected)
    assert packed == 4


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_next"])
def test_fp8_blocks_have_the_bits_of_their_floats(name, tiny_models, tmp_path):
    """A block's scale serves rows of several layers, and is transposed with its stack."""
    fp8, floats = (shutil.copytree(tiny_models(name).folder, tmp_path / n) for n in "ab")
    stored, values = {}, {}
    for key, weight in load_file(fp8 / "model.safetensors").items():
        if key.endswith(("in_proj_qkvz.weight", "gate_up_proj", "experts.down_proj")):
            *experts, height, width = weight.shape
            scales = 0.002 + 0.002 * torch.rand(*experts, -(-height // 16), -(-width // 16))
            spread = scales.repeat_interleave(16, -1).repeat_interleave(16, -2)[
                ..., :height, :width
            ]
            codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored |= {key: codes, f"{key}_scale_inv": scales}
            values[key] = codes.float() * spread
    edit_weights(floats, lambda tensors: tensors.update(values))
    edit_weights(fp8, lambda tensors: tensors.update(stored))
    edit_config(fp8, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    found, packed = answer_of(fp8, tensor_parallel_size=2, quantize_activations=False)
    assert_same(found, answer_of(floats)[0])
    assert packed
    assert_same(answer_of(fp8, tensor_parallel_size=2)[0], answer_of(fp8)[0])


def test_a_fused_layer_is_rounded_alike_on_load_and_in_an_update(tiny_models):
    model = tiny_models("glm4")
    with threaded_driver(model.folder, quantization="int8", num_kv_blocks=32) as driver:
        loaded = answer(driver)
        driver.update_weights(model.oracle().state_dict(), "default")
        assert_same(answer(driver), loaded)
        assert len(quantised_products(driver)) == 2 * 4


def test_a_wrong_shape_is_reported_of_the_tensor_that_was_given(tiny_models, tmp_path):
    model, wrong = tiny_models("phi3").folder, {QKV: torch.zeros(72, 72)}
    refusal = pytest.raises(WeightUpdateError, match=rf"{QKV} has shape .* has \[120, 72\]")
    with threaded_driver(model) as driver, refusal:
        driver.update_weights(wrong)
    edit_weights(shutil.copytree(model, tmp_path / "copy"), lambda tensors: tensors.update(wrong))
    with pytest.raises(ConfigError, match=rf"{QKV} has shape .* implies \[120, 72\]"):
        threaded_driver(str(tmp_path / "copy"))


@pytest.mark.parametrize(("experts", "message"), [(6, "without expert 6"), (8, "not account for")])
def test_a_stack_with_another_number_of_experts_is_refused(tiny_models, tmp_path, experts, message):
    name = "model.layers.0.block_sparse_moe.output_linear.weight"
    folder = shutil.copytree(tiny_models("granitemoe").folder, tmp_path / "copy")
    edit_weights(folder, lambda tensors: tensors.update({name: torch.zeros(experts, 72, 19)}))
    with pytest.raises(ConfigError, match=message):
        threaded_driver(str(folder))
