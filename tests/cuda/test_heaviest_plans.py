"""Only CUDA workers run these plans, and fake tensors would miss an index out of range."""

import pytest

from tests.gpu import workload
from tests.ranks import threaded_driver
from tokenshard.workers import worker
from tokenshard.workers.warmup import heaviest_plans


@pytest.mark.parametrize(
    "settings",
    [
        {"max_model_len": 32, "max_num_seqs": 2, "max_logprobs": -1},
        {"max_model_len": 32, "num_speculative_tokens": 3, "tensor_parallel_size": 2},
        {"max_num_batched_tokens": 1, "tensor_parallel_size": 3, "max_logprobs": 0},
    ],
)
def test_they_run_in_one_block_and_leave_no_trace(checkpoint, monkeypatch, settings):
    allocate_cache = worker.Worker.allocate_cache

    def measure_first(self, num_blocks):
        self._rehearse(1, heaviest_plans(self._setup))
        allocate_cache(self, num_blocks)

    with threaded_driver(checkpoint) as driver:
        expected = workload.logits(driver)
    monkeypatch.setattr(worker.Worker, "allocate_cache", measure_first)
    with threaded_driver(checkpoint, **{"max_num_seqs": 5} | settings) as driver:
        assert workload.logits(driver).tobytes() == expected.tobytes()
