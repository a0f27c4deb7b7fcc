"""The recorded forward pass: CUDA graphs on a GPU, and tables of operations on the CPU."""

import weakref

import pytest
import torch
from msgspec.structs import replace

from tests.compare import assert_same
from tests.cuda.replays import padded, run_again
from tests.families import CAUSAL
from tests.gpu.engines import assert_same_as_alone, inline_driver
from tokenshard import SamplingParams
from tokenshard.kernels import kernels_for


class Replay:
    def __init__(self, replay):
        self.replay, self.sizes = replay, set()

    def __call__(self, rows):
        self.sizes.add(rows)
        return self.replay(rows)


@pytest.fixture(params=["as the device records", "padded"])
def held(request, device, monkeypatch):
    """The recordings that an engine holds. The CPU's are also tried in buckets, as a GPU's are."""
    kernels = kernels_for(torch.device(device))
    replays, record = weakref.WeakSet(), kernels.record
    if request.param == "padded":
        if not kernels.REPLAYS_FEWER_ROWS:
            pytest.skip("the same as the device's own way")
        monkeypatch.setattr(kernels, "REPLAYS_FEWER_ROWS", False)
        monkeypatch.setattr(kernels, "capturer", lambda device: run_again)
        monkeypatch.setattr(kernels, "fused_sampler", lambda *_: None)  # as on a GPU

        def record(works, device, record=record):
            return [padded(replay) for replay in record(works, device)]

    def record_and_watch(works, device):
        made = [Replay(replay) for replay in record(works, device)]
        replays.update(made)
        return made

    monkeypatch.setattr(kernels, "record", record_and_watch)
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
        assert len({rows for replay in held for rows in replay.sizes}) >= 3
    assert not held


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [name for name, row in CAUSAL.items() if not row.slow])
def test_cuda_graphs_that_hold_prompts_have_the_bits_of_eager_steps(tiny_models, name):
    prompts = [list(range(3, 8 + 19 * row)) for row in range(6)]
    params = SamplingParams(seed=1, logprobs=2, ignore_eos=True)
    each = [replace(params, max_tokens=2 + row) for row in range(len(prompts))]

    def results(**settings):
        sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 100, "dtype": "bfloat16"}
        with inline_driver(tiny_models(name).folder, "cuda", **sizes, **settings) as driver:
            return driver.generate(prompts, each)

    assert_same(results(), results(enforce_eager=True))


def test_padding_leaves_a_full_cache_alone(model, device, held):
    blocks = -(-(model.longest + 11) // 16)  # just enough for the longest request
    with inline_driver(model.folder, device, num_kv_blocks=blocks + 2) as driver:
        assert_same_as_alone(driver, model.folder, device, model.longest)
        assert any(replay.sizes for replay in held)


def test_recordings_survive_a_weight_update(model, device, held):
    with inline_driver(model.folder, device) as driver:
        before = weakref.WeakSet(held)
        assert before
        driver.update_weights(model.retrained, version="default")
        assert set(before) == set(held)
        assert_same_as_alone(driver, model.retrained, device, model.longest)
        assert any(replay.sizes for replay in held)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("first", ["weights", "kv_cache"])
def test_recordings_go_with_sleep_and_return_once_all_is_awake(model, device, held, level, first):
    with inline_driver(model.folder, device) as driver:
        driver.sleep(level)
        assert not held
        driver.wake_up([first])
        assert not held
        driver.wake_up()
        assert_same_as_alone(driver, model.folder, device, model.longest)
        assert any(replay.sizes for replay in held)
