"""NVFP4 checkpoints load as compressed-tensors and ModelOpt read them."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize
from safetensors.torch import load_file

from examples.quantisation import NVFP4, quantise
from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.nvfp4 import CONFIGS, nvfp4_copy
from tests.weights.folders import DOWN, read, set_quantisation
from tokenshard import ConfigError

SHAPE = 48, 80
CUTS = [(slice(7, 30), slice(start, 71)) for start in (0, 16, 24, 35)]
# ModelOpt 0.49.0 wrote this folder's tensors and its config. `expected` is its own dequantisation.
MODELOPT = Path(__file__).with_name("modelopt")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return tiny_checkpoint(
        tmp_path_factory.mktemp("source"), hidden_size=48, intermediate_size=80, **heads
    )


def assert_reads_as(folder, expected, name=DOWN):
    for cut in (slice(None),), *CUTS:
        assert torch.equal(read(folder, name, SHAPE, cut), expected[cut])


def test_weights_have_the_bits_that_compressed_tensors_gives_in_float32(source, tmp_path):
    quantise(source, tmp_path, NVFP4)
    stored = load_file(tmp_path / "model.safetensors")
    scales = {
        "scale": stored[f"{DOWN}_scale"].float(),
        "global_scale": stored[f"{DOWN}_global_scale"],
        "args": QuantizationArgs(**NVFP4),
    }
    values = unpack_fp4_from_uint8(stored[f"{DOWN}_packed"], *SHAPE, torch.float32)
    expected, floats = dequantize(values, **scales), read(source, shape=SHAPE)
    assert 0 < (expected - floats).abs().max() < 0.2
    assert_reads_as(tmp_path, expected)

    def uncompress(tensors):
        del tensors[f"{DOWN}_packed"]
        tensors[DOWN] = floats

    floats[0, :16] = (torch.arange(16) - 4) / 4 * scales["scale"][0, 0] / scales["global_scale"]
    edit_weights(tmp_path, uncompress)
    set_quantisation(tmp_path, lambda config: config | {"quantization_status": "frozen"})
    assert_reads_as(tmp_path, fake_quantize(floats, zero_point=None, **scales))


@pytest.mark.parametrize("layer", ["nvfp4", "fp8", "fp8_channel", "fp8_block"])
def test_weights_have_the_bits_that_modelopt_gives(layer):
    expected = load_file(MODELOPT / "expected.safetensors")[layer]
    assert_reads_as(MODELOPT, expected, f"{layer}.weight")


def test_modelopts_older_file_serves_when_config_json_says_nothing(source, tmp_path):
    expected = nvfp4_copy(source, tmp_path)[DOWN]
    set_quantisation(tmp_path, lambda _: None)
    with pytest.raises(ConfigError, match="has no quantization_config"):
        read(tmp_path, shape=SHAPE)
    older = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(older))
    assert_reads_as(tmp_path, expected)


@pytest.mark.parametrize("layout", CONFIGS)
def test_damaged_scales_are_refused(layout, source, tmp_path):
    assert_reads_as(tmp_path, nvfp4_copy(source, tmp_path, layout)[DOWN])
    edit_weights(tmp_path, lambda t: t[f"{DOWN}_scale"].view(torch.uint8)[3, 1].fill_(255))
    with pytest.raises(ConfigError, match=r"down_proj\.weight has a weight_scale that is NaN"):
        read(tmp_path, shape=SHAPE)
    edit_weights(tmp_path, lambda t: [t.pop(DOWN + s, 0) for s in ("_scale_2", "_global_scale")])
    with pytest.raises(ConfigError, match="fits none of the schemes"):
        read(tmp_path, shape=SHAPE)
