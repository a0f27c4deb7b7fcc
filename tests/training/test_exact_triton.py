"""Exact training as a GPU runs it, with 16-bit activations, in Triton's interpreter."""

import contextlib
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import oracle, tiny_checkpoint
from tests.ranks import threaded_driver
from tests.training.exact_runs import (
    MASKED,
    PROMPTS,
    assert_same_gradients,
    differing,
    gradients,
    replayed,
    roll_out,
    trainable_adapter,
)
from tokenshard.kernels import cuda
from tokenshard.kernels.cuda import runtime
from tokenshard.training import engine_weights, make_exact
from tokenshard.training.exact import layers
from tokenshard.training.exact.policy import ExactForward
from tokenshard.weights.store import Weights
from tokenshard.workers import worker

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the interpreter")


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    for module in worker, layers:
        monkeypatch.setattr(module, "kernels_for", lambda *_: cuda)
        monkeypatch.setattr(module, "activation_dtype", lambda device, dtype: dtype)
    monkeypatch.setattr(Weights, "_place", lambda w, x: x.to(w._dtype) if x.ndim == 2 else x)


@contextlib.contextmanager
def as_on_a_gpu():
    """The trainer takes its branches for CUDA tensors. A kernel would misread a strided one."""
    launch = runtime.launch

    def checked(function, grid, *arguments, **constants):
        assert all(x.is_contiguous() for x in arguments if isinstance(x, torch.Tensor)), function
        launch(function, grid, *arguments, **constants)

    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(runtime, "launch", checked),
    ):
        yield


@pytest.mark.parametrize(
    ("dtype", "adapted"), [("float32", False), ("bfloat16", False), ("bfloat16", True)]
)
def test_no_logprob_differs(tmp_path, dtype, adapted):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1}
    folder = tiny_checkpoint(
        tmp_path, "qwen3", num_attention_heads=2, num_key_value_heads=1, **sizes
    )
    load = trainable_adapter if adapted else oracle
    policy, plain = make_exact(load(folder), dtype), load(folder)
    settings = {"enforce_eager": True, "max_num_seqs": 2, "num_kv_blocks": 8}
    with threaded_driver(folder, dtype=dtype, enable_lora=adapted, **settings) as driver:
        if adapted:
            driver.load_lora("policy", engine_weights(policy), config=policy.active_peft_config)
        else:
            driver.update_weights(engine_weights(policy))
        params = replace(MASKED, n=1, max_tokens=3, top_k=8)
        batch = roll_out(driver, params, PROMPTS[:2], lora="policy" if adapted else None)
    expected = gradients(plain, replayed(plain, batch))
    with as_on_a_gpu():
        logprobs = batch.logprobs_under(policy)
        found = gradients(policy, logprobs)
    assert differing(logprobs, batch.sampling_logprobs) == 0
    assert_same_gradients(found, expected, 1e-4 if dtype == "float32" else 0.1)


@pytest.mark.parametrize(
    ("row", "adapted"),
    [
        ("gpt_oss", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((row, False) for row in ("gemma4", "nemotron_h", "olmo3", "qwen3_5")),
                *((row, True) for row in ("deepseek_v32", "gpt2", "qwen2_moe")),
            ]
        ),
    ],
)
def test_every_derivative_takes_float16(tiny_models, row, adapted, monkeypatch):
    """For these tokens, float16 is fine enough to choose the experts that float32 does."""
    load, ids = trainable_adapter if adapted else oracle, torch.tensor([[5, 17, 3], [9, 40, 0]])

    def found_by(model):
        logits = model(input_ids=ids, attention_mask=ids > 0).logits
        return gradients(model, logits[ids > 0].log_softmax(1)[:, 7])

    folder = tiny_models(row).folder
    policy, expected = make_exact(load(folder), "float16"), found_by(load(folder))
    monkeypatch.setattr(ExactForward, "dtype_on", lambda *_: torch.float16)
    with as_on_a_gpu():
        assert_same_gradients(found_by(policy), expected, 0.03)
