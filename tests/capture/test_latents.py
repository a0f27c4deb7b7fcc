"""Measuring a quantised GLM-5, with four context-parallel ranks and three MTP drafts."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.capture.commands import TEXT, capture, kld
from tests.checkpoints import edit_weights, tiny_tokenizer
from tests.compare import assert_same
from tests.latents import TOP_K, tiny_latent
from tests.mixtures import oracle
from tests.nvfp4 import nvfp4_copy
from tests.ranks import run
from tokenshard import SamplingParams

MTP = {"method": "mtp", "num_speculative_tokens": 3}
FLAGS = "--tensor-parallel-size=4", "-dcp=4", f"--speculative-config={json.dumps(MTP)}"
FLAGS += "--max-num-seqs=4", "--max-num-batched-tokens=128"
FLOATS = "gate", "weights_proj", "eh_proj"  # what the published FP8 checkpoints leave alone
# NVFP4 needs rows of whole groups of 16.
WIDTHS = {"hidden_size": 48, "q_lora_rank": 32, "v_head_dim": 8, "moe_intermediate_size": 16}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return tiny_latent(tmp_path_factory.mktemp("glm"), **WIDTHS)


def widened_copy(model, folder, matrices):
    shutil.copytree(model, folder)
    return edit_weights(folder, lambda tensors: tensors.update(matrices))


@torch.no_grad()
def float64_logprobs(model, ids):
    return oracle(model).double()(torch.tensor([ids])).logits[0, :-1].log_softmax(1)


@pytest.mark.slow
def test_kld_is_zero_against_its_own_capture_and_right_for_an_nvfp4_copy(glm, tmp_path):
    text, reference, nvfp4 = tmp_path / "text.txt", tmp_path / "capture", tmp_path / "nvfp4"
    ids = tiny_tokenizer().encode(TEXT[:120])
    text.write_text(TEXT[:120], encoding="utf-8")
    captured = capture(glm, text, reference, "--context=128")
    assert captured.status == 0, captured.err
    own = kld(glm, "--reference", reference, *FLAGS)
    assert (own["tokens"], own["max_kld"], own["rms_delta_p"]) == (len(ids) - 1, 0, 0)
    assert capture(glm, text, tmp_path / "split", "--context=128", *FLAGS).status == 0
    assert kld(glm, "--reference", tmp_path / "split", *FLAGS)["max_kld"] == 0

    matrices = nvfp4_copy(glm, nvfp4)
    assert "model.layers.3.self_attn.kv_b_proj.weight" in matrices
    report = kld(nvfp4, "--reference", reference, *FLAGS)
    widened = widened_copy(glm, tmp_path / "widened", matrices)
    log_p, log_q = (float64_logprobs(model, ids) for model in (glm, widened))
    expected = (log_p.exp() * (log_p - log_q)).sum(1)
    assert report["mean_kld"] == pytest.approx(expected.mean().item(), rel=1e-4)
    assert report["max_kld"] == pytest.approx(expected.max().item(), rel=1e-4)


def test_fp8_blocks_that_cut_through_heads_load_as_published(glm, tmp_path):
    fp8, matrices, block = shutil.copytree(glm, tmp_path / "fp8"), {}, 32

    def quantise(tensors):
        for name, weight in list(tensors.items()):
            if "layers" in name and weight.dim() == 2 and name.split(".")[-2] not in FLOATS:
                rows, columns = (torch.arange(size) // block for size in weight.shape)
                scales = 0.01 + 0.01 * torch.rand(rows[-1] + 1, columns[-1] + 1)
                tensors[name] = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = scales
                matrices[name] = tensors[name].float() * scales[rows][:, columns]

    edit_weights(fp8, quantise)
    config = json.loads(Path(fp8, "config.json").read_text())
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    Path(fp8, "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    widened = widened_copy(glm, tmp_path / "widened", matrices)
    prompt = [(7 * i * i + 3 * i) % 277 + 2 for i in range(6 * TOP_K)]
    params = SamplingParams(
        seed=5, max_tokens=4, ignore_eos=True, return_prompt_logits=True, return_sample_logits=True
    )
    split = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    drafted = run(
        str(fp8), [prompt], params, **split, speculative_config=MTP, quantize_activations=False
    )
    assert_same(drafted, run(widened, [prompt], params))
