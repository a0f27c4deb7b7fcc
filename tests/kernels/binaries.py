"""Compiles the Triton kernels for a real GPU in another process, and describes the binaries."""

import json
import os
import subprocess
import sys
from pathlib import Path

# The most that one program may have, by architecture.
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
TENSOR_OP = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
HAZARDS = "overwritten_operands", "fused_by_the_assembler"


def run_report(module, *arguments):
    report = subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert report.returncode == 0, report.stderr
    assert report.stdout
    return [json.loads(line) for line in report.stdout.splitlines()]


def faults(binary, arch):
    """What would make this binary give wrong results, or keep it from starting."""
    too_large = ["shared"] if binary["shared"] > SHARED_MEMORY[arch] else []
    return too_large + [hazard for hazard in HAZARDS if binary[hazard]]


def compile_for(target, *kernels):
    """The binaries of (architecture, workloads, dtype, *TP sizes). None may have a fault."""
    binaries = run_report("compile_report", *target, "--kernels", *kernels)
    assert [(faults(b, target[0]), b) for b in binaries if faults(b, target[0])] == []
    return binaries


def of_kernel(binaries, kernel):
    found = [binary for binary in binaries if binary["kernel"] == kernel]
    assert found
    return found
