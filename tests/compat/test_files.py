"""Files that the two commits released as 0.1.0 wrote, from the config and requests beside them.

Those of 07918fa are in released/, with the checkpoint and text that both used, and those of 45eb94a
in released/45eb94a/. Never write them again: they stand for the files that users keep. They come
from an AVX-512 and an AVX2 processor, so numbers computed here are compared within rounding.
"""

import base64
import io
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tokenizers.processors import TemplateProcessing

from tests import ranks
from tests.capture.commands import contents, kld, tokenshard
from tests.checkpoints import tiny_tokenizer
from tokenshard import GenerateReply, __version__, decode
from tokenshard.capture import identity
from tokenshard.capture.manifest import ARITHMETIC_REVISIONS, checksum
from tokenshard.capture.reader import read_manifest
from tokenshard.driver.startup.settings import prepare
from tokenshard.training import read_teacher_scores
from tokenshard.workers.devices import platform_name

RELEASED = Path(__file__).with_name("released")
MODEL = RELEASED / "model"
FIRST, SECOND = RELEASED, RELEASED / "45eb94a"
PLATFORM = platform_name(torch.device("cpu"), torch.float32)
ARRAYS = "prompt_logits", "sample_logits", "prompt_token_id_logprobs"

each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=["07918fa", "45eb94a"])


def generate(release, output, *flags):
    sampling = "--seed=1", "--max-tokens=3", "--ignore-eos"
    files = f"--input={release / 'requests.jsonl'}", f"--output={output}"
    config = f"--config={release / 'config.toml'}"
    return tokenshard("generate", MODEL, config, *files, *sampling, *flags)


def capture(release, folder):
    recipe = "--context=16", "--generate=3", "--ignore-eos", "--teacher-top-k=2"
    files = f"--text={RELEASED / 'text.txt'}", f"--output={folder}", "--shard-tokens=30"
    config = f"--config={release / 'config.toml'}"
    return tokenshard("capture", MODEL, config, *files, *recipe)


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


def from_npy(text):
    return np.load(io.BytesIO(base64.b64decode(text))).tolist()


def assert_holds(new, old, name=""):
    """`new` has every field of `old`, with the same value up to rounding."""
    if name in ("fingerprint", "format_version"):
        return
    if name == "sampling_settings" and old is None:  # Release 0.1.0 did not write this field.
        return
    if hasattr(old, "tolist"):  # An array, or masks, however they are packed.
        new, old = new.tolist(), old.tolist()
    elif isinstance(old, msgspec.Struct):
        new, old = map(msgspec.structs.asdict, (new, old))
    elif name in ARRAYS and old:
        new, old = map(from_npy, (new, old))
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, key)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == (pytest.approx(old, abs=1e-4) if isinstance(old, float) else old), name


def copied_to_this_processor(stored, tmp_path):
    """A capture is continued only on the processor that began it. Ranks on threads name none."""
    folder = shutil.copytree(stored, tmp_path / "capture")
    edit_manifest(folder, lambda fields: fields["numerics"].update(platform=""))
    return folder


def edit_manifest(folder, edit):
    fields = json.loads((folder / "capture.json").read_text())
    del fields["sha256"]
    edit(fields)
    (folder / "capture.json").write_text(json.dumps(fields | {"sha256": checksum(fields)}))


def assert_is_the_whole_capture(folder, release):
    assert contents(folder).keys() == contents(release / "capture").keys()
    for stored in (release / "capture").glob("*.safetensors"):
        assert_holds(load_file(folder / stored.name), load_file(stored))
    assert len(list(read_teacher_scores(folder))) == 4


def assert_scores_are(scores, entries):
    assert scores.token_ids.tolist() == [entry["token_id"] for entry in entries]
    assert scores.logprobs.tolist() == [entry["logprob"] for entry in entries]
    assert scores.ranks.tolist() == [entry["rank"] for entry in entries]
    for ids, values, entry in zip(scores.top_token_ids, scores.top_logprobs, entries, strict=True):
        listed = zip(ids[ids >= 0].tolist(), values[ids >= 0].clip(min=-9999).tolist(), strict=True)
        assert list(listed) == [(top["token_id"], top["logprob"]) for top in entry["top_logprobs"]]


