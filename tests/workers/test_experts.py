"""Mixtures of experts: against transformers, across schedules, and in every stored form."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

from tests.checkpoints import edit_weights
from tests.compare import assert_same
from tests.mixtures import (
    EXPERTS,
    PARAMS,
    TOP_K,
    oracle,
    reference_run,
    tiny_mixture,
)
from tests.ranks import Ranks, executor_of, run, threaded_driver
from tokenshard import ConfigError, SamplingParams, WeightUpdateError
from tokenshard.api.config import Numerics
from tokenshard.kernels import cpu
from tokenshard.kernels.activation import Activation
from tokenshard.layers.context import Context
from tokenshard.layers.experts import MixtureOfExperts, Router, SharedExpert
from tokenshard.protocol.model import Routing
from tokenshard.weights.checkpoint import Checkpoint
from tokenshard.weights.store import Weights

PROMPT = [(7 * i * i + 3) % 280 for i in range(35)] * 2


@pytest.fixture(scope="module", params=["qwen3_moe", "granitemoe"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    return tiny_mixture(tmp_path_factory.mktemp(family), family)


def test_a_shared_expert_matches_transformers_with_the_same_bits_at_any_tp_size(tmp_path):
    config = AutoConfig.for_model(
        "qwen3_5_moe_text",
        hidden_size=72,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=19,
        shared_expert_intermediate_size=23,
        experts_implementation="eager",
    )
    block, x = Qwen3_5MoeSparseMoeBlock(config).requires_grad_(False), torch.randn(11, 72)
    tensors = {f"mlp.{name}": t.normal_(std=0.2) for name, t in block.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")

    def on_rank(group, numerics):
        context = Context(cpu, group, x.device, x.dtype, x.dtype, numerics, 1, {})
        routing, silu = Routing(1, EXPERTS, TOP_K), Activation.SILU
        router = Router(context, "mlp.gate", 72, routing, layer=0, renormalise=True)
        shared = SharedExpert(context, "mlp.shared_expert", 72, 23, silu, "mlp.shared_expert_gate")
        layer = MixtureOfExperts(context, "mlp.experts", 72, 19, router, silu, shared)
        with Checkpoint(tmp_path) as checkpoint:
            Weights(context.parameters, {}, x.device, x.dtype).load(checkpoint)
        return cpu.record([lambda: layer(x)], x.device)[0](len(x))

    def outputs(size, numerics):
        return Ranks(size).run(lambda group: on_rank(group, numerics))

    (whole,), expected = outputs(1, Numerics.EXACT), block(x[None])[0]
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0)
    assert all(torch.equal(split, whole) for split in outputs(3, Numerics.EXACT))
    torch.testing.assert_close(outputs(3, Numerics.FAST)[2], expected, atol=2e-5, rtol=0)


def separately(tensors):
    """A state dict with each expert's matrices apart."""
    apart = {}
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            apart[name] = tensor.clone()
            continue
        parts = match[2].split("_")
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                apart[f"{match[1]}.{expert}.{part}_proj.weight"] = matrix.clone()
    return apart


@pytest.mark.parametrize("form", [dict, separately], ids=["stacked", "separate"])
def test_both_forms_load_and_each_rank_reads_only_its_slice(
    family, model, form, tmp_path, monkeypatch
):
    expected = run(model, [PROMPT], PARAMS)
    tensors = form({name: t.clone() for name, t in oracle(model).state_dict().items()})
    save_file(tensors, Path(tiny_mixture(tmp_path, family, seed=1), "model.safetensors"))
    read, sizes = Checkpoint.read_slice, []

    def counted(self, part, *options):
        tensor = read(self, part, *options)
        sizes.append(tensor.numel() * (".experts." in part.name))
        return tensor

    monkeypatch.setattr(Checkpoint, "read_slice", counted)
    assert_same(run(str(tmp_path), [PROMPT], PARAMS, tensor_parallel_size=3), expected)
    assert sum(sizes) == sum(t.numel() for name, t in tensors.items() if ".experts." in name) > 0


def test_every_form_serves_in_an_update_which_keeps_the_recording(family, model, tmp_path):
    other = tiny_mixture(tmp_path, family, seed=1)
    expected = {folder: run(folder, [PROMPT], PARAMS)[0].outputs[0] for folder in (model, other)}
    sources = [
        (other, oracle(other).state_dict()),
        (model, separately(oracle(model).state_dict())),
        (other, load_file(f"{other}/model.safetensors")),
        (model, model),
    ]
    with threaded_driver(model, tensor_parallel_size=2) as driver:
        forward = executor_of(driver)._workers[1]._forward
        recordings = forward._replays
        for folder, source in sources:
            driver.update_weights(source, version="default")
            assert_same(driver.generate([PROMPT], PARAMS)[0].outputs[0], expected[folder])
        assert recordings and forward._replays is recordings


