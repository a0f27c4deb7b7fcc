"""The Triton backend's host code, on fake CUDA tensors: these raise if the host reads them."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.kernels.launches import MODELS, STEPS, Rank
from tests.kernels.workloads import RANKS, SWEPT, declared_kernels
from tokenshard.kernels.cuda import matmul, runtime


def launches_of(monkeypatch, workloads, device):
    """(kernel, grid, arguments) of each launch of a rank in the middle, in all kinds of step."""
    recorded = []
    monkeypatch.setattr(
        runtime, "launch", lambda kernel, grid, *args, **_: recorded.append((kernel, grid, args))
    )
    with FakeTensorMode() if device == "cuda" else nullcontext():
        for name, size in workloads.items():
            rank = RANKS[name](torch.bfloat16, device, size, size // 2)
            for step in STEPS:
                rank.run(step)
    return recorded


def test_every_launch_has_device_tensors_and_a_legal_grid(monkeypatch):
    uneven = {"Qwen3-32B": 3, "Qwen3-30B-A3B": 3}
    for kernel, grid, arguments in launches_of(monkeypatch, SWEPT | uneven, "cuda"):
        devices = {argument.device.type for argument in arguments if torch.is_tensor(argument)}
        assert devices == {"cuda"}, kernel
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), kernel


def test_the_swept_workloads_launch_every_kernel(monkeypatch):
    """A kernel that they missed would escape the checks of its machine code."""
    launched = {kernel for kernel, grid, _ in launches_of(monkeypatch, SWEPT, "meta") if all(grid)}
    declared = declared_kernels()
    assert launched == declared, [kernel.fn.__name__ for kernel in launched ^ declared]


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_every_projection_fills_the_gpu_at_every_row_count(monkeypatch, size):
    monkeypatch.setattr(runtime, "launch", lambda *_, **__: None)
    for _, linear in Rank(MODELS["Llama-3-8B"], torch.bfloat16, "meta", size).linears:
        for rows in range(1, 2049):
            _, grid = matmul.choose_grid(rows, linear.outputs, linear.segments)
            assert math.prod(grid) >= (32 if rows < 64 else 96), (linear.weight.shape, rows)
