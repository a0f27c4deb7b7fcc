"""Compiles the kernels for a GPU that need not be there, and prints a JSON line for each binary.

    python -m tests.kernels.compile_report 90 Qwen3-32B bfloat16 1 8

It runs in a process of its own, since TRITON_INTERPRET is read when a kernel is defined.
"""

import argparse
import json
import re
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels import machine_code
from tests.kernels.launches import STEPS
from tests.kernels.machine_code import count
from tests.kernels.workloads import RANKS, SWEPT
from tokenshard.kernels.cuda import runtime


@dataclass
class AbsentGPU:
    """Enough of a driver for Triton to specialise and compile just as it does for a launch."""

    arch: int

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch  # Triton keeps its target and its binaries by device.

    def get_current_stream(self, device):
        return 0


def describe(binary):
    usage = machine_code.run_tool(triton.knobs.nvidia.cuobjdump, binary.asm["cubin"], "-res-usage")
    used = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    ptx, ir = binary.asm["ptx"], binary.asm["ttgir"]
    tensor_ops = set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b", ptx))
    code = machine_code.disassemble(binary.asm["cubin"])
    loops = machine_code.loops(code, holding="MMA")
    return {
        "kernel": binary.name,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "spills_in_hot_loops": [count(loop, "LDL", "STL") for loop in loops],
        "instructions_in_hot_loops": [len(loop) for loop in loops],
        "shared": binary.metadata.shared,
        "tensor_ops": sorted(tensor_ops),
        # The 8-bit types that those instructions name. sm_100's name a family of types.
        "byte_operands": sorted(set(re.findall(r"mma\S*[.:](s8|i8|e4m3|f8f6f4)\b", ptx))),
        # The operation with which each reduction across threads joins two elements.
        "reductions": sorted(set(re.findall(r'"tt\.reduce".*\n.*\n.* = arith\.(\w+)', ir))),
        # How many adjacent columns a thread holds for `mma.sync`. That decides which terms meet in
        # one instruction.
        "column_runs": sorted(set(map(int, re.findall(r"= tt\.dot .*?kWidth = (\d+)", ir)))),
        "vector_loads": len(re.findall(r"\bld\.global\.v4\.b32", ptx)),
        "short_loads": len(re.findall(r"\bld\.global\.b16", ptx)),
        "fused_multiply_adds": len(re.findall(r"\bfma\.rn\.f32", ptx)),
        # The groups of copies that a hot loop's wait leaves in flight while it computes.
        "copies_in_flight": [
            int(instruction.operands.split(",")[1], 16)
            for loop in loops
            for instruction in loop
            if instruction.opcode == "DEPBAR.LE"
        ],
        "barriers_in_loops": [count(loop, "BAR") for loop in machine_code.loops(code, "FFMA")],
        "overwritten_operands": machine_code.overwritten_operands(code),
        # The assembler may fuse pairs of products with sums, although it is told not to.
        "fused_by_the_assembler": max(0, count(code, "FFMA2") - ptx.count("fma.rn.f32x2")),
    }


def report(ranks, kernels):
    """Describe each binary of these ranks' `kernels`, or of all if none is named."""
    used, reported = {}, set()

    def compile_only(function, grid, *arguments, **constants):
        if not kernels or function.fn.__name__ in kernels:
            binary = function.warmup(*arguments, grid=grid, **constants, **runtime.OPTIONS)
            used.setdefault(binary.hash, (binary, constants))

    runtime.launch = compile_only
    for name, *arguments in ranks:
        used.clear()
        rank = RANKS[name](*arguments)
        rank.run(STEPS[0])
        warmed = set(used)
        for step in STEPS[1:]:
            rank.run(step)
        for key, (binary, constants) in used.items():
            if key not in reported or key not in warmed:
                facts = {"workload": name, "constants": constants, "late": key not in warmed}
                yield describe(binary) | facts
        reported.update(used)


def main():
    parser = argparse.ArgumentParser("python -m tests.kernels.compile_report")
    parser.add_argument("arch", type=int)
    parser.add_argument("workloads", type=lambda names: names.split(","), help="names, with commas")
    parser.add_argument("dtype", type=lambda name: getattr(torch, name))
    parser.add_argument(
        "sizes", type=int, nargs="*", help="TP sizes; by default the swept one, or 1"
    )
    parser.add_argument("--kernels", nargs="*", help="compile only these")
    given = parser.parse_args()
    triton.runtime.driver.set_active(AbsentGPU(given.arch))
    ranks = [
        (name, given.dtype, "meta", size, index)
        for name in given.workloads
        for size in given.sizes or [SWEPT.get(name, 1)]
        for index in range(size if given.sizes else 1)
    ]
    for binary in report(ranks, given.kernels):
        print(json.dumps(binary))


if __name__ == "__main__":
    main()
