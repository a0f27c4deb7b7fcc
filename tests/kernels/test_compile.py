"""Every Triton kernel compiles for real GPUs, with real models' shapes. No GPU is needed.

`make test` compiles for one architecture, and `make test-slow` for the other two.
TOKENSHARD_COMPILE_SWEEP=1 replaces that sample with every model, architecture and TP size.

Spills are held only for the Triton of constraints.txt. The interpreter of 3.6 needs a NumPy older
than 2.4.
"""

import os

import pytest

from tests.kernels.binaries import TENSOR_OP, compile_for, of_kernel
from tests.kernels.launches import MODELS

QUICK = (90, "Llama-3-8B", "bfloat16", 8)
SAMPLE = [QUICK, (80, "Llama-3-8B", "float16", 1), (100, "Qwen3-32B", "bfloat16", 2)]
SWEEP = [(arch, model, "bfloat16", *range(1, 9)) for arch in TENSOR_OP for model in MODELS]
TARGETS = SWEEP if os.environ.get("TOKENSHARD_COMPILE_SWEEP") else SAMPLE

pytestmark = pytest.mark.timeout(3600 if TARGETS is SWEEP else 600)


@pytest.fixture(
    scope="module",
    params=[pytest.param(t, marks=() if t is QUICK else pytest.mark.slow) for t in TARGETS],
    ids=lambda target: "-".join(map(str, target[:3])),
)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def binaries(target):
    return compile_for(target)


def test_no_kernel_but_attention_spills_registers(binaries):
    """Attention's second running sum is idle for a whole span, so part of it may wait in memory."""
    assert [b for b in binaries if b["spilled"] and b["kernel"] != "_attend"] == []


@pytest.mark.parametrize("kernel", ["_multiply", "_attend"])
def test_hot_loops_spill_nothing_and_load_while_they_compute(binaries, kernel):
    for binary in of_kernel(binaries, kernel):
        assert set(binary["spills_in_hot_loops"]) == {0}, binary
        assert min(binary["copies_in_flight"]) > 0, binary


def test_attention_has_no_float_sum_whose_order_a_tiling_could_change(binaries):
    tilings = of_kernel(binaries, "_attend")
    assert len({binary["constants"]["LANES"] for binary in tilings}) == 2
    for binary in tilings:
        assert binary["reductions"] == ["addi", "maxnumf"]
    for binary in tilings + of_kernel(binaries, "_merge_spans"):
        assert binary["fused_multiply_adds"] == 0


@pytest.mark.parametrize(
    "kernel",
    ["_find_block_maxima", "_list_candidates", "_mark_kept", "_place_ids", "_add_rms_norm"],
)
def test_logits_and_gathered_blocks_are_loaded_as_vectors(binaries, kernel):
    for binary in of_kernel(binaries, kernel):
        assert binary["vector_loads"] >= 4 and not binary["short_loads"], binary


def test_no_step_compiles_anything_that_the_first_did_not(binaries):
    assert [binary for binary in binaries if binary["late"]] == []


def test_every_tiling_uses_one_kind_of_tensor_core_instruction(binaries, target):
    """Two kinds might round differently, and then the batch size would change the bits."""
    for kernel in ("_multiply", "_attend"):
        used = {tuple(binary["tensor_ops"]) for binary in binaries if binary["kernel"] == kernel}
        assert used == {(TENSOR_OP[target[0]],)}
