import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.checkpoints import edit_weights
from tokenshard.cli import reply_files

BOTH_KINDS = pytest.mark.parametrize("name", ["out.jsonl", "out.msgpack"])
RESUME = "--output=out", "--resume"


@BOTH_KINDS
def test_resume_finishes_a_file_cut_anywhere(tokenshard, requests, tmp_path, name, monkeypatch):
    monkeypatch.setattr(reply_files, "_READ_BYTES", 200)  # Replies are then read in several parts.
    output = tmp_path / name
    tokenshard(requests, f"--output={name}", "--resume")
    whole = output.read_bytes()
    for size in 2, 9, len(whole) // 2, len(whole) - 1, len(whole):
        output.write_bytes(whole[:size])
        status, _, err = tokenshard(requests, f"--output={name}", "--resume")
        assert (status, output.read_bytes()) == (0, whole)
    assert err.splitlines()[-1].startswith("3 done, 0 failed; 0 tokens")


@BOTH_KINDS
def test_a_file_that_does_not_answer_this_input_is_left_alone(tokenshard, requests, tmp_path, name):
    tokenshard("--prompt=other", f"--output={name}")
    for content in (tmp_path / name).read_bytes(), b"my notes":
        (tmp_path / name).write_bytes(content)
        status, _, err = tokenshard(requests, f"--output={name}", "--resume")
        assert (status, (tmp_path / name).read_bytes()) == (2, content)
        assert "cannot resume" in err


def test_a_flag_that_changes_replies_is_refused_by_name(tokenshard, tmp_path):
    (tmp_path / "in").write_text('{"token_ids": [4], "sampling_params": {"stop": "e"}}')
    same = "--input=in", "--max-model-len=40", "--served-model-name=a", *RESUME
    tokenshard(*same)
    content = (tmp_path / "out").read_bytes()
    for flag, cause in {
        "--top-k=2": "the sampling flags",
        "--served-model-name=b": "the model's name",
        "--return-sampling-mask": "return_sampling_mask",
        "--logprobs-mode=raw_logits": "logprobs_mode",
        "--numerics=fast": "numerics",
        "--kv-cache-dtype=fp8": "kv_cache_dtype",
        "--kv-cache-dtype=bfloat16": "kv_cache_dtype",
        "--quantization=int8": "quantization",
        "--max-model-len=41": "max_model_len",
        "--num-kv-blocks=2": "num_kv_blocks",
        "--max-logprobs=3": "max_logprobs",
    }.items():
        status, _, err = tokenshard(*same, flag)
        assert (status, (tmp_path / "out").read_bytes()) == (2, content), flag
        assert cause in err


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_merge(folder):
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(folder / "tokenizer.json", model=bpe | {"merges": bpe["merges"][:-1]})


def test_a_changed_checkpoint_is_refused_and_a_moved_one_is_not(tokenshard, checkpoint, tmp_path):
    same = "--prompt=a", "--served-model-name=a", *RESUME
    tokenshard(*same)
    edits = [
        ("weights", lambda f: edit_weights(f, lambda t: t["model.norm.weight"][0].neg_())),
        ("config.json", lambda f: edit_json(f / "config.json", rms_norm_eps=0.1)),
        ("EOS", lambda f: edit_json(f / "generation_config.json", eos_token_id=[1, 5])),
        ("tokenizer", drop_a_merge),
        ("chat template", lambda f: (f / "chat_template.jinja").write_text("{{ messages }}")),
        ("1 done", lambda f: None),
    ]
    for number, (cause, edit) in enumerate(edits):
        edit(copy := Path(shutil.copytree(checkpoint, tmp_path / str(number))))
        status, _, err = tokenshard(*same, model=copy)
        assert (status, cause in err) == (0 if cause == "1 done" else 2, True), err


def test_a_changed_extension_is_refused(tokenshard, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "class Scale:\n    def __call__(self, scores, *args): return scores * 2"
    (tmp_path / "scale.py").write_text(source)
    assert tokenshard("--prompt=a", "--logits-processors=scale:Scale", *RESUME).status == 0
    assert "logits_processors" in tokenshard("--prompt=a", "--sampler=scale:Scale", *RESUME).err
    (tmp_path / "scale.py").write_text(source.replace("2", "3"))
    assert "code" in tokenshard("--prompt=a", "--logits-processors=scale:Scale", *RESUME).err


def test_settings_that_change_no_reply_may_differ(tokenshard, requests, tmp_path):
    tokenshard(requests, *RESUME)
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "out").write_bytes(whole[: len(whole) // 2])
    others = (
        "-tp 2 --max-num-seqs=1 --num-kv-blocks=3 --block-size=32 --num-speculative-tokens=2 "
        "--no-async-scheduling --step-timeout=99 --dtype=float32 --device=cpu --max-model-len=512"
    )
    status, _, err = tokenshard(requests, *RESUME, *others.split())
    assert (status, (tmp_path / "out").read_bytes()) == (0, whole), err


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_a_second_run_on_one_output_is_refused(tokenshard, requests, tmp_path, flags):
    (tmp_path / "link").symlink_to("out")
    with reply_files.ReplyFile(tmp_path / "out"):
        (tmp_path / "out").write_text("the first run's")
        status, _, err = tokenshard(requests, "--output=link", *flags)
    assert (status, err) == (2, "error: another run is writing to link\n")
    assert (tmp_path / "out").read_text() == "the first run's"


def test_runs_may_share_a_device(tokenshard):
    with reply_files.ReplyFile(Path("/dev/null")):
        assert tokenshard("--prompt=a", "--output=/dev/null").status == 0
