"""MXFP4 loads from compressed-tensors' layout, and from stacks of blocks."""

import shutil

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from examples.quantisation import quantise
from tests.checkpoints import edit_config, edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.families import TABLE
from tests.mixtures import EXPERTS, PARAMS, assert_close_to_transformers, tiny_mixture
from tests.ranks import threaded_driver
from tests.weights.folders import DOWN, answer, quantised_products, read
from tests.workers.oracle import PROMPT
from tokenshard import ConfigError

MXFP4 = {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8}
WIDTHS = {"hidden_size": 64, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}
STACK = "model.layers.0.mlp.experts"


def test_weights_have_the_bits_of_compressed_tensors(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen2", intermediate_size=96, **WIDTHS)
    quantise(source, folder := tmp_path / "mxfp4", MXFP4)
    assert "mxfp4-pack-quantized" in (folder / "config.json").read_text()
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    oracle(torch.tensor([[0]]))  # The library decompresses on first use.
    weight = oracle.get_parameter(DOWN).float()
    assert 0 < (weight - read(source, shape=(64, 96))).abs().max() < 0.3
    for part in (slice(None), slice(None)), (slice(17, 50), slice(3, 71)):
        assert torch.equal(read(folder, shape=(64, 96), part=part), weight[part])


@pytest.fixture(scope="module")
def stacks(tmp_path_factory):
    """A mixture whose experts are random blocks, and the floats that transformers makes of them."""
    root, generator = tmp_path_factory.mktemp("stacks"), torch.Generator().manual_seed(0)
    source = tiny_mixture(root / "source", num_hidden_layers=1, moe_intermediate_size=96, **WIDTHS)
    packed, floats = {}, {}
    for name, grid in ("gate_up", (EXPERTS, 192, 2)), ("down", (EXPERTS, 64, 3)):
        blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(119, 125, grid, generator=generator, dtype=torch.uint8)
        scales[0, 0, 0] = 0
        packed |= {f"{STACK}.{name}_proj_blocks": blocks, f"{STACK}.{name}_proj_scales": scales}
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        floats[f"{STACK}.{name}_proj"] = values.mT.contiguous()

    def copy(name, experts):
        def edit(tensors):
            for key in [key for key in tensors if key.startswith(STACK)]:
                del tensors[key]
            tensors |= experts

        return edit_weights(shutil.copytree(source, root / name), edit)

    declared = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    return edit_config(copy("packed", packed), quantization_config=declared), copy("floats", floats)


def test_stacks_of_blocks_stay_packed_and_have_the_bits_of_transformers(stacks):
    packed, floats = stacks
    with threaded_driver(floats, num_kv_blocks=32) as driver:
        expected = answer(driver)
        driver.update_weights(packed)
        assert len(quantised_products(driver)) == 2
        assert_same(answer(driver), expected)
    with threaded_driver(packed, tensor_parallel_size=3, num_kv_blocks=32) as driver:
        assert len(quantised_products(driver)) == 2
        assert_same(answer(driver), expected)


@pytest.mark.parametrize("numerics", ["exact", "fast"])
def test_gpt_oss_runs_packed_as_published_and_as_transformers_unpacks_it(tmp_path, numerics):
    """Its gate and up alternate. The down stack is square, so no shape shows how it lies."""
    source = TABLE["gpt_oss"].write(tmp_path / "floats", intermediate_size=64, **WIDTHS)
    packed, generator = {}, torch.Generator().manual_seed(0)

    def unpack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            grid = EXPERTS, tensors[name].shape[2], 2
            blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(119, 125, grid, generator=generator, dtype=torch.uint8)
            packed.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            del tensors[name]
        tensors |= packed

    folder = edit_weights(shutil.copytree(edit_weights(source, unpack), tmp_path / "packed"), pack)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    settings = {"tensor_parallel_size": 3, "num_kv_blocks": 32, "numerics": numerics}
    with threaded_driver(folder, **settings) as driver:
        assert len(quantised_products(driver)) == 4
        assert_close_to_transformers(source, *driver.generate([PROMPT], PARAMS))


def test_a_slice_of_a_stack_reads_only_its_blocks(stacks, fetched):
    name, part = f"{STACK}.0.down_proj.weight", (slice(0, 9), slice(5, 41))
    found, expected = (read(folder, name, (64, 96), part) for folder in stacks)
    assert torch.equal(found, expected)
    assert fetched[f"{STACK}.down_proj_blocks"] == 9 * 2 * 16


def test_a_scale_of_nan_and_blocks_of_another_size_are_refused(stacks, tmp_path):
    folder, name = shutil.copytree(stacks[0], tmp_path / "copy"), f"{STACK}.down_proj"
    edit_weights(folder, lambda tensors: tensors[f"{name}_scales"][1, 2, 0].fill_(255))
    with pytest.raises(ConfigError, match="weight_scale that is NaN"):
        read(folder, f"{STACK}.1.down_proj.weight", (64, 96))
    edit_weights(folder, lambda t: t.update({f"{name}_blocks": t[f"{name}_blocks"].flatten(2)}))
    with pytest.raises(ConfigError, match="not as blocks of 16 bytes"):
        read(folder, f"{STACK}.0.down_proj.weight", (64, 96))
