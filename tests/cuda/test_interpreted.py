"""The engine on the Triton kernels, in Triton's interpreter."""

import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.cuda.replays import Tape, record_on_tapes
from tests.eight_bits import tiny_w8a8
from tests.gpu import workload
from tests.gpu.engines import inline_driver
from tests.kv_caches import with_cache_scales
from tests.mixtures import GRANITE_MOE, QWEN3_MOE
from tokenshard import SamplingParams
from tokenshard.kernels import cuda
from tokenshard.workers import worker

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs them compiled")

MODELS = {
    "qwen3": {"intermediate_size": 24},
    "granitemoe": GRANITE_MOE | {"num_hidden_layers": 1, "num_local_experts": 4},
}
PROMPTS = [[5, 17, 3, 40, 9], [7], [30, 31]]
PARAMS = SamplingParams(
    seed=3,
    max_tokens=2,
    top_k=8,
    top_p=0.9,
    repetition_penalty=1.3,
    logprobs=2,
    return_sampling_mask=True,
    return_sample_logits=True,
)


@pytest.mark.parametrize("family", MODELS)
def test_a_model_generates_what_it_does_on_the_cpu_and_padding_changes_no_bit(
    family, tmp_path, monkeypatch
):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_checkpoint(tmp_path, family, hidden_size=32, **MODELS[family], **heads)
    keeps = {"enable_return_routed_experts": family == "granitemoe"}

    def engine(**settings):
        return inline_driver(model, "cpu", max_num_seqs=4, **keeps, **settings)

    with engine() as driver:
        on_cpu = driver.generate(PROMPTS, PARAMS)
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    with engine(enforce_eager=True) as driver:
        [alone] = driver.generate(PROMPTS[:1], PARAMS)
    record_on_tapes(monkeypatch)
    monkeypatch.setattr(cuda, "capturer", lambda device: None if any(keeps.values()) else Tape)
    with engine() as driver:
        padded = driver.generate(PROMPTS, PARAMS)  # three rows as four
        if not any(keeps.values()):
            # Without dense logits, the second token comes from a replay of the sampler too.
            [sampled] = driver.generate(PROMPTS[1:2], replace(PARAMS, return_sample_logits=False))
            assert_same(sampled.outputs[0], replace(padded[1].outputs[0], sample_logits=None))

    assert_same(padded[0], alone)
    for result, reference in zip(padded, on_cpu, strict=True):
        [got], [expected] = result.outputs, reference.outputs
        assert len(got.token_ids) == 2
        assert_same(got.token_ids, expected.token_ids)
        assert_same(got.sampling_mask, expected.sampling_mask)
        assert_same(got.routed_experts, expected.routed_experts)
        workload.assert_close(got.sample_logits, expected.sample_logits, "float32")


@pytest.mark.parametrize("scales", ["stored", "per token"])
def test_an_fp8_cache_rounds_as_on_the_cpu_in_recordings_and_forks(scales, tmp_path, monkeypatch):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = tiny_checkpoint(tmp_path, hidden_size=32, num_hidden_layers=1, **heads)
    if scales == "stored":
        with_cache_scales(model, shape=(2, 1, 1))

    def outputs():
        with inline_driver(model, "cpu", max_num_seqs=2, kv_cache_dtype="fp8") as driver:
            return driver.generate(PROMPTS[:1], replace(PARAMS, n=2))[0].outputs

    on_cpu = outputs()
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    record_on_tapes(monkeypatch)
    monkeypatch.setattr(cuda, "capturer", lambda device: None)
    for got, expected in zip(outputs(), on_cpu, strict=True):
        workload.assert_close(got.sample_logits, expected.sample_logits, "float32")


@pytest.mark.parametrize("kind", ["int", pytest.param("float", marks=pytest.mark.slow)])
def test_a_w8a8_model_multiplies_codes_in_every_layer_and_recording(kind, tmp_path, monkeypatch):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = tiny_w8a8(
        tmp_path, kind, family="qwen3_moe", **QWEN3_MOE | shape, num_key_value_heads=1
    )
    round_inputs, dtypes = cuda.round_inputs, set()

    def spy(*arguments):
        dtypes.add((rounded := round_inputs(*arguments)).dtype)
        return rounded

    def logits():
        with inline_driver(model, "cpu", max_num_seqs=1) as driver:
            return driver.generate(PROMPTS[:1], PARAMS)[0].outputs[0].sample_logits

    on_cpu = logits()
    monkeypatch.setattr(worker, "kernels_for", lambda *_: cuda)
    monkeypatch.setattr(cuda, "round_inputs", spy)
    record_on_tapes(monkeypatch)
    monkeypatch.setattr(cuda, "capturer", lambda device: None)
    workload.assert_close(logits(), on_cpu, "float32")
    assert dtypes == {torch.uint8}
