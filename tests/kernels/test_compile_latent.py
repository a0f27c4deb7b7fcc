"""Latent attention's Triton kernels compile for real GPUs, with the published models' shapes."""

import pytest

from tests.kernels.binaries import compile_for, of_kernel

USUAL = (90, "GLM-5", "bfloat16", 8)
OTHERS = [(100, "GLM-5", "bfloat16", 16), (80, "DeepSeek-V3", "bfloat16", 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [USUAL, *OTHERS],
    ids=lambda target: "-".join(map(str, target)),
)
def test_they_fit_the_gpu_and_one_binary_attends_at_every_size(target):
    binaries = compile_for(target)
    assert [binary for binary in binaries if binary["spilled"] or binary["late"]] == []
    (attend,) = of_kernel(binaries, "_attend_latents")
    assert attend["tensor_ops"]
    for binary in of_kernel(binaries, "_merge_partials"):  # These differ, but must round alike.
        assert binary["fused_multiply_adds"] == 0
