"""Checkpoints that the compressed-tensors library writes load as the library itself reads them."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file

from examples.quantisation import quantise, save
from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.ranks import run, threaded_driver
from tests.transposed import AWQ, GPTQ
from tests.weights.folders import DOWN, read, set_quantisation
from tokenshard import ConfigError, Driver, EngineConfig

INT4, INT8 = ({"type": "int", "num_bits": bits} for bits in (4, 8))
FP8 = {"type": "float", "num_bits": 8}
GROUPS, ASYMMETRIC = {"strategy": "group", "group_size": 24}, {"symmetric": False}
SCHEMES = {
    "fp8-tensor": (FP8 | {"strategy": "tensor"}, "float-quantized"),
    "fp8-channel": (FP8 | {"strategy": "channel"}, None),
    "fp8-block": (FP8 | {"strategy": "block", "block_structure": [16, 32]}, "float-quantized"),
    "int8-tensor": (INT8 | {"strategy": "tensor"} | ASYMMETRIC, "int-quantized"),
    "int8-channel": (INT8 | {"strategy": "channel"}, "int-quantized"),
    "int8-packed": (INT8 | GROUPS | ASYMMETRIC, "pack-quantized"),
    "int4-group": (INT4 | GROUPS, "pack-quantized"),
    "int4-channel": (INT4 | {"strategy": "channel"} | ASYMMETRIC, "pack-quantized"),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source"), "qwen2", intermediate_size=120)


def decompressed(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model(torch.tensor([[0]]))  # the library decompresses on first use
    return model


def assert_runs_as_the_library_does(folder, oracle):
    ids = list(range(5, 25))
    params = {"return_prompt_logits": True, "max_tokens": 1}
    (result,) = run(str(folder), [ids], params, tensor_parallel_size=2, num_kv_blocks=32)
    expected = oracle(torch.tensor([ids])).logits[0, :-1]
    torch.testing.assert_close(torch.tensor(result.prompt_logits), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", SCHEMES)
def test_weights_have_the_librarys_bits(name, source, tmp_path):
    quantise(source, tmp_path, *SCHEMES[name])
    oracle = decompressed(tmp_path)
    weight, part = oracle.get_parameter(DOWN), (slice(17, 50), slice(3, 101))
    assert 0 < (weight - read(source)).abs().max() < 0.1
    assert torch.equal(read(tmp_path), weight)
    for cut in part, (slice(71, 72), slice(119, 120)), (slice(9, 9), slice(None)):
        assert torch.equal(read(tmp_path, part=cut), weight[cut])
    assert_runs_as_the_library_does(tmp_path, oracle)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fp8-block", {"": 24 * 48, "_scale": 2 * 3}),
        ("int8-packed", {"_packed": 24 * 12, "_scale": 24 * 2, "_zero_point": 6 * 2}),
        ("int4-channel", {"_packed": 24 * 6, "_scale": 24, "_zero_point": 3}),
    ],
)
def test_a_slice_reads_only_its_values_and_their_scales(name, expected, source, tmp_path, fetched):
    quantise(source, tmp_path, *SCHEMES[name])
    read(tmp_path, part=(slice(24, 48), slice(24, 72)))
    counts = {key.removeprefix(DOWN): count for key, count in fetched.items() if count}
    assert counts == expected


def test_three_ranks_read_a_quantised_checkpoint_once_between_them(source, tmp_path, fetched):
    quantise(source, tmp_path, *SCHEMES["int4-group"])
    threaded_driver(str(tmp_path), tensor_parallel_size=3, num_kv_blocks=32).close()
    stored = load_file(tmp_path / "model.safetensors")
    sizes = {name: t.numel() for name, t in stored.items() if name.endswith(("_packed", "_scale"))}
    assert len(sizes) == 2 * 2 * 7
    assert {name: fetched[name] for name in sizes} == sizes


def uncompressed(source, folder, groups, **config):
    """The source's float weights, with scales beside them that clip the largest."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = {"config_groups": groups, "ignore": ["lm_head"]} | config
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    apply_quantization_config(model, QuantizationConfig(**copy.deepcopy(config)))
    generator, scales = torch.Generator().manual_seed(0), {}
    for name, tensor in model.state_dict().items():
        if name.endswith("_scale"):
            bits = model.get_submodule(name.rpartition(".")[0]).quantization_scheme.weights.num_bits
            scales[name] = (0.5 + torch.rand(tensor.shape, generator=generator)) / 2**bits
        elif name.endswith("_zero_point"):
            args = model.get_submodule(name.rpartition(".")[0]).quantization_scheme.weights
            zeros = torch.randint(-3, 4, tensor.shape, generator=generator) * (not args.symmetric)
            scales[name] = zeros.to(tensor.dtype)
    edit_weights(folder, lambda tensors: tensors.update(scales))
    set_quantisation(folder, lambda _: {"quant_method": "compressed-tensors"} | config)


