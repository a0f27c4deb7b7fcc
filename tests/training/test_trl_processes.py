"""Real TRL in two processes, over gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.harness import start_engine
from tests.training.trl_runs import serving_a_trainer, tool_checkpoint

TORCHRUN = "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
ON_LOOPBACK = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


@pytest.mark.slow
@pytest.mark.parametrize("run", ["ddp", "fsdp"])
def test_two_processes_train_on_policy_in_both_modes(tmp_path, run):
    checkpoint = tool_checkpoint(tmp_path / "model")
    settings = {"dtype": "bfloat16", "enable_lora": True} if run == "fsdp" else {}
    with start_engine(checkpoint, **settings) as engine, serving_a_trainer(engine) as server:
        command = (
            "-m",
            "tests.training.trl_processes",
            checkpoint,
            tmp_path,
            run,
            str(server.base_url),
        )
        subprocess.run(
            [sys.executable, "-m", *TORCHRUN, *ON_LOOPBACK, *command],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RAY_ADDRESS": "local"},
            timeout=600,
            check=True,
        )
