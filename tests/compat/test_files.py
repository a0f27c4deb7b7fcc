"""The replies, capture and fingerprints in released/ were written by release 0.1.0, from the
checkpoint, config, requests and text beside them.

Never write them again: they stand for the files that users keep. They come from an AVX-512
processor, so numbers that are computed here are compared within rounding.
"""

import base64
import io
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.capture.commands import contents, kld, tokenshard
from tests.checkpoints import tiny_tokenizer
from tokenshard import GenerateReply, decode
from tokenshard.capture import identity, scoring
from tokenshard.capture.reader import read_manifest
from tokenshard.formats import reply_msgpack
from tokenshard.training import read_teacher_scores

RELEASED = Path(__file__).with_name("released")
MODEL, CONFIG = RELEASED / "model", f"--config={RELEASED / 'config.toml'}"
ARRAYS = "prompt_logits", "sample_logits", "prompt_token_id_logprobs"


def generate(output, *flags):
    sampling = "--seed=1", "--max-tokens=3", "--ignore-eos"
    files = f"--input={RELEASED / 'requests.jsonl'}", f"--output={output}"
    return tokenshard("generate", MODEL, CONFIG, *files, *sampling, *flags)


def capture(folder):
    recipe = "--context=16", "--generate=3", "--ignore-eos", "--teacher-top-k=2"
    files = f"--text={RELEASED / 'text.txt'}", f"--output={folder}", "--shard-tokens=30"
    return tokenshard("capture", MODEL, CONFIG, *files, *recipe)


def split(path):
    """A reply file's bytes, reply by reply."""
    if path.suffix == ".jsonl":
        return path.read_bytes().splitlines(keepends=True)
    file, frames = io.BytesIO(path.read_bytes()), []
    while header := file.read(4):
        frames.append(header + file.read(int.from_bytes(header)))
    return frames


def replies(path):
    if path.suffix == ".jsonl":
        return list(map(json.loads, split(path)))
    return [decode(frame[4:], GenerateReply) for frame in split(path)]


def assert_holds(new, old, name=""):
    """`new` has every field of `old`, with the same value up to rounding."""
    if name in ("fingerprint", "format_version"):
        return
    if hasattr(old, "tolist"):  # An array, or masks, however they are packed.
        new, old = new.tolist(), old.tolist()
    elif isinstance(old, msgspec.Struct):
        new, old = map(msgspec.structs.asdict, (new, old))
    elif name in ARRAYS and old:
        new, old = (np.load(io.BytesIO(base64.b64decode(text))).tolist() for text in (new, old))
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, key)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old), name


def test_messagepack_replies_open_and_say_what_the_json_ones_do():
    stored = replies(RELEASED / "replies.msgpack"), replies(RELEASED / "replies.jsonl")
    assert [reply.error and reply.error.code for reply in stored[0]] == [
        None,
        None,
        400,
        None,
        None,
    ]
    for reply, text in zip(*stored, strict=True):
        assert reply.request_id == text["request_id"]
        for choice, spelled in zip(reply.choices or (), text.get("choices", ()), strict=True):
            assert choice.token_ids == spelled["token_ids"]
            assert choice.sampling_mask.tolist() == spelled["sampling_mask"]
            assert choice.sampling_logprobs.tolist() == spelled["sampling_logprobs"]


def test_version_1_is_written_as_the_release_wrote_it():
    path = RELEASED / "replies.msgpack"
    for frame, reply in zip(split(path), replies(path), strict=True):
        written = msgspec.msgpack.decode(b"".join(reply_msgpack.pieces(reply, may_compact=False)))
        for choice in written.get("choices", ()):
            assert choice.pop("routed_experts") is None  # The release skips fields that it lacks.
        assert msgspec.msgpack.encode(written) == frame[4:]


@pytest.mark.parametrize("kept", [0, 1, 3, 5])
@pytest.mark.parametrize("name", ["replies.jsonl", "replies.msgpack"])
def test_a_torn_reply_file_resumes_to_the_released_replies(name, kept, tmp_path):
    stored, output = split(RELEASED / name), tmp_path / name
    output.write_bytes(b"".join(stored[:kept]) + b"".join(stored[kept:])[:50])
    run = generate(output, "--resume")
    assert "5 done, 1 failed" in run.err
    assert split(output)[:kept] == stored[:kept]
    assert_holds(replies(output), replies(RELEASED / name))
    for reply in replies(output)[kept:]:
        if name.endswith("jsonl"):
            assert reply["format_version"] == 1
        else:
            has_bitmaps = any(choice.sampling_mask.is_bitmap for choice in reply.choices or ())
            assert reply.format_version == (2 if has_bitmaps else 1)
    whole = output.read_bytes()
    assert "5 done" in generate(output, "--resume").err and output.read_bytes() == whole


def test_a_reply_file_still_refuses_other_flags(tmp_path):
    output = shutil.copy(RELEASED / "replies.jsonl", tmp_path)
    run = generate(output, "--resume", "--top-k=7")
    assert (run.status, "cannot resume" in run.err) == (2, True)


@pytest.mark.parametrize("line", (RELEASED / "fingerprints.jsonl").read_text().splitlines())
def test_a_checkpoint_keeps_its_fingerprint(line, tmp_path):
    """With another fingerprint, no stored capture of it could be resumed or repaired."""
    stored, model = json.loads(line), shutil.copytree(MODEL, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | stored["config"]
    (model / "config.json").write_text(json.dumps(config))
    prepared = scoring.prepare({"model": str(model)})
    assert identity.of_model(prepared).fingerprint == stored["fingerprint"]


def test_a_capture_opens(tmp_path):
    teacher = list(read_teacher_scores(RELEASED / "capture"))
    text = [token for scores in teacher for token in scores.token_ids[: scores.text_length]]
    assert tiny_tokenizer().decode(text) == (RELEASED / "text.txt").read_text()
    report = kld(MODEL, "--reference", RELEASED / "capture")
    assert (report["tokens"], report["same_top_token"]) == (57, 1)
    assert report["max_kld"] < 1e-6
    assert tokenshard("export", RELEASED / "capture", "--logits", tmp_path / "a.npy").status == 0
    assert np.load(tmp_path / "a.npy").shape == (57, 283)


def test_a_finished_capture_is_recognised_and_left_alone(tmp_path):
    folder = shutil.copytree(RELEASED / "capture", tmp_path / "capture")
    run = capture(folder)
    assert run.status == 0, run.err
    assert contents(folder) == contents(RELEASED / "capture")


@pytest.mark.parametrize("lost", ["the end", "head.safetensors", "shard-00000.safetensors"])
def test_a_capture_is_resumed_and_repaired(lost, tmp_path):
    folder = shutil.copytree(RELEASED / "capture", tmp_path / "capture")
    manifest = read_manifest(folder)
    # A capture is continued only on the processor that began it. Ranks on threads name none.
    manifest.numerics = msgspec.structs.replace(manifest.numerics, platform="")
    if lost == "the end":
        manifest.shards.pop()
        (folder / "shard-00001.safetensors").unlink()
    else:
        (folder / lost).write_bytes(b"damaged")
    (folder / "capture.json").write_text(manifest.to_json())

    run = capture(folder)
    assert run.status == 0, run.err
    for stored in (RELEASED / "capture").glob("*.safetensors"):
        assert_holds(load_file(folder / stored.name), load_file(stored))
    assert len(list(read_teacher_scores(folder))) == 4