def test_one_expert_can_be_updated_alone_after_sleep(tmp_path):
    model, name = tiny_mixture(tmp_path), "model.layers.2.mlp.experts.4.up_proj.weight"
    with threaded_driver(model, tensor_parallel_size=2) as driver:
        before = driver.generate([PROMPT], PARAMS)
        edit_weights(model, lambda tensors: tensors[name].neg_())
        driver.sleep(1)
        driver.wake_up()
        driver.update_weights({name: load_file(f"{model}/model.safetensors")[name]}, "default")
        after = driver.generate([PROMPT], PARAMS)
    assert not np.array_equal(before[0].prompt_logits, after[0].prompt_logits)
    assert_same(after, run(model, [PROMPT], PARAMS))


@pytest.mark.parametrize("shape", [(EXPERTS - 1, 38, 72), (EXPERTS, 72, 38), (EXPERTS * 38, 72)])
def test_an_update_with_a_stack_of_another_shape_is_refused(model, shape):
    name = next(name for name in oracle(model).state_dict() if name.endswith("gate_up_proj"))
    with (
        threaded_driver(model) as driver,
        pytest.raises(WeightUpdateError, match=rf"{name} has shape .*\[{EXPERTS}, 38, 72\]"),
    ):
        driver.update_weights({name: torch.zeros(shape)})


def test_quantised_experts_load_as_their_dequantised_values(tmp_path):
    quantised, plain = (tiny_mixture(tmp_path / name) for name in ("quantised", "plain"))

    def quantise(tensors, keep):
        for name in [name for name in tensors if ".experts." in name]:
            grid = [len(range(0, n, 16)) for n in tensors[name].shape]
            scale = torch.linspace(0.002, 0.004, grid[0] * grid[1]).view(grid)
            height, width = tensors[name].shape
            spread = scale.kron(torch.ones(16, 16))[:height, :width]
            values = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored = {name: values, f"{name}_scale_inv": scale}
            tensors |= stored if keep else {name: values.float() * spread}

    edit_weights(quantised, lambda tensors: quantise(tensors, keep=True))
    edit_weights(plain, lambda tensors: quantise(tensors, keep=False))
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 16]}
    set_config(quantised, quantization_config=scheme)
    result = run(quantised, [PROMPT], PARAMS, tensor_parallel_size=3, quantize_activations=False)
    assert_same(result, run(plain, [PROMPT], PARAMS))


def set_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 8}, "num_experts_per_tok=8 cannot be chosen from 7"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("qwen3_moe", {"scoring_func": "sigmoid"}, "scoring_func='sigmoid' changes the maths"),
        ("qwen3_moe", {"logits_scaling": 2}, "logits_scaling=2 changes the maths"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("granitemoe", {"num_local_experts": 6}, r"router.weight has shape \[7, 72\]"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(family, changes, message, tmp_path):
    set_config(tiny_mixture(tmp_path, family), **changes)
    with pytest.raises(ConfigError, match=message):
        threaded_driver(str(tmp_path))


@pytest.mark.slow
def test_granite_has_the_logprobs_and_the_experts_of_transformers():
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    text = (
        "A lighthouse keeper wrote down the weather at dawn, at noon and at dusk. After 40 years "
        "his notebooks held 43,830 entries, and a student used them to show that fog had become "
        "rarer. Her program began with `import numpy as np`. The capital of France is"
    )
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0)
    settings = {"enable_return_routed_experts": True, "max_model_len": 256, "num_kv_blocks": 16}
    (result,) = run(model, [text], params, tensor_parallel_size=2, **settings)
    choice = result.outputs[0]
    tokens = result.prompt_token_ids + choice.token_ids
    logits, routes = reference_run(oracle(model), tokens[:-1])
    expected = logits.log_softmax(1)[range(len(logits)), tokens[1:]].numpy()
    ours = np.concatenate([result.prompt_logprobs.logprobs, choice.logprobs.logprobs])
    same = (choice.routed_experts == routes.numpy()).all(axis=2)
    print(f"{same.sum()} of {same.size} routes; logprobs within {abs(ours - expected).max():.1e}")
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)
    assert same.mean() >= 0.995
    assert "Paris" in choice.text
