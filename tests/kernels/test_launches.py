"""The Triton backend's host code, on fake CUDA tensors: these raise if the host reads them."""

import importlib
import inspect
import math
import pkgutil

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.kernels.diffusion_launches import DIFFUSION_MODELS, DiffusionRank
from tests.kernels.expert_launches import MIXTURES, ExpertsRank
from tests.kernels.latent_launches import LATENTS, LatentRank
from tests.kernels.launches import MODELS, STEPS, Rank
from tests.kernels.lora_launches import ADAPTED, LoRARank
from tests.kernels.recurrent_launches import HYBRIDS, RecurrentRank
from tests.kernels.rounding_launches import ROUNDINGS, RoundingRank
from tests.kernels.variant_launches import VARIANTS, VariantRank
from tokenshard.kernels import cuda
from tokenshard.kernels.cuda import matmul, runtime


@pytest.fixture
def launches(monkeypatch):
    """(kernel, grid, arguments) of each launch, for an uneven shard over all kinds of step."""
    recorded = []
    monkeypatch.setattr(
        runtime, "launch", lambda kernel, grid, *args, **_: recorded.append((kernel, grid, args))
    )
    with FakeTensorMode():
        rank = Rank(MODELS["Qwen3-32B"], torch.bfloat16, "cuda", size=3, index=1)
        experts = ExpertsRank(MIXTURES["Qwen3-30B-A3B"], torch.bfloat16, "cuda", size=3, index=1)
        for step in STEPS:
            rank.run(step)
            experts.run(step)
            LoRARank(*ADAPTED.values(), torch.bfloat16, "cuda", size=3).run(step)
            RoundingRank(ROUNDINGS["GLM-5-inputs"], torch.bfloat16, "cuda").run(step)
            RecurrentRank(HYBRIDS["Qwen3.5-35B"], torch.bfloat16, "cuda", size=2).run(step)
            LatentRank(LATENTS["GLM-5"], torch.bfloat16, "cuda", size=8).run(step)
            DiffusionRank(DIFFUSION_MODELS["DiffusionGemma-26B"], torch.bfloat16, "cuda").run(step)
            for calls in VARIANTS.values():
                VariantRank(calls, torch.bfloat16, "cuda", size=2).run(step)
    return recorded


def test_every_launch_has_device_tensors_and_a_legal_grid(launches):
    for kernel, grid, arguments in launches:
        devices = {argument.device.type for argument in arguments if torch.is_tensor(argument)}
        assert devices == {"cuda"}, kernel
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), kernel


def test_these_steps_launch_every_kernel(launches):
    """A kernel that they missed would escape the compile tests too."""
    declared = {
        value
        for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
        if "@runtime.kernel" in source_of(value)
    }
    launched = {kernel for kernel, grid, _ in launches if all(grid)}
    assert launched == declared, [kernel.fn.__name__ for kernel in launched ^ declared]


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_every_projection_fills_the_gpu_at_every_row_count(monkeypatch, size):
    monkeypatch.setattr(runtime, "launch", lambda *_, **__: None)
    for _, linear in Rank(MODELS["Llama-3-8B"], torch.bfloat16, "meta", size).linears:
        for rows in range(1, 2049):
            _, grid = matmul.choose_grid(rows, linear.outputs, linear.segments)
            assert math.prod(grid) >= (32 if rows < 64 else 96), (linear.weight.shape, rows)


def source_of(value):
    return inspect.getsource(value.fn) if isinstance(value, triton.KernelInterface) else ""
