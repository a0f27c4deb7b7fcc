import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.capture.commands import CONTEXT, TEXT, capture, contents, kld, tokenshard
from tests.capture.windows import IDS, WINDOWS, float64_logits
from tests.checkpoints import TOKENIZER_SIZE, edit_weights, tiny_checkpoint, tiny_tokenizer
from tokenshard.capture.reader import Capture
from tokenshard.training import read_teacher_scores

VERSION_1 = Path(__file__).with_name("version-1")


def expected_figures(reference, candidate, windows=WINDOWS, first=1, vocab=None):
    log_p, log_q = (
        torch.cat([rows[first - 1 : -1, :vocab] for rows in float64_logits(m, windows)])
        .log_softmax(1)
        .numpy()
        for m in (reference, candidate)
    )
    targets = [token for ids in windows for token in ids[first:]]
    klds = (np.exp(log_p) * (log_p - log_q)).sum(1)
    true_p, true_q = (side[range(len(targets)), targets] for side in (log_p, log_q))
    delta = np.exp(true_q) - np.exp(true_p)
    counts = np.array([len(ids[first:]) for ids in windows if ids[first:]])
    deviations = [(part - klds.mean()).sum() for part in np.split(klds, counts.cumsum()[:-1])]
    shares = {"median": 50, "p90": 90, "p99": 99, "p999": 99.9, "max": 100}
    return klds, {
        "tokens": len(targets),
        "windows": len(counts),
        "mean_kld": klds.mean(),
        "mean_kld_window_stderr": np.std(deviations, ddof=1) * len(counts) ** 0.5 / len(klds),
        "mean_kld_stderr": klds.std(ddof=1) / len(klds) ** 0.5,
        **{f"{name}_kld": np.percentile(klds, share) for name, share in shares.items()},
        "reference_perplexity": np.exp(-true_p.mean()),
        "candidate_perplexity": np.exp(-true_q.mean()),
        "perplexity_ratio": np.exp(true_p.mean() - true_q.mean()),
        "mean_delta_p": delta.mean(),
        "rms_delta_p": (delta**2).mean() ** 0.5,
        "same_top_token": (log_p.argmax(1) == log_q.argmax(1)).mean(),
    }


def assert_figures(report, expected):
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--tensor-parallel-size=2 --max-num-batched-tokens=33",
        "--tensor-parallel-size=3 --no-enable-batch-sharded-sampling --num-kv-blocks=7",
        "--tensor-parallel-size=4 --enable-prefix-caching --min-context=17",
    ],
)
def test_a_model_against_its_own_capture_is_exactly_zero(flags, checkpoint, reference):
    report = kld(checkpoint, "--reference", reference, *flags.split())
    assert (report["max_kld"], report["mean_kld"], report["rms_delta_p"]) == (0, 0, 0)
    assert (report["same_top_token"], report["perplexity_ratio"], report["worst"]) == (1, 1, [])


def test_every_figure_matches_float64_transformers_at_any_size(checkpoint, int8, reference):
    klds, expected = expected_figures(checkpoint, int8)
    report = kld(int8, "--reference", reference)
    assert_figures(report, expected)
    assert kld(int8, "--reference", reference, "--tensor-parallel-size=3") == report

    places = [(w, position) for w, ids in enumerate(WINDOWS) for position in range(1, len(ids))]
    worst = [(at["window"], at["position"]) for at in report["worst"]]
    assert worst == [places[row] for row in np.argsort(-klds)[:5]]
    for at in report["worst"]:
        assert at["context"] + at["token"]["text"] in TEXT
        assert at["token"]["id"] == WINDOWS[at["window"]][at["position"]]


def test_the_candidate_may_have_another_width_and_head_padding(checkpoint, reference, tmp_path):
    other = tiny_checkpoint(tmp_path, "qwen3", seed=1, hidden_size=40, vocab_size=TOKENIZER_SIZE)
    report = kld(other, "--reference", reference, "--min-context=40", "--tensor-parallel-size=2")
    assert_figures(report, expected_figures(checkpoint, other, first=40, vocab=TOKENIZER_SIZE)[1])


