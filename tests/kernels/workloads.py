"""Finds every workload: calls of the CUDA kernels with a real model's shapes, but no data.

Each `*launches.py` module beside this one declares two names. `WORKLOADS` is a class of ranks, and
the shapes that it takes, by name. `SWEPT` gives the TP size of each of those that is compiled with
every supported Triton. Together, the swept workloads must launch every kernel.
"""

import importlib
import inspect
import pkgutil
from functools import partial
from pathlib import Path

import triton

from tokenshard.kernels import cuda

_MODULES = [
    importlib.import_module(f"tests.kernels.{path.stem}")
    for path in sorted(Path(__file__).parent.glob("*launches.py"))
    if not path.stem.startswith("test_")
]
RANKS = {  # Each takes a dtype, a device, a TP size and the rank's index.
    name: partial(module.WORKLOADS[0], shape)
    for module in _MODULES
    for name, shape in module.WORKLOADS[1].items()
}
SWEPT = {name: size for module in _MODULES for name, size in module.SWEPT.items()}


def declared_kernels():
    """Every kernel of the CUDA back end."""
    return {
        value
        for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.")
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, triton.KernelInterface)
        and "@runtime.kernel" in inspect.getsource(value.fn)
    }
