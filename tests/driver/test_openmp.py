import time

import psutil
import torch

from tests.forks import in_new_process
from tests.integration.processes import eventually
from tokenshard import Driver, EngineConfig


def count_teams(checkpoint):
    torch.set_num_threads(2)
    threads = psutil.Process().num_threads
    with Driver(EngineConfig(checkpoint, executor="inline", device="cpu")) as driver:
        driver.generate([[5]])
        at_rest = min(time.sleep(0.1) or threads() for _ in range(10))
        torch.ones(2**20).sum()
        assert threads() == at_rest + 1  # this thread's team, since loading left it none
        driver.generate([[5]])
        eventually(lambda: threads() == at_rest)
    assert torch.get_num_threads() == 2


def test_an_inline_engine_and_its_host_never_keep_two_teams(checkpoint):
    in_new_process(count_teams, checkpoint)  # There, no other test's threads come and go.
