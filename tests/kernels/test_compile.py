"""Every Triton kernel compiles for real GPUs, with real models' shapes. No GPU is needed.

TOKENSHARD_COMPILE_SWEEP=1 replaces the sample with every model, architecture and TP size.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.kernels.launches import MODELS

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}  # the most one program may have
TENSOR_OP = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}

SAMPLE = [
    (80, "Llama-3-8B", "float16", 1),
    (90, "Qwen3-32B", "bfloat16", 8),
    (100, "Qwen3-32B", "bfloat16", 2),
]
SWEEP = [(arch, model, "bfloat16", *range(1, 9)) for arch in TENSOR_OP for model in MODELS]
TARGETS = SWEEP if os.environ.get("TOKENSHARD_COMPILE_SWEEP") else SAMPLE

pytestmark = [
    pytest.mark.parametrize("target", TARGETS, ids=lambda target: "-".join(map(str, target[:3]))),
    pytest.mark.timeout(3600 if TARGETS is SWEEP else 600),
]


def compile_for(target):
    return subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_report", *map(str, target)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def reports():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(TARGETS, pool.map(compile_for, TARGETS), strict=True))


@pytest.fixture
def binaries(reports, target):
    report = reports[target]
    assert report.returncode == 0, report.stderr
    assert report.stdout
    return [json.loads(line) for line in report.stdout.splitlines()]


def test_kernels_fit_in_shared_memory(binaries, target):
    assert [binary for binary in binaries if binary["shared"] > SHARED_MEMORY[target[0]]] == []


def test_kernels_spill_no_registers(binaries):
    assert [binary for binary in binaries if binary["spilled"]] == []


def test_no_step_compiles_anything_that_the_first_did_not(binaries):
    assert [binary for binary in binaries if binary["late"]] == []


def test_every_tiling_uses_one_kind_of_tensor_core_instruction(binaries, target):
    """Two kinds might round differently, and then the batch size would change the bits."""
    for kernel in ("_multiply", "_attend"):
        used = {tuple(binary["tensor_ops"]) for binary in binaries if binary["kernel"] == kernel}
        assert used == {(TENSOR_OP[target[0]],)}
