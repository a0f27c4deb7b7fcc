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

from tests.kernels.cache_launches import CACHES, CacheRank
from tests.kernels.diffusion_launches import DIFFUSION_MODELS, DiffusionRank
from tests.kernels.expert_launches import MIXTURES, ExpertsRank
from tests.kernels.latent_launches import LATENTS, LatentRank
from tests.kernels.launches import MODELS, STEPS, Rank
from tests.kernels.quantised_launches import QUANTISED, QuantisedRank
from tests.kernels.recurrent_launches import HYBRIDS, RecurrentRank
from tests.kernels.rounding_launches import ROUNDINGS, RoundingRank
from tests.kernels.variant_launches import VARIANTS, VariantRank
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


def inspect(binary, tool, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [tool.path, *options, file.name], text=True, stderr=subprocess.PIPE
        )


def hot_loops(binary):
    """The machine code of each innermost loop that holds a tensor-core instruction."""
    code = inspect(binary, triton.knobs.nvidia.nvdisasm, "-c")
    # Past the last exit lie waits that were moved out of line. Their jumps back are not loops.
    jumps = re.finditer(r"BRA.*`\((\S+)\)", code[: code.rindex("EXIT")])
    loops = [(code.index(f"{jump[1]}:"), jump.end()) for jump in jumps]
    loops = [(start, end) for start, end in loops if "MMA" in code[start:end]]
    return [
        code[start:end]
        for start, end in loops
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops)
    ]


def describe(binary):
    usage = inspect(binary, triton.knobs.nvidia.cuobjdump, "-res-usage")
    used = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    ptx, ir = binary.asm["ptx"], binary.asm["ttgir"]
    tensor_ops = set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b", ptx))
    loops = hot_loops(binary) if tensor_ops else []
    return {
        "kernel": binary.name,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        "spills_in_hot_loops": [len(re.findall(r"\b(LDL|STL)\b", loop)) for loop in loops],
        "shared": binary.metadata.shared,
        "tensor_ops": sorted(tensor_ops),
        # The 8-bit types that those instructions name. sm_100's name a family of types.
        "byte_operands": sorted(set(re.findall(r"mma\S*[.:](s8|i8|e4m3|f8f6f4)\b", ptx))),
        # The operation with which each reduction across threads joins two elements.
        "reductions": sorted(set(re.findall(r'"tt\.reduce".*\n.*\n.* = arith\.(\w+)', ir))),
        "vector_loads": len(re.findall(r"\bld\.global\.v4\.b32", ptx)),
        "short_loads": len(re.findall(r"\bld\.global\.b16", ptx)),
        "fused_multiply_adds": len(re.findall(r"\bfma\.rn\.f32", ptx)),
        # The groups of copies that a hot loop's wait leaves in flight while it computes.
        "copies_in_flight": [
            int(n) for n in re.findall(r"DEPBAR\.LE SB\d, 0x(\d)", "".join(loops))
        ],
    }


def main(arch, model, dtype, *sizes):
    triton.runtime.driver.set_active(AbsentGPU(int(arch)))
    kinds = (Rank, MODELS), (ExpertsRank, MIXTURES), (RecurrentRank, HYBRIDS), (LatentRank, LATENTS)
    kinds += ((DiffusionRank, DIFFUSION_MODELS), (QuantisedRank, QUANTISED), (CacheRank, CACHES))
    kinds += ((RoundingRank, ROUNDINGS), (VariantRank, VARIANTS))
    kind, shapes = next(pair for pair in kinds if model in pair[1])
    used, reported = {}, set()

    def compile_only(function, grid, *arguments, **constants):
        binary = function.warmup(*arguments, grid=grid, **constants, **runtime.OPTIONS)
        used.setdefault(binary.hash, (binary, constants))

    runtime.launch = compile_only
    for size in map(int, sizes):
        for index in range(size):
            used.clear()
            rank = kind(shapes[model], getattr(torch, dtype), "meta", size, index)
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
