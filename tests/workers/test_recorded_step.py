import sys

import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import tiny_checkpoint
from tests.compare import assert_same
from tests.ranks import run, threaded_driver
from tokenshard import SamplingParams
from tokenshard.kernels.cpu import table
from tokenshard.workers.forward import Forward
from tokenshard.workers.worker import Worker

PARAMS = SamplingParams(seed=1, max_tokens=4, ignore_eos=True, logprobs=2)


def python_calls_in_a_decode_step(model, monkeypatch):
    counts, launch = [], Worker.launch

    def counted(worker, plan):
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            launch(worker, plan)
        finally:
            sys.setprofile(None)
        counts.append(events.count("call") + events.count("c_call"))

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "launch", counted)
        run(model, [[5, 6, 7]], PARAMS)
    return counts[-1]


def test_the_python_of_a_decode_step_does_not_grow_with_the_layers(
    checkpoint, tmp_path, monkeypatch
):
    deep = tiny_checkpoint(tmp_path, num_hidden_layers=30)
    calls = [python_calls_in_a_decode_step(model, monkeypatch) for model in (checkpoint, deep)]
    assert 0 < calls[0] == calls[1]


@pytest.mark.parametrize(
    ("dtype", "recordings"), [(torch.bfloat16, 1), (torch.float32, 2)], ids=["same", "wider"]
)
def test_an_update_is_recorded_again_only_if_it_changes_the_dtype(
    tmp_path, monkeypatch, dtype, recordings
):
    old = tiny_checkpoint(tmp_path / "old", dtype=torch.bfloat16)
    new = tiny_checkpoint(tmp_path / "new", seed=1, dtype=dtype)
    expected, made, record = run(new, [[5, 6, 7]], PARAMS), [], Forward._work
    monkeypatch.setattr(Forward, "_work", lambda *args: made.append(args) or record(*args))
    with threaded_driver(old) as driver:
        driver.update_weights(new, version="default")
        assert_same(driver.generate([[5, 6, 7]], PARAMS), expected)
    assert len(made) == recordings


@pytest.mark.parametrize("eager", [False, True], ids=["recorded", "eager"])
def test_the_last_layer_finishes_only_the_rows_that_are_read(checkpoint, monkeypatch, eager):
    prompts, counts, run_table = [list(range(5, 25)), list(range(30, 45))], [], table.run
    scored = SamplingParams(max_tokens=1, temperature=0, logprobs=2, prompt_logprobs=0)
    expected = run(checkpoint, prompts, scored)

    def counted(operations, parts, rows):
        counts.append(rows)
        run_table(operations, parts, rows)

    def watched(*arguments, forward=Forward.__call__, **options):
        with monkeypatch.context() as patch:
            patch.setattr(table, "run", counted)
            return forward(*arguments, **options)

    with threaded_driver(checkpoint, enforce_eager=eager) as driver:
        monkeypatch.setattr(Forward, "__call__", watched)
        results = driver.generate(prompts, [replace(scored, prompt_logprobs=None), scored])
    # The first prompt is read at its last row, and the second at all of its 15.
    assert (counts[0], min(counts)) == (35, 16)
    assert_same(results[0].outputs[0].logprobs, expected[0].outputs[0].logprobs)
    assert_same(results[1].prompt_logprobs, expected[1].prompt_logprobs)
