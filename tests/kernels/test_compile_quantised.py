"""The quantised products compile for real GPUs, with GLM-5's published shapes on eight ranks."""

import pytest

from tests.kernels.binaries import TENSOR_OP, compile_for

USUAL = (90, "GLM-5-nvfp4-modelopt-mlp", "bfloat16", 8)
SAMPLE = [
    (100, "GLM-5-nvfp4-compressed-tensors", "bfloat16", 8),
    (80, "GLM-5-fp8-block-mlp", "bfloat16", 8),
    (90, "GLM-5-int4-zero-points-mlp", "float16", 8),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [USUAL, *SAMPLE],
    ids=lambda target: "-".join(map(str, target)),
)
def test_they_fit_the_gpu_compile_in_the_first_step_and_use_tensor_cores(target):
    binaries, arch = compile_for(target), target[0]
    assert [b for b in binaries if any(b["spills_in_hot_loops"]) or b["late"]] == []
    products = [binary for binary in binaries if binary["constants"].get("BITS")]
    assert {binary["kernel"] for binary in products} == {"_multiply", "_multiply_grouped", "_widen"}
    for binary in products:
        assert binary["tensor_ops"] == [TENSOR_OP[arch]] * (binary["kernel"] != "_widen")


@pytest.mark.parametrize(
    "arch", [90, *(pytest.param(arch, marks=pytest.mark.slow) for arch in (80, 100))]
)
def test_the_rounding_of_inputs_compiles_once_and_fuses_no_product(arch):
    binaries = compile_for((arch, "GLM-5-inputs", "bfloat16", 1))
    assert [binary["kernel"] for binary in binaries] == ["_round_inputs"] * 5
    assert [b for b in binaries if b["spilled"] or b["late"] or b["fused_multiply_adds"]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "scheme", "instruction", "operands"),
    [
        (80, "int8", TENSOR_OP[80], "s8"),
        (90, "int8-asymmetric", TENSOR_OP[90], "s8"),
        (90, "fp8", TENSOR_OP[90], "e4m3"),
        (100, "int8", TENSOR_OP[80], "s8"),  # Triton 3.7 has only the older one for integers.
        (100, "fp8-block", TENSOR_OP[100], "f8f6f4"),
    ],
)
def test_products_on_codes_use_the_8_bit_tensor_cores_in_every_tiling(
    arch, scheme, instruction, operands
):
    binaries = compile_for((arch, f"GLM-5-{scheme}-codes", "bfloat16", 8))
    assert [b for b in binaries if any(b["spills_in_hot_loops"]) or b["late"]] == []
    products = [binary for binary in binaries if binary["constants"].get("INPUT_GROUP")]
    assert {binary["kernel"] for binary in products} == {"_multiply", "_multiply_grouped"}
    for binary in products:
        assert (binary["tensor_ops"], binary["byte_operands"]) == ([instruction], [operands])
