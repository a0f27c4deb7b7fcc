"""Compiles the kernels for a GPU that need not be there, and prints a JSON line for each binary.

    python -m tests.kernels.compile_report 90 Qwen3-32B bfloat16 1 8

It runs in a process of its own, since TRITON_INTERPRET is read when a kernel is defined.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.launches import MODELS, STEPS, Rank
from tokenshard.kernels.cuda import runtime


@dataclass
class AbsentGPU:
    """Enough of a driver for Triton to specialise and compile just as it does for a launch."""

    arch: int

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "kernel": binary.name,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "shared": binary.metadata.shared,
        "tensor_ops": sorted(
            set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b", binary.asm["ptx"]))
        ),
    }


def main(arch, model, dtype, *sizes):
    triton.runtime.driver.set_active(AbsentGPU(int(arch)))
    used, reported = {}, set()

    def compile_only(function, grid, *arguments, **constants):
        binary = function.warmup(*arguments, grid=grid, **constants, **runtime.OPTIONS)
        used.setdefault(binary.hash, (binary, constants))

    runtime.launch = compile_only
    for size in map(int, sizes):
        for index in range(size):
            used.clear()
            rank = Rank(MODELS[model], getattr(torch, dtype), "meta", size, index)
            rank.run(STEPS[0])
            warmed = set(used)
            for step in STEPS[1:]:
                rank.run(step)
            for key, (binary, constants) in used.items():
                if key not in reported or key not in warmed:
                    facts = {"constants": constants, "late": key not in warmed}
                    print(json.dumps(describe(binary) | facts))
            reported.update(used)


if __name__ == "__main__":
    main(*sys.argv[1:])