def test_generated_positions_are_reported_apart(checkpoint, int8, driver, text, tmp_path):
    flags = "--generate=9", "--seed=5", "--top-k=20", "--ignore-eos"
    assert capture(checkpoint, text, tmp_path, *flags).status == 0
    params = [
        {"max_tokens": 9, "seed": 5 + i, "top_k": 20, "ignore_eos": True}
        for i in range(len(WINDOWS))
    ]
    results = driver.generate(WINDOWS, params)
    windows = [r.prompt_token_ids + r.outputs[0].token_ids for r in results]
    assert [window.token_ids.tolist() for window in Capture(tmp_path)] == windows

    report = kld(int8, "--reference", tmp_path)
    assert_figures(report, expected_figures(checkpoint, int8, windows)[1])
    assert_figures(report["text"], expected_figures(checkpoint, int8)[1])
    assert report["generated"]["tokens"] == 9 * len(WINDOWS)
    assert "Generated" in tokenshard("kld", int8, "--reference", tmp_path).out


@pytest.mark.parametrize("name", ["logits.npy", "logits.safetensors"])
def test_exported_logits_have_the_engines_bits(name, driver, reference, tmp_path):
    path, ids = tmp_path / name, tmp_path / "ids.jsonl"
    assert tokenshard("export", reference, "--logits", path, "--token-ids", ids).status == 0
    assert [json.loads(line)["token_ids"] for line in ids.read_text().splitlines()] == WINDOWS
    results = driver.generate(WINDOWS, {"return_prompt_logits": True, "max_tokens": 1})
    exported = np.load(path) if path.suffix == ".npy" else load_file(path)["logits"].numpy()
    assert exported.tobytes() == np.concatenate([r.prompt_logits for r in results]).tobytes()
    assert kld("--logits", path, "--reference", reference)["max_kld"] == 0

    before = contents(tmp_path)
    assert "already exists" in tokenshard("export", reference, "--logits", path).err
    assert contents(tmp_path) == before
    path.write_text("older logits")
    assert tokenshard("export", reference, "--logits", path, "--overwrite").status == 0
    assert contents(tmp_path) == before


