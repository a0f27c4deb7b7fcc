"""Qwen3.5 and the model drafters on the CUDA path: on a fake GPU, and in Triton's interpreter."""

import contextlib

import pytest
import torch
from msgspec.structs import replace

from tests.cuda.fake_gpu import Blank, fake_worker
from tests.cuda.plans import record
from tests.hybrids import assert_close_to_oracle, tiny_hybrid
from tests.workers.oracle import EVERYTHING
from tokenshard import Driver, EngineConfig
from tokenshard.kernels import cuda
from tokenshard.workers import drafting, worker


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_steps_with_a_model_drafter_never_wait_or_compile(tmp_path, monkeypatch, method):
    model = tiny_hybrid(tmp_path, num_hidden_layers=2)
    speculation = {"method": method, "model": model if method == "draft_model" else None}
    settings = {"speculative_config": speculation, "num_speculative_tokens": 2}
    setup, plans = record(model, tensor_parallel_size=2, **settings)
    setup = replace(
        setup, draft=replace(setup.draft, spec=replace(setup.spec, states=setup.draft.spec.states))
    )
    monkeypatch.setattr(drafting, "open_checkpoint", lambda *_: contextlib.nullcontext(Blank()))
    with fake_worker(setup, rank=1) as (gpu, rank):
        rank.allocate_cache(rank.max_kv_blocks())
        warmed, gpu.replayed = set(gpu.binaries), []
        for plan in plans:
            with gpu.never_waiting():
                rank.launch(plan)
            rank.collect()
    assert gpu.binaries == warmed
    assert len(gpu.replayed) > len(plans)  # The drafter's passes are graphs too.


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off when there is a GPU")
def test_a_whole_hybrid_with_drafts_runs_through_the_triton_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    heads = {"num_attention_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = tiny_hybrid(tmp_path, num_hidden_layers=2, **heads)
    settings = {"num_kv_blocks": 8, "enforce_eager": True, "num_speculative_tokens": 1}
    with Driver(EngineConfig(model, executor="inline", **settings)) as driver:
        [result] = driver.generate([[5, 9, 5, 9, 5]], replace(EVERYTHING, max_tokens=3))
    assert_close_to_oracle(model, result)
