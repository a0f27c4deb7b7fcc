"""Compiles a product with and without its guards, and describes the binaries: two for each GPU."""

import itertools
import json

import torch
import triton
import triton.language as tl

from tests.kernels.compile_report import AbsentGPU, describe
from tokenshard.kernels.cuda import runtime


@runtime.kernel("codes", "x", "out")
def _widen_and_multiply(codes, x, out, steps, DOT: tl.constexpr):
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        left = tl.load(codes + step * 4096 + i * 64 + j).to(tl.float16)
        total = DOT(left, tl.load(x + step * 4096 + i + j * 64), total)
    tl.store(out + i * 64 + j, total)


if __name__ == "__main__":
    for arch, dot in itertools.product((90, 89), (runtime.dot, runtime.dot_from_registers)):
        triton.runtime.driver.set_active(AbsentGPU(arch))
        binary = _widen_and_multiply.warmup(
            torch.uint8, torch.float16, torch.float32, 8, DOT=dot, grid=(1,), num_stages=4
        )
        print(json.dumps(describe(binary)))
