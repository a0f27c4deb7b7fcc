"""What this machine can do at best, on the threads that torch uses."""

import functools
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import numba
import numpy as np
import torch

from benchmarks.figures import seconds
from tokenshard.kernels.cpu import simd
from tokenshard.kernels.cpu.jit import HAS_AVX512, helper, threads

CHAINS = 12 if HAS_AVX512 else 6  # of 16 lanes: they hide an FMA's latency, and fit the registers
STREAMS = 4


@dataclass(frozen=True)
class Machine:
    name: str
    threads: int
    flops: float  # float32, a second
    bandwidth: float  # bytes read from memory, a second

    def __str__(self) -> str:
        return f"{self.name}: {self.flops / 1e9:.0f} GFLOP/s, reads {self.bandwidth / 1e9:.1f} GB/s"


@functools.cache
def machine() -> Machine:
    parts, rounds = threads(), 20_000_000
    data = np.ones((parts, 2**28 // parts // 1024 * 1024), np.float32)
    out = np.zeros(parts, np.float32)
    compute = min(seconds(_multiply, out, rounds) for _ in range(6))
    read = min(seconds(_read, out, data) for _ in range(6))
    flops = 2 * simd.LANES * CHAINS * rounds * parts / compute
    # A wider unit than the chains can fill shows in a large product.
    square = torch.ones(2048, 2048)
    product = min(seconds(torch.mm, square, square) for _ in range(4))
    name = f"{parts} threads of {_processor()}"
    return Machine(name, parts, max(flops, 2 * 2048**3 / product), data.nbytes / read)


def _processor() -> str:
    """Its name, and the instructions that decide a result, since a virtual one's name is vague."""
    info = Path("/proc/cpuinfo").read_text()
    found = re.search(r"model name\s*: (.*)", info)
    bfloat16 = [flag for flag in ("avx512_bf16", "amx_bf16", "bf16") if flag in info.split()]
    features = [torch.backends.cpu.get_cpu_capability(), *(bfloat16 or ["no bfloat16 products"])]
    return f"{found[1] if found else platform.machine()} ({', '.join(features)})"


@numba.njit(parallel=True)
def _multiply(out: np.ndarray, rounds: int) -> None:
    for part in numba.prange(len(out)):
        out[part] = _chains(out[part], rounds)


@helper
def _chains(seed: float, rounds: int) -> float:
    x = simd.splat(seed * 0 + 0.5)
    a, b, c, d, e, f = x + 1.0, x + 2.0, x + 3.0, x + 4.0, x + 5.0, x + 6.0
    g, h, i, j, k, m = a * x, b * x, c * x, d * x, e * x, f * x
    for _ in range(rounds):
        a, b, c = simd.fma(a, x, x), simd.fma(b, x, x), simd.fma(c, x, x)
        d, e, f = simd.fma(d, x, x), simd.fma(e, x, x), simd.fma(f, x, x)
        if CHAINS == 12:
            g, h, i = simd.fma(g, x, x), simd.fma(h, x, x), simd.fma(i, x, x)
            j, k, m = simd.fma(j, x, x), simd.fma(k, x, x), simd.fma(m, x, x)
    return simd.lane_sum(a + b + c + d + e + f + g + h + i + j + k + m)


@numba.njit(parallel=True)
def _read(out: np.ndarray, data: np.ndarray) -> None:
    for part in numba.prange(len(out)):
        out[part] = _total(data[part])


@helper
def _total(row: np.ndarray) -> float:
    """Several streams at once, since one alone leaves the memory waiting."""
    total, length = simd.splat(0.0), len(row) // STREAMS
    for i in range(0, length, simd.LANES):
        part = simd.splat(0.0)
        for stream in range(STREAMS):
            part = part + simd.load(row, stream * length + i, simd.ALL, 0.0)
        total = total + part
    return simd.lane_sum(total)