@each_release
def test_messagepack_replies_open_and_say_what_the_json_ones_do(release):
    stored = replies(release / "replies.msgpack"), replies(release / "replies.jsonl")
    assert [bool(reply.error) for reply in stored[0]] == [False, False, True, False, False]
    assert msgspec.to_builtins(stored[0][2].error) == stored[1][2]["error"]
    for reply, text in zip(*stored, strict=True):
        assert (reply.request_id, reply.fingerprint) == (text["request_id"], text["fingerprint"])
        for choice, spelled in zip(reply.choices or (), text.get("choices", ()), strict=True):
            assert (choice.token_ids, choice.text) == (spelled["token_ids"], spelled["text"])
            assert choice.sampling_mask.tolist() == spelled["sampling_mask"]
            assert choice.sampling_logprobs.tolist() == spelled["sampling_logprobs"]
            if spelled["logprobs"]:
                assert_scores_are(choice.logprobs, spelled["logprobs"]["content"])
    reply, text = stored[0][-1], stored[1][-1]
    assert reply.prompt_logits.tolist() == from_npy(text["prompt_logits"])
    assert reply.choices[0].sample_logits.tolist() == from_npy(text["choices"][0]["sample_logits"])


def test_the_stored_masks_are_of_every_kind():
    kinds = {
        (reply.format_version, mask.is_bitmap, bool(size > mask.width))
        for release in (FIRST, SECOND)
        for reply in replies(release / "replies.msgpack")
        for mask in (choice.sampling_mask for choice in reply.choices or ())
        for size in mask.sizes
    }
    # Version 1 pads ids or bitmaps. Version 2 keeps a wide mask as a bitmap, a narrow one as ids.
    assert kinds >= {(1, False, False), (1, True, True), (2, True, True), (2, True, False)}


@each_release
@pytest.mark.parametrize("kept", [0, 1, 3, 5])
@pytest.mark.parametrize("name", ["replies.jsonl", "replies.msgpack"])
def test_a_torn_reply_file_resumes_to_the_released_replies(release, name, kept, tmp_path):
    stored, output = split(release / name), tmp_path / name
    output.write_bytes(b"".join(stored[:kept]) + b"".join(stored[kept:])[:50])
    run = generate(release, output, "--resume")
    assert "5 done, 1 failed" in run.err
    assert split(output)[:kept] == stored[:kept]
    assert_holds(replies(output), replies(release / name))
    for reply in replies(output)[kept:]:
        if name.endswith("jsonl"):
            assert reply["format_version"] == 1
        else:
            assert reply.format_version == 2
    whole = output.read_bytes()
    assert "5 done" in generate(release, output, "--resume").err and output.read_bytes() == whole


def test_a_run_that_filled_its_disk_resumes_with_its_settings_checked(tmp_path):
    output = Path(shutil.copy(SECOND / "unfinished.jsonl", tmp_path))
    refused = generate(SECOND, output, "--resume", "--max-logprobs=21")
    assert (refused.status, "max_logprobs" in refused.err) == (2, True)

    run = generate(SECOND, output, "--resume")
    assert "5 done, 1 failed" in run.err and "taken to be unchanged" not in run.err
    assert split(output)[:2] == split(SECOND / "unfinished.jsonl")[:2]
    new, old = replies(output), replies(SECOND / "replies.jsonl")
    assert_holds(new, old)
    assert [reply["fingerprint"] for reply in new] == [reply["fingerprint"] for reply in old]


@each_release
def test_a_reply_file_still_refuses_other_flags(release, tmp_path):
    output = shutil.copy(release / "replies.jsonl", tmp_path)
    run = generate(release, output, "--resume", "--top-k=7")
    assert (run.status, "cannot resume" in run.err) == (2, True)


