"""How kernels are declared and launched, and all that differs in Triton's interpreter."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
ALIGNMENT = 16  # Triton vectorises loads only from pointers aligned to this many bytes.
# With fusion on, the compiler would choose which products to round, kernel by kernel.
OPTIONS = {"enable_fp_fusion": False}
WIDE_ARCHITECTURES = range(90, 110)
PAIRED_ARCHITECTURES = range(100, 120)  # These have instructions for pairs of float32.
BLOCK_UNIT = 64  # No vector crosses a multiple of this.


def kernel(*aligned: str) -> Callable[[Callable[..., None]], triton.JITFunction]:
    """`triton.jit`, specialised on constants and on the `aligned` pointers alone.

    Triton's default also compiles a variant when an integer is 1 or a multiple of 16, or a pointer
    loses its alignment. That stalls a step, and the variant may sum in another order.
    """

    def declare(function: Callable[..., None]) -> triton.JITFunction:
        parameters = inspect.signature(function).parameters.values()
        free = [
            parameter.name
            for parameter in parameters
            if parameter.annotation is not tl.constexpr and parameter.name not in aligned
        ]
        return triton.jit(function, do_not_specialize=free)

    return declare


def align(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is a view that starts off the alignment."""
    return tensor.clone() if tensor.storage_offset() * tensor.itemsize % ALIGNMENT else tensor


def reads_blocks(width: int) -> bool:
    return width > 0 and width % BLOCK_UNIT == 0


def block_unit(columns: int) -> int:
    """What divides the width of any block of a matrix this wide. A whole matrix is one block.

    Kernels get the width as a count of these, so that one binary with vector loads serves all.
    """
    return math.gcd(columns, BLOCK_UNIT)


def architecture() -> int:
    """As in sm_90, which the interpreter stands in for."""
    return 90 if INTERPRETED else triton.runtime.driver.active.get_current_target().arch


def has_wide_tensor_cores() -> bool:
    """Whether a product 64 rows high is one instruction, as on sm_90 and sm_100."""
    return architecture() in WIDE_ARCHITECTURES


def has_fp8_tensor_cores() -> bool:
    return architecture() >= 89


def fuses_unasked(arch: int) -> bool:
    """Whether the assembler fuses some products with sums, which `OPTIONS` tells it not to do."""
    return arch in PAIRED_ARCHITECTURES and triton.__version__.startswith("3.6.")


@triton.constexpr_function
def compiles_for(first: int, end: int = 1000) -> bool:
    """In a kernel: whether the GPU is from sm_`first` up to sm_`end`. The interpreter is none."""
    return not INTERPRETED and first <= tl.target_info.current_target().arch < end


@triton.constexpr_function
def compiles_wide() -> bool:
    """In a kernel: `has_wide_tensor_cores`, but false in the interpreter."""
    return compiles_for(WIDE_ARCHITECTURES.start, WIDE_ARCHITECTURES.stop)


def launch(
    function: triton.JITFunction, grid: tuple[int, ...], first: Tensor, *rest: Any, **constants: Any
) -> None:
    """Run a kernel on the device of its first argument. An empty grid only compiles it.

    Call it as `runtime.launch`, so that a test can replace it in this one place.
    """
    # The interpreter computes with NumPy, which warns of infinities that the kernels intend.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(first.device):
        function[grid](first, *rest, **constants, **OPTIONS)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b` in float32: on tensor cores for half types, and never through TF32."""
    if INTERPRETED:
        # The interpreter's `tl.dot` misreads bfloat16, and sums in whatever order BLAS likes.
        total += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c` in float32. The product is not rounded, as the interpreter's own would be."""
    if INTERPRETED:
        total = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        total = tl.fma(a, b, c)
    return total


@triton.jit
def dot_from_registers(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`dot` in a loop that computes `a`, and does not just load it.

    On sm_90 a product runs in the background, and Triton before 3.9 lets the loop's next turn
    overwrite its registers meanwhile (triton-lang/triton#9433). An empty instruction that reads
    the sum makes each turn wait for its product, while loads still run ahead.

    Without the wide instruction, Triton shuffles the columns of an operand that it can trace to a
    load of bytes. Other terms would then meet in an instruction than with a weight that was widened
    beforehand. An empty instruction that claims a side effect hides the load.
    """
    if not INTERPRETED and not compiles_wide() and a.dtype != tl.float32:
        a = tl.inline_asm_elementwise("", "=r,0", [a], a.dtype, is_pure=False, pack=2)
    total = dot(a, b, total)
    if compiles_for(90, 100):
        total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=True, pack=1)
    return total
