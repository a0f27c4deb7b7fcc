"""Engines of one rank, and what the plainest of them makes of the workload."""

import functools

from tests.compare import assert_same
from tests.gpu import workload
from tests.ranks import PLAINEST
from tokenshard import Driver, EngineConfig

SMALL = {"num_kv_blocks": 512, "max_num_seqs": 16, "max_num_batched_tokens": 512}


def inline_driver(folder, device, **settings):
    return Driver(EngineConfig(folder, device=device, executor="inline", **SMALL | settings))


@functools.cache
def alone(folder, device, longest):
    """Each request's result, and `workload.logits`: one sequence at a time, and without graphs."""
    with inline_driver(folder, device, enforce_eager=True, **PLAINEST) as driver:
        return driver.generate(*workload.requests(longest)), workload.logits(driver)


def assert_same_as_alone(driver, folder, device, longest):
    results = driver.generate(*workload.requests(longest))
    assert not [choice for r in results for choice in r.outputs if choice.finish_reason == "error"]
    assert_same(results, alone(folder, device, longest)[0])
