"""Decoding from graphs. On the CPU, a graph is the padded step itself, run again."""

import weakref

import pytest

from tests.gpu.engines import assert_same_as_alone, inline_driver
from tokenshard.workers import graphs


class Replay:
    def __init__(self, work):
        self.work, self.runs = work, 0

    def __call__(self):
        self.runs += 1
        self.work()


@pytest.fixture
def held(monkeypatch):
    """The graphs that an engine holds."""
    replays, recorder_for = weakref.WeakSet(), graphs.recorder_for

    def watched(config, device):
        record = recorder_for(config, device) or iter

        def record_and_watch(works):
            made = [Replay(work) for work in record(works)]
            replays.update(made)
            return made

        return None if config.enforce_eager else record_and_watch

    monkeypatch.setattr(graphs, "recorder_for", watched)
    return replays


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_speculative_tokens": 3},
        {"max_num_batched_tokens": 23, "max_num_seqs": 7, "async_scheduling": False},
    ],
    ids=["decode", "drafts", "chunks"],
)
def test_batches_and_padding_change_no_bit(model, device, held, settings):
    with inline_driver(model.folder, device, **settings) as driver:
        assert_same_as_alone(driver, model.folder, device, model.longest)
        assert sum(replay.runs > 0 for replay in held) >= 3
    assert not held


def test_padding_leaves_a_full_cache_alone(model, device, held):
    blocks = -(-(model.longest + 11) // 16)  # just enough for the longest request
    with inline_driver(model.folder, device, num_kv_blocks=blocks + 2) as driver:
        assert_same_as_alone(driver, model.folder, device, model.longest)
        assert any(replay.runs for replay in held)


def test_new_weights_get_new_graphs(model, device, held):
    with inline_driver(model.folder, device) as driver:
        before = weakref.WeakSet(held)
        assert before
        driver.update_weights(model.retrained, version="default")
        assert not before
        assert_same_as_alone(driver, model.retrained, device, model.longest)
        assert any(replay.runs for replay in held)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("first", ["weights", "kv_cache"])
def test_graphs_go_with_sleep_and_return_once_all_is_awake(model, device, held, level, first):
    with inline_driver(model.folder, device) as driver:
        driver.sleep(level)
        assert not held
        driver.wake_up([first])
        assert not held
        driver.wake_up()
        assert_same_as_alone(driver, model.folder, device, model.longest)
        assert any(replay.runs for replay in held)