MIXED = {
    "rest": {"targets": ["Linear"], "weights": INT8 | {"strategy": "channel"}},
    "up": {"targets": ["re:.*up_proj"], "weights": INT4 | {"strategy": "channel"}},
    "gate": {"targets": ["re:.*gate_proj"], "weights": SCHEMES["fp8-block"][0]},
    "down": {"targets": ["re:.*down_proj"], "weights": INT4 | {"group_size": 24} | ASYMMETRIC},
    "one": {"targets": ["model.layers.1.mlp.up_proj"], "weights": FP8},
    "embedding": {"targets": ["Embedding"], "weights": INT4 | {"group_size": -1}},
}


@pytest.mark.parametrize(
    ("storage", "status"),
    [("dense", "frozen"), ("pack-quantized", "frozen"), ("fakequant", "calibration")],
)
def test_uncompressed_weights_are_rounded_as_their_targets_say(storage, status, source, tmp_path):
    uncompressed(source, tmp_path, MIXED, format=storage, quantization_status=status)
    assert not torch.equal(read(tmp_path), read(source))
    assert_runs_as_the_library_does(tmp_path, decompressed(tmp_path))


def test_floats_are_not_rounded_if_decompressed_or_ignored(source, tmp_path):
    uncompressed(source, tmp_path, MIXED, quantization_status="decompressed")
    assert torch.equal(read(tmp_path), read(source))
    ignored = {"quantization_status": "frozen", "ignore": ["re:.*0.mlp.down"]}
    set_quantisation(tmp_path, lambda config: config | ignored)
    assert torch.equal(read(tmp_path), read(source))


def test_floats_that_cannot_be_rounded_are_refused(source, tmp_path):
    uncompressed(source, tmp_path, MIXED, quantization_status="frozen", format="int-quantized")
    edit_weights(tmp_path, lambda tensors: tensors[f"{DOWN}_scale"][5].zero_())
    with pytest.raises(ConfigError, match="weight_scale that is zero"):
        read(tmp_path)
    set_quantisation(tmp_path, lambda config: config | {"quantization_status": "compressed"})
    with pytest.raises(ConfigError, match="says that it is compressed"):
        read(tmp_path)
    set_quantisation(tmp_path, lambda _: None)
    with pytest.raises(ConfigError, match="has no quantization_config"):
        read(tmp_path)


def test_older_spellings_of_the_config_read_the_same(source, tmp_path):
    quantise(source, tmp_path, *SCHEMES["fp8-block"])
    expected, path = read(tmp_path), tmp_path / "config.json"
    config = json.loads(path.read_text())
    scheme = config.pop("quantization_config")
    scheme["config_groups"]["group_0"]["weights"]["block_structure"] = "16x32"
    for old in scheme, {"quantization_config": scheme}, scheme | {"quant_method": "sparseml"}:
        path.write_text(json.dumps(config | {"compression_config": old}))
        assert torch.equal(read(tmp_path), expected)
    path.write_text(json.dumps(config | {"compression_config": declared("marlin-24")}))
    with pytest.raises(ConfigError, match="marlin-24"):
        read(tmp_path)


def test_layers_may_mix_schemes_and_activation_scales_are_passed_over(source, tmp_path):
    groups = {
        "attention": {"targets": ["re:.*self_attn.*proj"], "weights": FP8 | {"strategy": "tensor"}},
        "mlp": {"targets": ["re:.*mlp.*proj"], "weights": INT4 | GROUPS},
        "head": {"targets": ["lm_head"], "weights": INT8 | {"strategy": "channel"}},
    }
    save(source, tmp_path, QuantizationConfig(config_groups=groups))
    oracle = decompressed(tmp_path)
    unused = "model.layers.0.self_attn.k_scale", "model.layers.0.mlp.up_proj.input_scale"
    edit_weights(tmp_path, lambda tensors: tensors.update({name: torch.ones(1) for name in unused}))
    assert_runs_as_the_library_does(tmp_path, oracle)


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-channel", "fp8-block"])
def test_the_plain_fp8_layout_reads_the_same(name, source, tmp_path):
    quantise(source, tmp_path, *SCHEMES[name])
    expected, block = read(tmp_path), SCHEMES[name][0].get("block_structure")
    set_quantisation(tmp_path, lambda _: {"quant_method": "fp8", "weight_block_size": block})
    if block:
        edit_weights(tmp_path, lambda t: t.update({f"{DOWN}_scale_inv": t.pop(f"{DOWN}_scale")}))
    assert torch.equal(read(tmp_path), expected)


