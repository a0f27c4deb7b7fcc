"""How the CPU kernels are compiled, cached and spread over threads."""

import functools
import hashlib
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import platformdirs
import torch
from numba.core import caching, codegen, compiler, sigutils
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

from tokenshard import utils

_FOLDER = Path(__file__).parent
_SOURCES = {path.stem: path.read_text() for path in _FOLDER.glob("*.py")}
_IMPORT = re.compile(rf"^from {__package__}(?:\.(\w+)| import (\([^)]*|.*))", re.MULTILINE)

# No fastmath: it would let LLVM reorder sums by a loop's length or alignment.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_pool = threading.local()

_FEATURES = numba.config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()
HAS_AVX512, HAS_BFLOAT16, HAS_VNNI = (
    f"+{name}" in _FEATURES.split(",") for name in ("avx512f", "avx512bf16", "avx512vnni")
)


def cache_folder() -> Path:
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir()
    return Path(root, "tokenshard", "kernels", numba.__version__)


class _CacheLocator(caching.UserWideCacheLocator):
    """Finds compiled kernels by their source alone, wherever this copy of the package lies.

    Numba's own cache goes by path, so each new Ray working directory would compile them again.
    """

    def get_cache_path(self) -> str:
        return str(cache_folder())

    def get_source_stamp(self) -> str:
        return ""  # A function's name ends in the hash of its sources.

    @classmethod
    def from_function(cls, function: Callable[..., Any], path: str) -> "_CacheLocator | None":
        return super().from_function(function, path) if Path(path).parent == _FOLDER else None


caching.CacheImpl._locator_classes.insert(0, _CacheLocator)


class _Cache(caching.FunctionCache):
    """Numba's own first imports all that the compiler knows, even SciPy. Loading needs none."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)
        return None


def _cached(compiled: Any) -> Any:
    compiled._cache = _Cache(compiled.__wrapped__)
    return compiled


@functools.cache
def _imported(module: str) -> frozenset[str]:
    """This module of the folder, and those that it imports, directly or not."""
    names = re.findall(r"\w+", " ".join(map(" ".join, _IMPORT.findall(_SOURCES[module]))))
    return frozenset([module]).union(*(_imported(name) for name in names if name in _SOURCES))


def source_hash(*functions: Any) -> str:
    """Numba checks a cached function against its own file only, but kernels inline from others."""
    own = {each.__module__.rpartition(".")[2] for each in functions}
    modules = set().union(*(_imported(module) for module in own if module in _SOURCES))
    source = "".join(_SOURCES[module] for module in sorted(modules))
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def _name_by_source(function: Callable[..., Any], *callees: Any) -> None:
    function.__qualname__ += "_" + source_hash(function, *callees)


class _ForLinkingOnly(codegen.JITCodeLibrary):
    """A helper's code, which is optimised and turned into machine code only within its callers.

    Numba would do both for each helper, and again at each level of the calls above it.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),  # Several callees may bring the same helper.
            (self._final_module, "available_externally"),  # LLVM emits no code for these.
        ):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class _HelperCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _ForLinkingOnly(self.state.targetctx.codegen(), function.__name__)
        return super().compile_extra(function)


_HELPER = {"no_cpython_wrapper": True, "_nrt": False, "pipeline_class": _HelperCompiler, **_OPTIONS}


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function that Python calls, whose `prange` loop runs over `threads()` parts."""
    _name_by_source(function)
    return _cached(numba.njit(function, parallel=True, **_OPTIONS))


def serial(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function that Python calls, and that is too short to be worth waking threads."""
    _name_by_source(function)
    return _cached(numba.njit(function, **_OPTIONS))


def callback(function: Callable[..., None], signature: Any, callee: Any) -> Any:
    """Compile a wrapper of `callee` that compiled code calls by its address. It must not raise."""
    _name_by_source(function, callee)
    options = {"error_model": "numpy", "_nrt": False}
    compiled = _cached(CFunc(function, sigutils.normalize_signature(signature), {}, options))
    compiled.compile()
    return compiled


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that kernels call. It cannot allocate, so it counts no references."""
    return numba.njit(function, **_HELPER)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that is always merged into its caller, so that vectors stay in registers."""
    return numba.njit(function, forceinline=True, **_HELPER)


def threads() -> int:
    """How many threads a kernel runs on: as many as torch uses in the calling thread."""
    count = torch.get_num_threads()
    if getattr(_pool, "size", None) != count:
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(count)  # starting Numba's pool resets the OpenMP size they share
        _pool.size = count
    return count


cdiv = inlined(utils.cdiv)


@inlined
def share(total: int, part: int, parts: int) -> range:
    """One of `parts` even runs of `range(total)`."""
    return range(total * part // parts, total * (part + 1) // parts)
