"""A diffusion model on real actors. `make test` covers the same with ranks on threads."""

import itertools
import os
import signal

import pytest

from tests.compare import assert_same
from tests.diffusion.gemma import CONVERGING, tiny_gemma
from tests.ranks import executor_of, run
from tokenshard import Driver, EngineConfig, SamplingParams
from tokenshard.protocol.plan import RowKind

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_ray")]

PROMPTS = [list(range(10, 50)), [7, 8, 9]]
PARAMS = SamplingParams(seed=4, max_tokens=11, ignore_eos=True, return_sample_logits=True)


def test_a_process_that_is_killed_within_a_canvas_changes_no_bit(tmp_path, monkeypatch):
    gemma, steps = tiny_gemma(tmp_path), itertools.count()
    settings = {"device": "cpu", "diffusion_config": CONVERGING}
    with Driver(EngineConfig(gemma, tensor_parallel_size=2, **settings)) as driver:
        launch = executor_of(driver).launch

        def kill_and_launch(plan):
            if next(steps) == 3:
                assert any(readout.kind is RowKind.CANVAS for readout in plan.readouts)
                os.kill(driver.workers[1].pid, signal.SIGKILL)
            launch(plan)

        monkeypatch.setattr(executor_of(driver), "launch", kill_and_launch)
        results = driver.generate(PROMPTS, PARAMS)
        assert driver.stats().restarts == 1
    assert_same(results, run(gemma, PROMPTS, PARAMS, diffusion_config=CONVERGING))
