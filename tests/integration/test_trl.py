"""Real TRL, against two replicas that are Ray actors."""

import pytest

from tests.integration.workload import config
from tests.training.trl_runs import assert_trains_on_both_replicas
from tokenshard import Driver


@pytest.mark.slow
def test_three_steps_agree_with_two_replicas(private_ray, checkpoint, tmp_path):
    with Driver(config(checkpoint, "cpu", data_parallel_size=2)) as driver:
        assert_trains_on_both_replicas(driver, tmp_path)
