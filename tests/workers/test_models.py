"""The models against transformers, and across tensor-parallel sizes."""

import json
from pathlib import Path

import pytest
import torch

from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.families import LLAMA3_ROPE
from tests.ranks import run, threaded_driver
from tests.workers.oracle import EVERYTHING, PROMPT, assert_close_to_transformers
from tokenshard import ConfigError, Driver, EngineConfig
from tokenshard.kernels import cuda
from tokenshard.weights.checkpoint import Checkpoint


def test_runs_with_one_query_head_per_rank(checkpoint, driver):
    (split,) = run(checkpoint, [PROMPT], EVERYTHING, tensor_parallel_size=9)
    assert_same(split, driver.generate([PROMPT], EVERYTHING)[0])


CAPITALS = "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is"


def test_smollm_matches_transformers(smollm):
    assert_close_to_transformers(smollm.config.model, *smollm.generate(CAPITALS, EVERYTHING))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_smollm_has_the_same_bits_at_any_tp_size(smollm, size):
    batch = run(smollm.config.model, ["Hello", CAPITALS], EVERYTHING, tensor_parallel_size=size)
    assert_same(batch[1], *smollm.generate(CAPITALS, EVERYTHING))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off when there is a GPU")
def test_a_whole_model_runs_through_the_triton_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenshard.workers.worker.kernels_for", lambda *_: cuda)
    model = tiny_checkpoint(tmp_path, "qwen3", num_hidden_layers=1)
    params = {"max_tokens": 3, "repetition_penalty": 1.2, "top_k": 4}
    params = {name: getattr(EVERYTHING, name) for name in EVERYTHING.__struct_fields__} | params
    with Driver(
        EngineConfig(model, executor="inline", num_kv_blocks=32, enforce_eager=True)
    ) as driver:
        (result,) = driver.generate([PROMPT[:18]], params)
    assert_close_to_transformers(model, result)


def test_reads_the_older_spelling_of_rope_settings(tmp_path):
    model = tiny_checkpoint(tmp_path, rope_parameters=LLAMA3_ROPE)
    expected = run(model, [PROMPT], EVERYTHING)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(run(model, [PROMPT], EVERYTHING), expected)


def test_each_rank_reads_only_its_slice(checkpoint, monkeypatch):
    read, sizes = Checkpoint.read_slice, []

    def counted(self, part, *options):
        tensor = read(self, part, *options)
        sizes.append(tensor.numel() if tensor.dim() == 2 else 0)
        return tensor

    monkeypatch.setattr(Checkpoint, "read_slice", counted)
    threaded_driver(checkpoint).close()
    whole = sum(sizes)
    threaded_driver(checkpoint, tensor_parallel_size=3).close()
    assert sum(sizes) == 2 * whole > 0


def set_config(**changes):
    def damage(folder):
        path = Path(folder, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return damage


def set_tensor(name, value):
    return lambda folder: edit_weights(folder, lambda tensors: tensors.update({name: value}))


def write(name, content):
    return lambda folder: Path(folder, name).write_bytes(content(Path(folder, name).read_bytes()))


DAMAGE = {
    "OPTForCausalLM.*The nearest": set_config(model_type="opt", architectures=["OPTForCausalLM"]),
    "LlamaForTokenClassification": set_config(architectures=["LlamaForTokenClassification"]),
    "no tensor score.weight": set_config(architectures=["LlamaForSequenceClassification"]),
    "'proportional' is not supported": set_config(rope_parameters={"rope_type": "proportional"}),
    "'gelu' is not supported": set_config(hidden_act="gelu"),
    r"quantised model \(hqq\)": set_config(quantization_config={"quant_method": "hqq"}),
    "cannot use .*config.json": set_config(hidden_size="wide"),
    r"gate_proj.* \[101, 72\], but config.json implies": set_config(intermediate_size=100),
    "does not account for, such as model.layers.1": set_config(num_hidden_layers=1),
    "no tensor model.layers.2": set_config(num_hidden_layers=3),
    "such as extra": set_tensor("extra", torch.ones(1)),
    "model.norm.weight is torch.int8": set_tensor("model.norm.weight", torch.ones(72).char()),
    "model.safetensors is missing or damaged": write("model.safetensors", lambda data: data[:-99]),
    "config.json is not valid JSON": write("config.json", lambda data: data[:40]),
    "cannot load the tokenizer": write("tokenizer.json", lambda data: data[:40]),
    "only safetensors are read": lambda folder: Path(folder, "model.safetensors").unlink(),
    "cannot read .*config.json": lambda folder: Path(folder, "config.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_checkpoint_that_would_run_wrongly_is_refused_with_the_cause(message, tmp_path):
    DAMAGE[message](tiny_checkpoint(tmp_path))
    with pytest.raises(ConfigError, match=message):
        Driver(EngineConfig(str(tmp_path), executor="inline"))


def test_a_missing_shard_is_named(tmp_path):
    tiny_checkpoint(tmp_path, shard="40KB")
    shard = max(tmp_path.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(ConfigError, match=f"{shard.name} is missing"):
        Driver(EngineConfig(str(tmp_path), executor="inline"))
