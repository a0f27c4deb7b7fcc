"""Counts instructions in the kernels' machine code for an H100, with the installed Triton.

It needs no GPU. A weight's instructions are those of its product's inner loop, over the weights
that a thread takes in one turn. They are given for each tiling, by its rows.
"""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from tests.kernels.binaries import of_kernel, run_report

PRODUCTS = {
    "fp8": "GLM-5-fp8-block-mlp",
    "int4": "GLM-5-int4-mlp",
    "nvfp4": "GLM-5-nvfp4-compressed-tensors-mlp",
}
WARP = 32


def instructions_a_weight(binary: dict[str, Any]) -> float:
    [instructions], constants = binary["instructions_in_hot_loops"], binary["constants"]
    weights = constants["TILE_COLUMNS"] * constants["STEP"] / (WARP * constants["num_warps"])
    return round(instructions / weights, 2)


def counts() -> dict[str, Any]:
    workloads = ",".join([*PRODUCTS.values(), "Qwen3.5-0.8B"])
    binaries = run_report(
        "compile_report", 90, workloads, "bfloat16", "--kernels", "_multiply", "_recur"
    )
    [recurrence] = of_kernel(binaries, "_recur")
    [barriers] = recurrence["barriers_in_loops"]
    return {
        "writes_to_operands_in_flight": sum(binary["overwritten_operands"] for binary in binaries),
        "instructions_a_weight": {
            form: {
                binary["constants"]["TILE_ROWS"]: instructions_a_weight(binary)
                for binary in binaries
                if binary["workload"] == workload and binary["constants"]["BITS"]
            }
            for form, workload in PRODUCTS.items()
        },
        "barriers_a_token_in_deltanet": barriers,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernel_counts", description=__doc__)
    parser.parse_args(argv)
    print(json.dumps(counts(), indent=2))


if __name__ == "__main__":
    main()
