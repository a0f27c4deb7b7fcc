"""Compiles the Triton kernels for a real GPU in another process, and describes the binaries."""

import json
import os
import subprocess
import sys
from pathlib import Path

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}  # the most one program may have
TENSOR_OP = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


def compile_for(target):
    report = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_report", *map(str, target)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert report.returncode == 0, report.stderr
    assert report.stdout
    return [json.loads(line) for line in report.stdout.splitlines()]


def of_kernel(binaries, kernel):
    found = [binary for binary in binaries if binary["kernel"] == kernel]
    assert found
    return found