def stored_fingerprints():
    """A line of the first release changes the checkpoint's config; the others replace it."""
    own = json.loads((MODEL / "config.json").read_text())
    for release, base in (FIRST, own), (SECOND, {}):
        for stored in map(json.loads, split(release / "fingerprints.jsonl")):
            config = base | stored["config"]
            yield pytest.param(config, stored["fingerprint"], id=config["model_type"])


@pytest.mark.parametrize(("config", "fingerprint"), list(stored_fingerprints()))
def test_a_checkpoint_keeps_its_fingerprint(config, fingerprint, tmp_path):
    """With another fingerprint, no stored capture or reply file of it could be resumed."""
    model = shutil.copytree(MODEL, tmp_path / "model")
    (model / "config.json").write_text(json.dumps(config))
    assert identity.of_model(prepare({"model": str(model)})).fingerprint == fingerprint


@each_release
def test_a_capture_opens(release, tmp_path):
    folder = release / "capture"
    teacher = list(read_teacher_scores(folder))
    text = [token for scores in teacher for token in scores.token_ids[: scores.text_length]]
    assert tiny_tokenizer().decode(text) == (RELEASED / "text.txt").read_text()
    report = kld(MODEL, f"--config={release / 'config.toml'}", "--reference", folder)
    assert (report["tokens"], report["same_top_token"]) == (57, 1)
    assert report["max_kld"] < 1e-6
    assert tokenshard("export", folder, "--logits", tmp_path / "a.npy").status == 0
    assert np.load(tmp_path / "a.npy").shape == (57, 283)


@each_release
def test_a_finished_capture_is_recognised_and_left_alone(release, tmp_path):
    folder = shutil.copytree(release / "capture", tmp_path / "capture")
    run = capture(release, folder)
    assert run.status == 0, run.err
    assert contents(folder) == contents(release / "capture")


@each_release
@pytest.mark.parametrize("lost", ["the end", "head.safetensors", "shard-00000.safetensors"])
def test_a_capture_is_resumed_and_repaired(release, lost, tmp_path):
    folder = copied_to_this_processor(release / "capture", tmp_path)
    if lost == "the end":
        edit_manifest(folder, lambda fields: fields["shards"].pop())
        (folder / "shard-00001.safetensors").unlink()
    else:
        (folder / lost).write_bytes(b"damaged")
    run = capture(release, folder)
    assert run.status == 0, run.err
    assert_is_the_whole_capture(folder, release)


def test_a_capture_whose_process_was_killed_is_resumed(tmp_path):
    stored = SECOND / "unfinished-capture"
    folder = copied_to_this_processor(stored, tmp_path)
    run = capture(SECOND, folder)
    assert run.status == 0 and "already holds 2 of the 4 windows" in run.err, run.err
    first = "shard-00000.safetensors"
    assert contents(folder)[first] == contents(stored)[first]
    assert_is_the_whole_capture(folder, SECOND)


def test_a_capture_of_lines_is_resumed_with_the_windows_that_it_began_with(tmp_path):
    """The stored run cut a chat, gave BOS once, and dropped a column and parts of messages."""
    stored = SECOND / "unfinished-lines"
    folder = copied_to_this_processor(stored / "capture", tmp_path)
    model = shutil.copytree(MODEL, tmp_path / "model")
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.save_pretrained(model)
    flags = "--text", stored / "lines.jsonl", "--teacher-top-k=1", "--no-hidden-states"
    run = tokenshard("capture", model, *flags, "--output", folder)
    assert run.status == 0 and "already holds 1 of the 5 windows" in run.err, run.err
    assert read_manifest(folder).text == read_manifest(stored / "capture").text
    assert len(list(read_teacher_scores(folder))) == 5
    assert tokenshard("capture", model, *flags, "--output", tmp_path / "new").status == 2


