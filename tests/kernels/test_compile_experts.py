"""The experts' Triton kernels compile for real GPUs, with the published models' shapes."""

import pytest

from tests.kernels.binaries import TENSOR_OP, compile_for, of_kernel
from tests.kernels.expert_launches import MIXTURES

USUAL = (90, "Qwen3-30B-A3B", "bfloat16", 2)
SWEEP = [(arch, model, "bfloat16", 1, 3, 8) for arch in TENSOR_OP for model in MIXTURES]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [USUAL, *SWEEP],
    ids=lambda target: "-".join(map(str, target)),
)
def test_they_fit_the_gpu_compile_in_the_first_step_and_round_alike_in_every_tiling(target):
    binaries, arch = compile_for(target), target[0]
    assert [binary for binary in binaries if binary["spilled"]] == []
    assert [binary for binary in binaries if any(binary["spills_in_hot_loops"])] == []
    assert [binary for binary in binaries if binary["late"]] == []
    for binary in of_kernel(binaries, "_multiply_grouped"):
        assert binary["tensor_ops"] == [TENSOR_OP[arch]]
        assert (binary["reductions"], binary["fused_multiply_adds"]) == (["addi"], 0)
