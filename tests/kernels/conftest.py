"""Runs each kernel test on every backend: Triton on a GPU if there is one, else interpreted.

The interpreter checks every access to memory, and multiplies half types as tensor cores do.
"""

import importlib
import importlib.util
import os
from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests.kernels.every_kernel import CHECKED, MODELLED, MULTIPLIES, PROPERTY

MODULES = {"cpu": "tokenshard.kernels.cpu", "triton": "tokenshard.kernels.cuda"}
FULL = [("cpu", "float32"), ("triton", "float32")]
HALF = [("triton", "float16"), ("triton", "bfloat16")]


@pytest.fixture(autouse=True)
def stand_ins(record_property):
    """Also reports which kernels met each stand-in for the hardware, for `--every-kernel`."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not importlib.util.find_spec("triton"):
        yield
        return
    from tests.kernels.memory_checker import checking_memory
    from tests.kernels.tensor_cores import on_tensor_cores

    met = set()

    def on_product(is_modelled):
        met.add((ran[-1], MODELLED if is_modelled else MULTIPLIES))

    with checking_memory() as ran, on_tensor_cores(on_product):
        yield
    record_property(PROPERTY, sorted(met | {(kernel, CHECKED) for kernel in ran}))


@contextmanager
def use_backend(name):
    """Yield the backend's module, with its device as the default for new tensors."""
    on_gpu = name == "triton" and torch.cuda.is_available()
    torch.manual_seed(0)
    with torch.device("cuda") if on_gpu else nullcontext():
        yield importlib.import_module(MODULES[name])


@pytest.fixture(params=MODULES)
def kernels(request):
    with use_backend(request.param) as module:
        yield module


@pytest.fixture(params=[*FULL, *HALF], ids="-".join)
def typed_kernels(request):
    """A backend, and a dtype that it takes for activations."""
    name, dtype = request.param
    with use_backend(name) as module:
        yield module, getattr(torch, dtype)


@pytest.fixture(
    params=[*FULL, *(pytest.param(p, marks=pytest.mark.slow) for p in HALF)], ids="-".join
)
def swept_kernels(request):
    """Like `typed_kernels`, for a check that the half types only repeat, and less sharply."""
    name, dtype = request.param
    with use_backend(name) as module:
        yield module, getattr(torch, dtype)
