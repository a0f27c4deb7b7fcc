import errno
import itertools
import json
import os
import shutil

import pytest
import torch

from tests.capture.commands import TEXT, capture, contents, kld, tokenshard
from tests.capture.windows import IDS, WINDOWS, float64_logits
from tests.checkpoints import VOCAB, tiny_checkpoint, tiny_tokenizer
from tokenshard import CaptureError
from tokenshard.capture.reader import Capture, read_manifest
from tokenshard.capture.writer import Writer
from tokenshard.training import read_teacher_scores


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "copy")


def test_a_capture_takes_the_head_and_a_hidden_state_a_token(reference):
    head, states = 4 * 72 * VOCAB, 4 * 72 * (len(IDS) - len(WINDOWS))
    assert states < sum(map(len, contents(reference).values())) - head < 1.05 * states


def test_any_size_and_schedule_writes_the_same_bytes(checkpoint, text, reference, tmp_path):
    flags = "--tensor-parallel-size=3", "--max-num-batched-tokens=50", "--num-kv-blocks=9"
    assert capture(checkpoint, text, tmp_path, *flags).status == 0
    assert contents(tmp_path) == contents(reference)


def test_a_tied_16_bit_head_is_kept_as_it_is_and_a_window_may_fill_the_model(text, tmp_path):
    settings = {"tie_word_embeddings": True, "max_position_embeddings": 300}
    model = tiny_checkpoint(tmp_path / "model", dtype=torch.bfloat16, **settings)
    assert capture(model, text, tmp_path / "capture", "--context=300").status == 0
    assert read_manifest(tmp_path / "capture").head.bytes < 2 * 72 * VOCAB + 100
    report = kld(model, "--reference", tmp_path / "capture")
    assert (report["tokens"], report["max_kld"]) == (len(IDS) - 2, 0)


def test_only_a_few_steps_of_a_long_text_are_under_way_at_once(checkpoint, tmp_path):
    (tmp_path / "text").write_text(TEXT * 6)
    started, ahead = [], []

    def on_launch(plan):
        started.extend(plan.joins)
        ahead.append(len(started) - read_manifest(tmp_path / "capture").windows)

    flags = "--max-num-batched-tokens=96", "--shard-tokens=1"
    capture(checkpoint, tmp_path / "text", tmp_path / "capture", *flags, on_launch=on_launch)
    assert len(started) > 25
    assert max(ahead) <= 4


@pytest.mark.parametrize("writes", [0, 1, 2, 5, 6])
def test_a_full_disk_loses_nothing_and_the_run_resumes(
    writes, checkpoint, text, reference, tmp_path, monkeypatch
):
    calls = itertools.count()

    def fsync(descriptor):
        if next(calls) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        run = capture(checkpoint, text, tmp_path)
    assert run.status == 1
    assert "No space left on device; finished shards are kept" in run.err
    assert contents(tmp_path).keys() <= contents(reference).keys()
    kept = read_manifest(tmp_path).windows if writes else 0
    assert bool(kept) == (writes >= 5)
    refusal = tokenshard("kld", checkpoint, "--reference", tmp_path).err
    assert ("unfinished" if writes else "not a capture") in refusal

    joins = []
    capture(checkpoint, text, tmp_path, on_launch=lambda plan: joins.extend(plan.joins))
    assert [join.tokens for join in joins] == WINDOWS[kept:]
    assert contents(tmp_path) == contents(reference)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["head.safetensors", "shard-00001.safetensors"])
@pytest.mark.parametrize("damage", [flip, os.unlink, lambda path: os.truncate(path, 99)])
def test_damage_is_named_and_repaired(name, damage, checkpoint, text, reference, copy):
    damage(copy / name)
    run = tokenshard("kld", checkpoint, "--reference", copy)
    assert (run.status, run.out) == (2, "")
    assert f"damaged: {copy / name}" in run.err
    assert capture(checkpoint, text, copy).status == 0
    assert contents(copy) == contents(reference)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: text.replace('"hidden_size": 72', '"hidden_size": 73'), "its checksum"),
        (
            lambda text: text.replace('"format_version": 1', '"format_version": 2'),
            "version 2; this",
        ),
    ],
)
def test_a_manifest_that_cannot_be_read_is_left_alone(edit, message, checkpoint, text, copy):
    (copy / "capture.json").write_text(edit((copy / "capture.json").read_text()))
    before = contents(copy)
    assert message in tokenshard("kld", checkpoint, "--reference", copy).err
    assert message in capture(checkpoint, text, copy).err
    assert contents(copy) == before


