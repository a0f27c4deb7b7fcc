"""The machine code of every kernel is free of the faults that Triton is known to put there.

`compile_for` scans each binary. `make test-other-tritons` runs this file with the Triton of each
other supported torch.
"""

import pytest
import triton

from benchmarks import kernel_counts
from tests.kernels import machine_code
from tests.kernels.binaries import SHARED_MEMORY, compile_for, faults, run_report
from tests.kernels.workloads import SWEPT, declared_kernels
from tokenshard.kernels.cuda import runtime

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
# A loop that loads a product's operand, R4 to R7, and leaves so many groups of products in flight.
LOOP = """
.L_x_0:
    /*0000*/ LDS.64 R{first}, [R2] ;
    /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0 ;
    /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
    /*0030*/ @P0 BRA `(.L_x_0) ;
    /*0040*/ EXIT ;
"""


@pytest.mark.parametrize(("first", "pending", "found"), [(6, 1, 1), (6, 0, 0), (8, 1, 0)])
def test_a_write_is_found_if_a_product_in_flight_reads_its_register(first, pending, found):
    code = machine_code.parse(LOOP.format(first=first, pending=pending))
    assert machine_code.overwritten_operands(code) == found


@pytest.fixture(scope="module")
def planted():
    return run_report("planted_faults")


@pytest.mark.skipif(RELEASE >= (3, 9), reason="this Triton always waits")
def test_a_product_that_does_not_wait_is_found_in_a_binary(planted):
    unguarded, guarded = planted[:2]
    assert (faults(unguarded, 90), faults(guarded, 90)) == (["overwritten_operands"], [])
    assert faults(guarded | {"shared": SHARED_MEMORY[89] + 1}, 89) == ["shared"]


def test_a_product_that_shuffles_its_columns_is_found_in_a_binary(planted):
    unguarded, guarded = planted[2:]
    assert (unguarded["column_runs"], guarded["column_runs"]) == ([4], [2])


def test_the_loops_of_quantised_products_and_of_deltanet_keep_their_counts():
    counts = kernel_counts.counts()
    assert counts["writes_to_operands_in_flight"] == 0
    assert counts["barriers_a_token_in_deltanet"] == 0
    # A taller tile's loop also copies more inputs for each weight.
    for form, limits in {"fp8": (7.5, 7.5), "int4": (4.5, 6.5), "nvfp4": (8, 9.5)}.items():
        by_rows = counts["instructions_a_weight"][form]
        assert by_rows[16] <= limits[0] and max(by_rows.values()) <= limits[1], counts


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_kernel_compiles_for_an_h100_without_a_fault():
    binaries = compile_for((90, ",".join(SWEPT), "bfloat16"))
    assert {b["kernel"] for b in binaries} == {kernel.fn.__name__ for kernel in declared_kernels()}
    assert [binary for binary in binaries if binary["late"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("arch", [100, 120])
def test_a_compiler_is_refused_exactly_if_it_fuses_attentions_sums(arch):
    target = arch, "Llama-3-8B", "bfloat16"
    binaries = run_report("compile_report", *target, "--kernels", "_attend", "_merge_spans")
    found = {fault for binary in binaries for fault in faults(binary, arch)}
    assert found == ({"fused_by_the_assembler"} if runtime.fuses_unasked(arch) else set())


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 120])
def test_quantised_weights_meet_in_the_instructions_that_widened_ones_do(arch):
    """Otherwise a row's bits would change when its batch reaches `WIDEN_ROWS`."""
    workloads = ",".join(kernel_counts.PRODUCTS.values())
    binaries = compile_for((arch, workloads, "bfloat16"), "_multiply")
    assert {binary["constants"]["BITS"] for binary in binaries} == {4, 8, None}
    assert {tuple(binary["column_runs"]) for binary in binaries} == {(2,)}


@pytest.mark.slow
@pytest.mark.parametrize("arch", [89, 120])
def test_attention_and_products_fit_the_shared_memory_of_smaller_gpus(arch):
    """These have heads of 128, 256 and 512, a cache of codes, latents, and the widest steps."""
    attending = "Llama-3-8B,DiffusionGemma-26B,fp8-cache-per-token,GLM-5"
    assert compile_for((arch, attending, "bfloat16"), "_attend", "_attend_latents")
    if arch == 89:
        multiplying = "GLM-5-fp8-block-mlp,GLM-5-int4-mlp"
        assert compile_for((arch, multiplying, "bfloat16"), "_multiply", "_multiply_grouped")
