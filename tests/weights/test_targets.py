"""Which scheme a stored weight has: by its name, in a stack, and however a config is spelt."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.weights.folders import read
from tokenshard import ConfigError

LAYER, INNER = "layers.3.mlp.up_proj", "model.language_model."
FLOATS, SCALE = torch.linspace(-40, 40, 64).reshape(4, 16), torch.ones(4, 1)
ROUNDED = {4: FLOATS.clamp(-8, 7).round(), 8: FLOATS.round(), None: FLOATS}
WRAPPER = {"text_config": {"model_type": "qwen3_5_text"}}


def write(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def uncompressed(targets, ignore=()):
    """`targets` gives the bits of each."""
    groups = {
        target: {"targets": [target], "weights": {"num_bits": bits, "strategy": "channel"}}
        for target, bits in targets.items()
    }
    declared = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}
    return {"quantization_config": declared}


def layer_of(folder, prefix, config):
    tensors = {f"{prefix}{LAYER}.weight": FLOATS, f"{prefix}{LAYER}.weight_scale": SCALE}
    return read(write(folder, tensors, config), f"model.{LAYER}.weight", (4, 16))


@pytest.mark.parametrize(
    ("prefix", "targets", "ignore", "bits"),
    [
        (INNER, {INNER + LAYER: 4}, [], 4),
        (INNER, {"Linear": 8, r"re:.*language_model.*up_proj$": 4}, [], 4),
        (INNER, {"Linear": 8, r"re:model\.layers": 4}, [], 8),
        (INNER, {"Linear": 4}, [r"re:model\.layers"], 4),
        (INNER, {"Linear": 4}, [INNER + LAYER], None),
        (f"module.{INNER}language_model.", {"Linear": 8, INNER + LAYER: 4}, [], 4),
        ("language_model.model.", {"Linear": 8, r"re:language_model\.": 4}, [], 4),
        ("language_model.model.", {"Linear": 8, INNER + LAYER: 4}, [], 4),
    ],
)
def test_targets_match_the_names_under_a_wrapper(tmp_path, prefix, targets, ignore, bits):
    found = layer_of(tmp_path, prefix, WRAPPER | uncompressed(targets, ignore))
    assert torch.equal(found, ROUNDED[bits])


@pytest.mark.parametrize("target", [INNER + LAYER, f"model.{LAYER}"])
def test_a_decoder_that_kept_its_wrappers_names_may_be_targeted_by_either(tmp_path, target):
    found = layer_of(tmp_path, INNER, uncompressed({"Linear": 8, target: 4}))
    assert torch.equal(found, ROUNDED[4])


def test_the_decoders_config_may_declare_the_scheme(tmp_path):
    found = layer_of(tmp_path, INNER, {"text_config": uncompressed({"Linear": 4})})
    assert torch.equal(found, ROUNDED[4])


def test_scales_of_a_layer_that_the_config_does_not_name_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=f"neither the targets.*match {INNER}{LAYER}"):
        layer_of(tmp_path, INNER, WRAPPER | uncompressed({r"re:model\.layers": 4}))


def test_modelopt_need_not_name_its_method(tmp_path):
    codes = FLOATS.to(torch.float8_e4m3fn)
    tensors = {"w.weight": codes, "w.weight_scale": torch.tensor(0.5)}
    declared = {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}
    write(tmp_path, tensors, {"quantization_config": declared})
    assert torch.equal(read(tmp_path, "w.weight", (4, 16)), codes.float() / 2)


STACK = "model.layers.0.mlp.experts"
CODES = torch.linspace(-9, 9, 3 * 28 * 16).reshape(3, 28, 16).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("suffix", "block", "grid"),
    [("_scale_inv", [8, 8], (4, 2)), ("_scale", None, (28, 1)), (".weight_scale", None, ())],
)
def test_stacked_experts_take_their_own_scales(tmp_path, suffix, block, grid):
    """A block of 8 rows holds the last of the gate's 14 and the first of the up matrix's."""
    scales = torch.rand(3, *grid, generator=torch.Generator().manual_seed(0))
    tensors = {f"{STACK}.gate_up_proj": CODES, f"{STACK}.gate_up_proj{suffix}": scales}
    declared = {"quant_method": "fp8", "weight_block_size": block}
    write(tmp_path, tensors, {"quantization_config": declared})
    spread = torch.kron(scales[2], torch.ones(8, 8))[:28] if block else scales[2]
    gate, up = (CODES[2].float() * spread).chunk(2)
    part = slice(1, 12), slice(8, 16)
    assert torch.equal(read(tmp_path, f"{STACK}.2.gate_proj.weight", (14, 16)), gate)
    assert torch.equal(read(tmp_path, f"{STACK}.2.up_proj.weight", (14, 16), part), up[part])


@pytest.mark.parametrize("scale", [torch.ones(()), torch.ones(1)])
def test_one_scale_for_a_whole_stack_is_refused_as_such(tmp_path, scale):
    tensors = {f"{STACK}.down_proj": CODES, f"{STACK}.down_proj_scale": scale}
    write(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(ConfigError, match="scales are not stacked by expert"):
        read(tmp_path, f"{STACK}.0.down_proj.weight", (28, 16))
