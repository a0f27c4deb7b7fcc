"""No command loses what a file holds, and both that write replies do so in the same way."""

import json
import resource
from pathlib import Path

import pytest

from tests.capture.commands import tokenshard
from tests.checkpoints import VOCAB
from tokenshard.cli import reply_files
from tokenshard.cli.result_files import ResultFile

PROMPTS = ["the tea", "a sea", "in the", "on a"]


@pytest.fixture(params=["generate", "run-batch"])
def run(request, checkpoint, tmp_path, monkeypatch):
    """Runs the command on these prompts, with the file `out` as its output."""
    monkeypatch.chdir(tmp_path)

    def row(prompt, params):
        if request.param == "generate":
            return {"request_id": prompt, "prompt": prompt, "sampling_params": params}
        return {"custom_id": prompt, "url": "/v1/completions", "body": {"prompt": prompt, **params}}

    def run(*flags, prompts=PROMPTS, params=None, output="out", model=checkpoint, **hooks):
        params = {"max_tokens": 3, "ignore_eos": True, "logprobs": 1} | (params or {})
        Path("in").write_text("".join(json.dumps(row(p, params)) + "\n" for p in prompts))
        files = "--input", "in", "--output", output
        if request.param == "run-batch":
            files = "-i", "in", "-o", output
        engine = "--seed=1", "--num-kv-blocks=64"
        return tokenshard(request.param, model, *files, *engine, *flags, **hooks)

    return run


def choices():
    rows = map(json.loads, Path("out").read_text().splitlines())
    return [(row["response"]["body"] if "response" in row else row)["choices"] for row in rows]


def test_only_overwrite_replaces_what_a_file_holds(run):
    Path("out").touch()
    assert run().status == 0
    first = Path("out").read_bytes()
    for flags, prompts, cause in [
        ((), [], "out already exists and is not empty; give --overwrite"),
        ((), PROMPTS, "--resume continues"),
        (("--resume",), [], "the input ends before it"),
        (("--resume",), PROMPTS[::-1], "but the input has 'on a' there"),
        (("--resume", "--return-sampling-mask"), PROMPTS, "return_sampling_mask"),
        (("--resume", "--overwrite"), PROMPTS, "not both"),
        (("--overwrite", "--max-model-len=9999"), PROMPTS, "max_model_len"),
    ]:
        refused = run(*flags, prompts=prompts)
        assert (refused.status, Path("out").read_bytes()) == (2, first), flags
        assert cause in refused.err
    assert "would overwrite the input" in run("--overwrite", output="./in").err
    assert run("--overwrite", prompts=["one"]).status == 0
    assert len(choices()) == 1


def test_a_new_file_is_locked_from_the_start_and_only_a_run_that_began_leaves_it(run):
    with ResultFile(Path("out"), None, ""):
        assert run("--overwrite").err == "error: another run is writing to out\n"
    assert run(model="./nowhere").status == 2
    assert not Path("out").exists()
    assert (run(prompts=[]).status, Path("out").read_bytes()) == (0, b"")


def test_a_failed_write_says_how_to_resume_and_that_gives_the_same_replies(run, monkeypatch):
    run()
    expected, lines = choices(), Path("out").read_bytes().splitlines(keepends=True)
    unlimited, room = resource.getrlimit(resource.RLIMIT_FSIZE), len(lines[0] + lines[1]) + 250

    def with_little_room(method):
        def limited(*args):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited[1]))
            try:
                return method(*args)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

        return limited

    with monkeypatch.context() as patch:
        for name in "append", "__exit__":
            patch.setattr(ResultFile, name, with_little_room(getattr(ResultFile, name)))
        failed = run("--overwrite")
    assert (failed.status, Path("out").stat().st_size) == (1, room)
    assert "cannot write out: File too large" in failed.err
    assert "the same command with --resume in place of --overwrite" in failed.err

    monkeypatch.setattr(reply_files, "_READ_BYTES", 240)  # Only a reply's first fields are read.
    joins = []
    resumed = run("--resume", on_launch=lambda plan: joins.extend(plan.joins))
    assert (resumed.status, len(joins), choices()) == (0, 2, expected), resumed.err


def test_a_full_device_is_named(run):
    failed = run(output="/dev/full")
    assert failed.status == 1 and "cannot write /dev/full: No space left" in failed.err


def test_a_line_that_a_dead_engine_did_not_answer_is_run_again(run):
    def die(plan):
        raise RuntimeError("the device is gone")

    assert run("--max-restarts=0", on_launch=die).status == 1
    assert (run("--resume").status, len(choices())) == (0, len(PROMPTS))


def test_lines_start_only_while_their_results_fit_the_window(run):
    started, ahead = [], []

    def on_launch(plan):
        started.extend(plan.joins)
        ahead.append(len(started) - Path("out").read_bytes().count(b"\n"))

    params = {"max_tokens": 8, "return_sample_logits": True}
    window = f"--max-pending-bytes={4 * 8 * 4 * VOCAB}"
    prompts = [f"line {number}" for number in range(24)]
    assert run(window, prompts=prompts, params=params, on_launch=on_launch).status == 0
    assert len(started) == 24
    assert 2 <= max(ahead) <= 4


def test_a_file_of_notes_is_not_cut_by_a_resume(run):
    for notes in "my notes", '{"id": 1}\n':
        Path("out").write_text(notes)
        assert ("cannot resume" in run("--resume").err, Path("out").read_text()) == (True, notes)