def test_kld_keeps_an_earlier_result_and_refuses_another_file(
    checkpoint, int8, reference, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = "--reference", reference, "--json=a.json", "--plot=a.svg"
    Path("a.json").write_text('{"model_type": "llama"}')
    refused = tokenshard("kld", int8, *flags)
    assert (refused.status, "--overwrite" in refused.err) == (2, True)
    assert contents(tmp_path) == {"a.json": b'{"model_type": "llama"}'}

    assert tokenshard("kld", int8, *flags, "--overwrite").status == 0
    first = contents(tmp_path)
    assert first.keys() == {"a.json", "a.svg"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        failed = tokenshard("kld", checkpoint, *flags)
    assert (failed.status, contents(tmp_path)) == (1, first)
    assert "json: No space; " in failed.err and "run the same command again" in failed.err

    assert "kept as a.1.json" in tokenshard("kld", checkpoint, int8, *flags).err
    now = contents(tmp_path)
    assert (now.pop("a.1.json"), now.pop("a.1.svg")) == (first["a.json"], first["a.svg"])
    assert now.keys() == first.keys() and len(json.loads(now["a.json"])) == 2


def test_another_engines_logits_may_be_batched_over_several_files(
    checkpoint, int8, reference, tmp_path
):
    *whole, last = float64_logits(int8)
    np.save(tmp_path / "part-2.npy", torch.stack(whole[:2]).numpy())
    save_file({"scores": torch.stack(whole[2:])}, tmp_path / "part-10.safetensors")
    np.save(tmp_path / "part-11.npy", last.log_softmax(1).numpy())
    report = kld("--logits", tmp_path, "--reference", reference, "--min-context=3")
    assert_figures(report, expected_figures(checkpoint, int8, first=3)[1])
    assert all(at["context"] in TEXT for at in report["worst"])


BAD_LOGITS = {
    "rows of logits, but the capture needs": lambda logits: logits[1:],
    "whole vocabulary": lambda logits: logits[:, :100],
    "not [rows, vocabulary]": lambda logits: logits[0],
    "int64 values": lambda logits: logits.astype(np.int64),
    "row 0 of": lambda logits: logits - np.inf,
    "cannot read logits": lambda logits: np.array([{}]),
}


@pytest.mark.parametrize("message", BAD_LOGITS)
def test_logits_that_do_not_fit_are_refused(message, reference, tmp_path):
    np.save(tmp_path / "bad.npy", BAD_LOGITS[message](np.zeros((len(IDS), 283))))
    run = tokenshard("kld", "--logits", tmp_path / "bad.npy", "--reference", reference)
    assert run.status == 2
    assert message in run.err


def test_a_different_tokenizer_is_refused_before_any_step(checkpoint, reference, tmp_path):
    other = Path(shutil.copytree(checkpoint, tmp_path / "other"))
    saved = json.loads((other / "tokenizer.json").read_text())
    (other / "tokenizer.json").write_text(json.dumps(saved, indent=7))
    assert kld(other, "--reference", reference)["max_kld"] == 0

    vocab = saved["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    plans = []
    run = tokenshard("kld", other, "--reference", reference, on_launch=plans.append)
    assert (run.status, plans) == (2, [])
    assert "different tokenizer" in run.err


def test_a_candidate_that_gives_nan_fails_with_no_report(reference, tmp_path):
    broken = edit_weights(
        tiny_checkpoint(tmp_path / "nan"), lambda t: t["model.norm.weight"].fill_(torch.nan)
    )
    run = tokenshard("kld", broken, "--reference", reference, "--json", tmp_path / "report.json")
    assert (run.status, run.out) == (1, "")
    assert "window 0 failed: the scores hold NaN" in run.err
    assert not (tmp_path / "report.json").exists()


def test_the_table_and_the_plot_show_text_as_text(checkpoint, int8, tmp_path):
    (tmp_path / "text").write_text("[bold]\x1b[2J:smile:")
    named = shutil.copytree(int8, tmp_path / r"$\bad$")
    capture(checkpoint, tmp_path / "text", tmp_path / "capture")
    files = "--json", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    run = tokenshard("kld", named, "--reference", tmp_path / "capture", "--worst=99", *files)
    assert "Weight error only" in run.out
    assert "One window gives no error estimate" in run.out
    assert r"[bold]\x1b[2J" in run.out
    assert "\x1b" not in run.out
    assert f"{json.loads(files[1].read_text())['mean_kld']:.4g}" in run.out
    assert files[3].read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--json={0}/capture.json", "is part of a capture"),
        ("--json={0}/missing/report.json", "missing or read-only"),
        ("--plot=plot.gif", "must end in .png"),
        ("--logits={0}", "MODEL does not go with --logits"),
        (f"--min-context={CONTEXT}", "nothing is left to score"),
        ("{0} --served-model-name=x", "goes with one MODEL only"),
        ("--max-model-len=32", "max_model_len is 32"),
    ],
)
def test_bad_usage_is_refused_before_the_run(flags, message, checkpoint, reference):
    run = tokenshard("kld", checkpoint, "--reference", reference, *flags.format(reference).split())
    assert (run.status, run.out) == (2, "")
    assert message in run.err


def test_a_version_1_capture_still_opens(tmp_path):
    """Never make this fixture again: it stands for the captures that users keep."""
    model = tiny_checkpoint(tmp_path, hidden_size=9)
    teacher = list(read_teacher_scores(VERSION_1))
    windows = [scores.token_ids.tolist() for scores in teacher]
    text = [token for scores in teacher for token in scores.token_ids[: scores.text_length]]
    assert tiny_tokenizer().decode(text) == "Every later release must open this capture."
    report = kld(model, "--reference", VERSION_1)
    assert_figures(report, expected_figures(model, model, windows)[1])
    assert report["generated"]["tokens"] == 3 * len(windows)
    stored = torch.cat([scores.logprobs for scores in teacher]).mean().item()
    assert report["reference_perplexity"] == pytest.approx(np.exp(-stored), rel=1e-5)