def test_a_capture_that_opened_a_turn_after_each_chat_is_resumed_so(tmp_path):
    stored = FIRST / "unfinished-chats"
    folder = copied_to_this_processor(stored / "capture", tmp_path)
    flags = "--text", stored / "chats.jsonl", "--teacher-top-k=1", "--no-hidden-states"
    run = tokenshard("capture", MODEL, *flags, "--output", folder)
    assert run.status == 0 and "already holds 1 of the 2 windows" in run.err, run.err
    texts = [tiny_tokenizer().decode(scores.token_ids) for scores in read_teacher_scores(folder)]
    assert [text.endswith("</s><s>assistant:") for text in texts] == [True, True]


def test_a_released_capture_is_compared_without_a_warning_of_rounding(tmp_path):
    folder = copied_to_this_processor(FIRST / "capture", tmp_path)
    assert not kld(MODEL, "--reference", folder)["includes_rounding"]


def test_a_capture_of_other_arithmetic_opens_with_a_warning_and_is_not_continued(tmp_path):
    later = ARITHMETIC_REVISIONS["cpu"] + 1
    folder = copied_to_this_processor(FIRST / "capture", tmp_path)
    edit_manifest(folder, lambda fields: fields["numerics"].update(revision=later))
    assert kld(MODEL, "--reference", folder)["includes_rounding"]

    (folder / "head.safetensors").unlink()
    before = contents(folder)
    run = capture(FIRST, folder)
    assert run.status == 2 and f"revision {later}, not" in run.err
    assert contents(folder) == before


@pytest.fixture
def on_a_gpu(monkeypatch):
    """The ranks compute on the CPU, but tell the driver that they are on a GPU."""
    monkeypatch.setitem(ranks.ANYWHERE, "device", "cuda:0")


@pytest.mark.usefixtures("on_a_gpu")
@each_release
def test_a_released_capture_is_not_continued_on_a_gpu(release, tmp_path):
    folder = copied_to_this_processor(release / "capture", tmp_path)
    assert kld(MODEL, "--reference", folder)["includes_rounding"]

    (folder / "head.safetensors").unlink()
    before = contents(folder)
    run = capture(release, folder)
    assert run.status == 2 and "revision 1, not" in run.err and "revision 2" in run.err
    assert contents(folder) == before


@pytest.mark.usefixtures("on_a_gpu")
@each_release
def test_a_released_reply_file_is_not_continued_on_a_gpu(release, tmp_path, monkeypatch):
    output = Path(shutil.copy(release / "replies.jsonl", tmp_path))
    if release is SECOND:  # Its fingerprints name the device, so the CPU's file would not do.
        with monkeypatch.context() as as_released:
            as_released.setitem(ARITHMETIC_REVISIONS, "cuda", 1)
            assert "5 done" in generate(release, output, "--overwrite").err
    output.write_bytes(before := b"".join(split(output)[:2]))
    run = generate(release, output, "--resume")
    assert run.status == 2 and "the release's arithmetic" in run.err
    assert output.read_bytes() == before

    assert "5 done" in generate(release, output, "--overwrite").err
    output.write_bytes(b"".join(split(output)[:2]))
    assert "5 done" in generate(release, output, "--resume").err


@pytest.mark.parametrize(("raised", "warns"), [(0, False), (1, True)])
def test_logits_exported_under_other_arithmetic_come_with_a_warning(raised, warns, tmp_path):
    folder = shutil.copytree(FIRST / "capture", tmp_path / "capture")
    numerics = {"platform": PLATFORM, "revision": ARITHMETIC_REVISIONS["cpu"] + raised}
    edit_manifest(folder, lambda fields: fields["numerics"].update(numerics))
    run = tokenshard("export", folder, "--logits", tmp_path / "a.npy")
    assert (run.status, "last bits" in run.err) == (0, warns)


def test_the_arithmetic_keeps_its_revision_only_while_it_keeps_its_bits(tmp_path):
    stored = read_manifest(SECOND / "capture")
    if stored.numerics.platform != PLATFORM:
        pytest.skip(f"the stored bits are those of {stored.numerics.platform}")
    assert capture(SECOND, tmp_path).status == 0
    made = read_manifest(tmp_path)
    assert made.numerics.release == __version__
    assert made.shards == stored.shards or made.numerics.revision > stored.numerics.revision