def test_columns_take_the_scales_that_g_idx_gives_them(source, tmp_path):
    quantise(source, tmp_path, *SCHEMES["int4-group"])
    expected, scale = read(tmp_path), load_file(tmp_path / "model.safetensors")[f"{DOWN}_scale"]
    reordered = {f"{DOWN}_g_idx": 4 - torch.arange(120) // 24, f"{DOWN}_scale": scale.flip(1)}
    set_quantisation(tmp_path, lambda _: declared(weights=INT4 | {"actorder": "group"}))
    with pytest.raises(ConfigError, match="no weight_g_idx"):
        read(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update(reordered))
    assert torch.equal(read(tmp_path), expected)
    assert torch.equal(read(tmp_path, part=(slice(5, 9), slice(20, 50))), expected[5:9, 20:50])


def test_scales_that_contradict_the_config_are_refused(source, tmp_path):
    quantise(source, tmp_path, *SCHEMES["int4-group"])
    edit_weights(tmp_path, lambda tensors: tensors.update({f"{DOWN}_scale": torch.ones(72, 4)}))
    with pytest.raises(ConfigError, match=r"down_proj.*\[72, 4\].*fits none of the schemes"):
        read(tmp_path)


def declared(storage="pack-quantized", weights=INT4, **more):
    group = {"weights": GROUPS | weights}
    config = {"quant_method": "compressed-tensors", "format": storage}
    return config | {"config_groups": {"group_0": group}} | more


REFUSED = {
    "gptq with 3 bits": GPTQ | {"dynamic": {"+:.*": {"bits": 3}}},
    "gptq with group_size 0": GPTQ | {"group_size": 0},
    "gptq in the format marlin": GPTQ | {"is_marlin_format": True},
    "gptq in the format bitblas": GPTQ | {"checkpoint_format": "bitblas"},
    "gptq with pack_dtype int16": GPTQ | {"pack_dtype": "int16"},
    "gptq with rotation": GPTQ | {"rotation": "hadamard"},
    "awq with 8 bits": AWQ | {"bits": 8},
    "awq in the format gemv": AWQ | {"version": "GEMV"},
    "awq in the format llm-awq": AWQ | {"backend": "llm-awq"},
    "bitsandbytes": {"quant_method": "bitsandbytes"},
    "compressed-tensors mxfp8-quantized": declared("mxfp8-quantized"),
    "ModelOpt NVFP4_AWQ": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"},
    "compressed-tensors weights with dynamic": declared(weights={"dynamic": True}),
    "compressed-tensors weights with rotation": declared(weights={"rotation": "hadamard"}),
    "compressed-tensors int3, strategy group": declared(weights={"num_bits": 3}),
    "compressed-tensors sparse-24-bitmask": declared(
        sparsity_config={"format": "sparse-24-bitmask"}
    ),
    "compressed-tensors with transforms": declared(transform_config={"config_groups": {"u": {}}}),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_schemes_are_refused_by_name(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    set_quantisation(tmp_path, lambda _: REFUSED[name])
    with pytest.raises(ConfigError, match=rf"quantised model \({name}\)"):
        Driver(EngineConfig(str(tmp_path), executor="inline"))


def test_a_quantised_folder_serves_as_a_weight_update(checkpoint, tmp_path):
    quantise(checkpoint, tmp_path, *SCHEMES["int8-channel"])
    params = {"return_prompt_logits": True, "max_tokens": 1}
    (expected,) = run(str(tmp_path), ["the tea"], params)
    with Driver(EngineConfig(checkpoint, executor="inline")) as driver:
        driver.update_weights(str(tmp_path))
        (updated,) = driver.generate("the tea", params)
    assert updated.prompt_logits.tobytes() == expected.prompt_logits.tobytes()


def test_rounded_inputs_of_float_weights_are_refused(folder):
    group = {"targets": ["Linear"], "input_activations": FP8}
    asked = declared(config_groups={"group_0": group})
    set_quantisation(folder, lambda _: asked)
    with pytest.raises(ConfigError, match="input_activations of layers whose weights are floats"):
        threaded_driver(str(folder), num_kv_blocks=32)
