"""Memory follows from the window, and not from the file's length or the reply's spelling."""

import gc
import io
import json
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import VOCAB
from tokenshard import CompletionOutput, RequestOutput, SamplingMask, SamplingParams
from tokenshard.cli.batch import Result, run_batch
from tokenshard.cli.reply_files import ReplyFile, write_reply
from tokenshard.cli.request_files import Entry, read_entries


def entries_of(row, count):
    return read_entries(io.BytesIO((json.dumps(row) + "\n").encode() * count))


def wait_until_idle(engine):
    """As behind a slow reader of the output, the engine finishes all that it was given."""
    while (stats := engine.stats()).running or stats.waiting:
        time.sleep(0.001)


@pytest.mark.parametrize("n", [1, 64])
def test_a_long_file_is_read_only_a_little_ahead(driver, n):
    entries = entries_of({"token_ids": [4]}, 5000)
    next(run_batch(driver.engine, entries, {"max_tokens": 1, "n": n}))
    assert next(entries).place == f"line {4 * driver.config.max_num_seqs // n + 2}"
    wait_until_idle(driver.engine)


@pytest.mark.parametrize(
    ("params", "row_bytes"),
    [
        ({"return_sample_logits": True}, 4 * VOCAB),
        ({"logprobs": 100}, 12 * 100),
        ({"return_sampling_mask": True, "top_p": 0.99}, VOCAB // 8),
    ],
)
def test_the_window_counts_logits_scores_and_masks(driver, params, row_bytes):
    entries = entries_of({"token_ids": [4]}, 100)
    results = run_batch(driver.engine, entries, params | {"max_tokens": 100}, 5 * 100 * row_bytes)
    next(results)
    assert 3 <= int(next(entries).place.split()[1]) <= 7
    wait_until_idle(driver.engine)


def test_results_are_freed_once_they_are_written(driver):
    """The garbage collector is off, since it counts objects and would come too late for arrays."""
    row = {"token_ids": list(range(4, 204)), "sampling_params": {"return_prompt_logits": True}}
    size, held = 199 * 4 * VOCAB, []
    next(run_batch(driver.engine, entries_of(row, 1), {"max_tokens": 1}))
    gc.disable()
    tracemalloc.start()
    try:
        for _ in run_batch(driver.engine, entries_of(row, 40), {"max_tokens": 1}, 4 * size):
            wait_until_idle(driver.engine)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert len(held) == 40
    assert max(held) < 12 * size


def test_wide_masks_are_written_a_token_at_a_time():
    tokens, words = 50, 500
    sizes, packed = np.full(tokens, 32 * words, np.int32), np.full((tokens, words), -1, np.int32)
    mask = SamplingMask(sizes=sizes, words=packed, is_bitmap=True)
    choice = CompletionOutput(index=0, seed=0, token_ids=[4] * tokens, text="", sampling_mask=mask)
    result = Result(RequestOutput(request_id="", outputs=[choice], finished=True), SamplingParams())
    with ReplyFile(Path("/dev/null")) as file:
        tracemalloc.start()
        write_reply(file, Entry("line 1", "a", None, ""), result, "")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4 * sizes.sum()  # As Python lists, an id takes 40 bytes.
