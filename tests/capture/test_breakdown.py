"""`kld` counts rounded activations and caches, and says how much each part costs."""

import json

import msgspec
import pytest
import torch
import transformers

from examples.quantisation import ACTIVATIONS, SCHEMES, quantise, sample_text
from tests.capture.commands import capture, kld, tokenshard
from tokenshard.capture import plot
from tokenshard.capture.report import Report

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def w8a8(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w8a8")
    quantise(checkpoint, folder, SCHEMES["int8"], activations=ACTIVATIONS["int8"])
    return folder


def test_each_part_has_the_kl_of_a_run_that_stops_there(w8a8, int8, reference, tmp_path):
    against, files = ("--reference", reference), (tmp_path / "all.json", tmp_path / "all.svg")
    flags = "--breakdown", "--kv-cache-dtype=fp8", "--json", files[0], "--plot", files[1]
    run = tokenshard("kld", w8a8, int8, *against, *flags)
    assert run.status == 0, run.err
    both, weights_only = results = json.loads(files[0].read_text())
    alone, rounded = kld(int8, *against), kld(w8a8, *against)
    assert both["breakdown"] == {
        "weights": alone["mean_kld"],
        "activations": rounded["mean_kld"],
        "kv_cache": both["mean_kld"],
    }
    assert alone["mean_kld"] < rounded["mean_kld"] < both["mean_kld"]
    assert list(weights_only["breakdown"]) == ["weights", "kv_cache"]
    assert alone["breakdown"] is None

    [row] = [line for line in run.out.splitlines() if line.startswith(f"{w8a8}  ")]
    assert row.split()[-3:] == [f"{mean:.4g}" for mean in both["breakdown"].values()]
    axes = plot.against_size(msgspec.convert(results, list[Report]), []).axes[0]
    assert [(text.get_text(), text.xy[1]) for text in axes.texts[:2]] == [
        ("weights alone", alone["mean_kld"]),
        ("with activations", rounded["mean_kld"]),
    ]


def test_one_candidate_shows_its_parts_and_saved_logits_have_none(w8a8, reference, text, tmp_path):
    picture = tmp_path / "one.svg"
    run = tokenshard("kld", w8a8, "--reference", reference, "--breakdown", "--plot", picture)
    assert "  weights alone" in run.out and "  with activations" in run.out
    assert "<!-- activations -->" in picture.read_text()
    run = tokenshard("kld", "--logits", text, "--reference", reference, "--breakdown")
    assert run.status == 2 and "--breakdown does not go with --logits" in run.err


def test_a_capture_or_reply_file_is_not_resumed_with_other_activations(w8a8, text, tmp_path):
    folder, replies = tmp_path / "capture", tmp_path / "replies.jsonl"
    assert capture(w8a8, text, folder, "--no-quantize-activations").status == 0
    assert kld(w8a8, "--reference", folder, "--no-quantize-activations")["max_kld"] == 0
    assert kld(w8a8, "--reference", folder)["mean_kld"] > 0
    min(folder.glob("shard*")).unlink()
    run = capture(w8a8, text, folder)
    assert run.status == 2 and "as with --no-quantize-activations" in run.err

    line = "generate", w8a8, "--prompt=a", "--max-tokens=1", "--output", replies
    assert tokenshard(*line, "--no-quantize-activations").status == 0
    run = tokenshard(*line, "--resume")
    assert run.status == 2 and "quantize_activations" in run.err


@torch.no_grad()
def library_logprobs(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def widen(module, _):
        torch.nn.Module.float(module)  # transformers refuses this for a quantised model.

    model.register_forward_pre_hook(widen)  # The library's own hook makes NVFP4 bfloat16 first.
    with torch.compiler.set_stance("force_eager"):
        return model(ids).logits[:, :-1].log_softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_smollm_has_the_kl_of_the_librarys_own_forward_pass_at_any_tp_size(name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = torch.tensor(tokenizer(sample_text(6000)).input_ids[:1024]).view(4, 256)
    lines, reference, folder = tmp_path / "ids.jsonl", tmp_path / "reference", tmp_path / name
    lines.write_text("".join(json.dumps({"token_ids": row}) + "\n" for row in ids.tolist()))
    assert tokenshard("capture", SMOLLM, "--text", lines, "--output", reference).status == 0
    quantise(SMOLLM, folder, SCHEMES[name], activations=ACTIVATIONS[name])

    log_p, log_q = library_logprobs(SMOLLM, ids), library_logprobs(folder, ids)
    expected = (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
    report = kld(folder, "--reference", reference)
    print(name, "kld:", report["mean_kld"], "compressed-tensors:", expected)
    assert report["mean_kld"] == pytest.approx(expected, rel=0.1)
    assert kld(folder, "--reference", reference, "--tensor-parallel-size=2") == report