def test_a_folder_that_holds_something_else_is_left_alone(
    checkpoint, int8, text, reference, copy, tmp_path
):
    (other := tmp_path / "other.txt").write_text(TEXT + ".")
    refusals = {
        "and no capture": capture(checkpoint, text, tmp_path),
        "another text": capture(checkpoint, other, copy),
        "other weights": capture(int8, text, copy),
        "its context is 96, not 64": capture(checkpoint, text, copy, "--context=64"),
    }
    with Writer(copy, read_manifest(copy)):
        refusals["another capture is writing"] = capture(checkpoint, text, copy)
    for message, run in refusals.items():
        assert run.status == 2
        assert message in run.err
    assert capture(checkpoint, text, copy, on_launch=pytest.fail).status == 0
    assert contents(copy) == contents(reference)
    assert {*tmp_path.iterdir()} == {copy, other}


def test_each_json_line_is_cut_into_its_own_windows(checkpoint, tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    lines = [{"prompt": "the tea"}, {"text": "the sea"}, {"messages": chat}, [7], list(range(100))]
    (tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, lines)), encoding="utf-16")
    run = capture(checkpoint, tmp_path / "in.jsonl", tmp_path / "capture")
    assert f"too short to score: {tmp_path / 'in.jsonl'} line 7\n" in run.err
    texts = "the tea", "the sea", "<s>user: hi</s><s>assistant:"
    expected = [*map(tiny_tokenizer().encode, texts), list(range(96)), list(range(96, 100))]
    assert [window.token_ids.tolist() for window in Capture(tmp_path / "capture")] == expected


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", "", "is empty"),
        (b"\xef\xbb\xbf \r\n\r\n", "", "is empty"),
        (b"x", "", "too short"),
        (b"caf\xe9 au lait", "", "not valid UTF-8"),
        (b'[1, 2]\n{"prompt": ', "--jsonl", "line 2: not valid JSON"),
        (b'{"promt": "a b"}', "--jsonl", "line 1: unknown or unsupported field 'promt'"),
        (b"[1, 283]", "--jsonl", "line 1 holds id 283"),
        (b"x" * 600, "--context=600", "max_model_len is 512"),
        (b"a b", "--top-k=5", "use --teacher-top-k"),
        (b"a b", "--teacher-top-k=284", "the model has 283 ids"),
        (b"a b", "--no-hidden-states", "nothing to store"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    content, flags, message, checkpoint, tmp_path
):
    (tmp_path / "text").write_bytes(content)
    run = capture(checkpoint, tmp_path / "text", tmp_path / "capture", *flags.split())
    assert run.status == 2
    assert message in run.err
    assert not (tmp_path / "capture").exists()


def test_teacher_scores_match_transformers(checkpoint, text, reference, tmp_path):
    flags = "--teacher-top-k=7", "--no-hidden-states", "--tensor-parallel-size=2"
    assert capture(checkpoint, text, tmp_path, *flags).status == 0
    expected = zip(WINDOWS, float64_logits(checkpoint), strict=True)
    for scores, (ids, logits) in zip(read_teacher_scores(tmp_path), expected, strict=True):
        logprobs = logits[:-1].log_softmax(1).float()
        best = logprobs.topk(7)
        assert scores.token_ids.tolist() == ids
        assert torch.equal(scores.top_token_ids, best.indices)
        true = logprobs.gather(1, scores.token_ids[1:, None])[:, 0]
        got = scores.top_logprobs, scores.logprobs, scores.leftover_mass
        torch.testing.assert_close(
            got, (best.values, true, 1 - best.values.exp().sum(1)), atol=1e-4, rtol=0
        )
    assert sum(map(len, contents(tmp_path).values())) < 100 * len(IDS)
    assert "--no-hidden-states" in tokenshard("kld", checkpoint, "--reference", tmp_path).err
    with pytest.raises(CaptureError, match="without --teacher-top-k"):
        read_teacher_scores(reference)
