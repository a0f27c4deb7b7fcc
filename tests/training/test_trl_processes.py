"""Real TRL in two processes, over gloo."""

import contextlib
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
@pytest.mark.parametrize(
    ("run", "mode"),
    [(run, mode) for run in ("ddp", "fsdp") for mode in ("colocate", "server")]
    + [("tensor parallel", "colocate")],
)
def test_two_processes_train_on_policy(tmp_path, run, mode):
    checkpoint = tool_checkpoint(tmp_path / "model")
    command = ["-m", "tests.training.trl_processes", checkpoint, str(tmp_path), run]
    with contextlib.ExitStack() as stack:
        if mode == "server":
            settings = {"dtype": "bfloat16", "enable_lora": True} if run == "fsdp" else {}
            engine = stack.enter_context(start_engine(checkpoint, **settings))
            command.append(str(stack.enter_context(serving_a_trainer(engine)).base_url))
        subprocess.run(
            [sys.executable, "-m", *TORCHRUN, *ON_LOOPBACK, *command],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RAY_ADDRESS": "local"},
            timeout=600,
            check=True,
        )
