"""The Triton kernels of an FP8 cache compile for real GPUs, and keep attention's rules."""

import pytest

from tests.kernels.binaries import TENSOR_OP, compile_for, of_kernel

TARGETS = [
    (90, "fp8-cache-static", "bfloat16", 1),
    (90, "fp8-cache-per-token", "bfloat16", 1),
    (80, "fp8-cache-per-token", "float16", 1),
    (100, "fp8-cache-static", "bfloat16", 1),
]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: "-".join(map(str, target[:3])))
def test_they_fit_the_gpu_and_every_tiling_sums_alike(target):
    binaries = compile_for(target)
    assert [b for b in binaries if b["late"]] == []
    assert len({tuple(binary["column_runs"]) for binary in of_kernel(binaries, "_attend")}) == 1
    for binary in of_kernel(binaries, "_attend"):
        assert binary["tensor_ops"] == [TENSOR_OP[target[0]]]
        assert (binary["reductions"], binary["fused_multiply_adds"]) == (["addi", "maxnumf"], 0)
    for binary in of_kernel(binaries, "_attend") + of_kernel(binaries, "_attend_latents"):
        assert set(binary["spills_in_hot_loops"]) == {0}, binary
