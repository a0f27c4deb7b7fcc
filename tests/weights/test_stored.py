"""Slices of a safetensors file are those that the library reads, at little cost for each tensor."""

import contextlib
import cProfile
import pstats

import pytest
import torch
from safetensors.torch import save_file

from benchmarks import loading
from tokenshard import ConfigError
from tokenshard.kernels.quantised import FP8_DTYPES
from tokenshard.weights.mapper import WeightsMapper
from tokenshard.weights.names import model_name
from tokenshard.weights.quantised import _check_finite
from tokenshard.weights.stored import _DTYPES, open_tensors


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def test_every_dtype_and_shape_is_read_as_it_was_saved(tmp_path):
    data = torch.arange(120, dtype=torch.uint8)
    saved = {name: data.clone().view(dtype).view(5, -1) for name, dtype in _DTYPES.items()}
    saved |= {"BOOL": data.view(5, -1) > 9, "scalar": torch.tensor(2.5), "none": torch.ones(0, 3)}
    save_file(saved | {"complex": torch.ones(2).cfloat()}, tmp_path / "a", {"format": "pt"})
    with contextlib.ExitStack() as stack:
        stored = {tensor.name: tensor for tensor in open_tensors([tmp_path / "a"], stack)}
        for name, tensor in saved.items():
            part = (slice(1, 4), slice(1, 3))[: tensor.dim()]
            assert (stored[name].dtype, stored[name].shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(bits(stored[name][part]), bits(tensor[part]))
            assert stored[name].read_bytes() == bits(tensor).numpy().data
        with pytest.raises(ConfigError, match="complex is C64, which is not supported"):
            stored["complex"][()]


@pytest.mark.parametrize("encoding", FP8_DTYPES)
def test_exactly_the_codes_that_are_not_finite_are_refused(encoding):
    for code, value in enumerate(encoding.values()):
        with contextlib.nullcontext() if value.isfinite() else pytest.raises(ValueError, match="!"):
            _check_finite(torch.tensor([[1, code, 129]], dtype=torch.uint8), encoding, "!")


def test_every_expert_keeps_its_own_index_in_names_and_refusals():
    mapper = WeightsMapper(lambda given: model_name(given, [(r"\.w1\.", ".gate_proj.")]))
    for expert in 0, 7, 10, 7:
        name = f"model.layers.0.mlp.experts.{expert}"
        assert mapper(f"module.{name}.w1.weight") == f"{name}.gate_proj.weight"
        assert mapper(f"{name}.w1.input_scale") is None
        with pytest.raises(ValueError, match=f"{name}.w1.lora_A.weight belongs to an adapter"):
            mapper(f"{name}.w1.lora_A.weight")


@pytest.mark.parametrize(("name", "limit"), [("bfloat16", 110), ("FP8", 140), ("NVFP4", 115)])
def test_a_tensor_takes_few_calls_to_load(tmp_path, name, limit):
    def count(experts):
        (folder := tmp_path / str(experts)).mkdir(exist_ok=True)
        tensors = loading.write(folder, name, experts)
        (profile := cProfile.Profile()).runcall(loading.cpu_seconds, str(folder))
        return tensors, pstats.Stats(profile).total_calls

    _, (few, few_calls), (many, many_calls) = map(count, (8, 8, 72))
    assert (many_calls - few_calls) / (many - few) <= limit
