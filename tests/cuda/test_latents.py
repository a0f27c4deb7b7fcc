"""GLM-5 on the CUDA path: on a fake GPU, and in Triton's interpreter."""

import contextlib

import pytest
import torch
from msgspec.structs import replace

from tests.cuda.fake_gpu import Blank, fake_worker
from tests.cuda.plans import record
from tests.cuda.replays import record_on_tapes
from tests.latents import TWO_LAYERS, tiny_latent
from tests.mixtures import PARAMS, assert_close_to_transformers
from tests.ranks import run
from tokenshard.kernels import cuda
from tokenshard.workers import drafting, worker


@pytest.mark.slow
def test_context_parallel_steps_with_drafts_never_wait_or_compile(tmp_path, monkeypatch):
    model = tiny_latent(tmp_path, **TWO_LAYERS)
    setup, plans = record(model, speculative_config={"method": "mtp"}, num_speculative_tokens=2)
    config = replace(setup.config, tensor_parallel_size=4, decode_context_parallel_size=2)
    config = replace(config, enable_batch_sharded_sampling=False)  # The plans have one owner.
    setup = replace(setup, config=config, draft=replace(setup.draft, spec=setup.spec))
    monkeypatch.setattr(drafting, "open_checkpoint", lambda *_: contextlib.nullcontext(Blank()))
    with fake_worker(setup, rank=3, only_largest_graph=True) as (gpu, rank):
        rank.allocate_cache(rank.max_kv_blocks())
        warmed, gpu.replayed = set(gpu.binaries), []
        for plan in plans:
            with gpu.never_waiting():
                rank.launch(plan)
            rank.collect()
    assert gpu.binaries == warmed
    assert any(launch.name == "_attend_latents" for launch in gpu.replayed[0])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off when there is a GPU")
def test_a_whole_glm_runs_through_the_triton_kernels_and_their_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    record_on_tapes(monkeypatch)
    monkeypatch.setattr(cuda, "capturer", lambda device: None)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = tiny_latent(tmp_path, hidden_size=32, index_topk=2, **TWO_LAYERS, **heads)
    settings = {"num_kv_blocks": 8, "max_num_seqs": 1, "max_model_len": 32}
    [result] = run(model, [list(range(5, 9))], replace(PARAMS, max_tokens=2), **settings)
    assert_close_to_transformers(model, result)
