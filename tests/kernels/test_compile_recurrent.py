"""Qwen3.5's Triton kernels compile for real GPUs, with the published models' shapes."""

import pytest

from tests.kernels.binaries import TENSOR_OP, compile_for, of_kernel
from tests.kernels.recurrent_launches import HYBRIDS

USUAL = (90, "Qwen3.5-0.8B", "bfloat16", 2)
SWEEP = [(arch, model, "bfloat16", 1, 8) for arch in TENSOR_OP for model in HYBRIDS]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [USUAL, *SWEEP],
    ids=lambda target: "-".join(map(str, target)),
)
def test_they_fit_the_gpu_and_compile_in_the_first_step(target):
    binaries = compile_for(target)
    assert [b for b in binaries if b["late"]] == []
    assert [b for b in binaries if b["spilled"] and b["kernel"] != "_attend"] == []
    assert {n for b in of_kernel(binaries, "_attend") for n in b["spills_in_hot_loops"]} == {0}
    for kernel in "_find_factors", "_recur", "_finish":
        assert len(of_kernel(binaries, kernel)) == 1  # So no TP size can change their bits.
    assert of_kernel(binaries, "_recur")[0]["barriers_in_loops"] == [0]
    if target[0] >= 90:  # Heads of 256 use the wide instruction, and load while they compute.
        for binary in of_kernel(binaries, "_attend"):
            assert binary["tensor_ops"] == [TENSOR_OP[target[0]]]
            assert min(binary["copies_in_flight"]) > 0
