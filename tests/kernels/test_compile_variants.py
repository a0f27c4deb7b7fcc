"""The kernels' variants compile for real GPUs, with the shapes of the models that need them."""

import pytest

from tests.kernels.binaries import compile_for, of_kernel
from tests.kernels.variant_launches import VARIANTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", VARIANTS)
def test_they_fit_the_gpu_compile_in_the_first_step_and_spill_nothing_that_matters(model):
    binaries = compile_for((90, model, "bfloat16", 2))
    assert [b for b in binaries if b["late"] or any(b["spills_in_hot_loops"])] == []
    assert [b for b in binaries if b["spilled"] and b["kernel"] != "_attend"] == []
    # No tiling may round in a way of its own, through another instruction or a float sum.
    products = [binary for binary in binaries if binary["tensor_ops"]]
    assert len({tuple(binary["tensor_ops"]) for binary in products}) <= 1
    assert [binary for binary in products if "addf" in binary["reductions"]] == []


def test_a_norm_over_all_heads_has_one_binary_at_any_tp_size():
    kernels = "_head_squares", "_rope_and_cache"
    binaries = compile_for((90, "MiniMax-M2", "bfloat16", 1, 8), *kernels)
    assert [len(of_kernel(binaries, kernel)) for kernel in kernels] == [1, 1]
