"""The stand-ins for a GPU, under which the interpreted tests run, each catch a planted fault."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.every_kernel import CHECKED, MODELLED, MULTIPLIES, PROPERTY, EveryKernel
from tests.kernels.memory_checker import name_of
from tests.kernels.workloads import declared_kernels
from tokenshard.kernels.cuda import prepare_linear, runtime

pytestmark = pytest.mark.skipif(not runtime.INTERPRETED, reason="they are part of the interpreter")
FAULTS = AssertionError, triton.runtime.errors.InterpreterError


@runtime.kernel()
def _copy(source, target, first_read, read_stride, write_stride, ATOMIC: tl.constexpr):
    at = tl.arange(0, 4)
    values = tl.load(source + first_read + tl.program_id(0) * read_stride + at)
    if ATOMIC:
        tl.atomic_add(target + tl.program_id(0) * write_stride + at, values)
    else:
        tl.store(target + tl.program_id(0) * write_stride + at, values)


def copy(source, target, first_read=0, read_stride=4, write_stride=4, atomic=False, programs=2):
    arguments = source, target, first_read, read_stride, write_stride
    runtime.launch(_copy, (programs,), *arguments, ATOMIC=atomic)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"first_read": 1}, r"program \(1, 0, 0\) reads bytes 20 to 36 of `source`, which has 32"),
        ({"first_read": -1}, "reads bytes -4 to 12 of `source`"),
        ({"read_stride": 8}, "reads bytes 32 to 48 of `source`"),  # These lie in `target`.
        ({"write_stride": 5}, "writes bytes 20 to 36 of `target`"),
        ({"write_stride": 5, "atomic": True}, "atomically changes bytes 20 to 36 of `target`"),
        ({"write_stride": 3}, "a race for byte 12 of `target`"),
    ],
)
def test_an_access_out_of_bounds_or_a_shared_write_is_caught(mistake, message):
    source, target = torch.arange(32.0).view(4, 8)[1:3]
    copy(source, target)
    assert torch.equal(source, target)
    with pytest.raises(FAULTS, match=message):
        copy(source, target, **mistake)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_read_of_what_another_program_writes_is_caught(atomic):
    x = torch.arange(12.0)
    copy(x, x, atomic=atomic)  # Each program keeps to its own elements.
    with pytest.raises(FAULTS, match=r"a race for .* program \(1, 0, 0\) reads"):
        copy(x, x[4:], atomic=atomic)


def test_programs_may_share_reads_and_atomics():
    target = torch.zeros(4)
    copy(torch.ones(4), target, read_stride=0, write_stride=0, atomic=True)
    assert target.tolist() == [2] * 4


def test_an_offset_that_overflows_32_bits_is_caught():
    source = torch.empty(2**31 + 4, dtype=torch.uint8)
    with pytest.raises(FAULTS, match="reads bytes -2147483648 to"):
        copy(source, source.new_empty(12), read_stride=2**30, programs=3)


def test_a_tile_that_starts_elsewhere_changes_bits_only_on_tensor_cores():
    """Leading zeros leave a plain sum as it was, but make other terms meet in an instruction."""
    torch.manual_seed(0)
    x, weight = torch.randn(4, 24).bfloat16(), torch.randn(64, 24).bfloat16()

    def product(dtype, zeros):
        inputs, weights = (torch.nn.functional.pad(t.to(dtype), (zeros, 0)) for t in (x, weight))
        return prepare_linear(weights, None, torch.float32)(inputs)

    assert torch.equal(product(torch.float32, 8), product(torch.float32, 0))
    assert torch.equal(product(torch.bfloat16, 16), product(torch.bfloat16, 0))
    assert not torch.equal(product(torch.bfloat16, 8), product(torch.bfloat16, 0))


def test_a_kernel_that_escapes_a_stand_in_fails_the_run():
    unrun, unmodelled, *rest = sorted(name_of(kernel.fn) for kernel in declared_kernels())
    plugin = EveryKernel()

    def status_after(*met):
        plugin.pytest_runtest_logreport(SimpleNamespace(user_properties=[(PROPERTY, met)]))
        plugin.pytest_sessionfinish(session := SimpleNamespace(exitstatus=pytest.ExitCode.OK))
        return session.exitstatus

    assert status_after(*((name, CHECKED) for name in (unmodelled, *rest)))
    assert status_after((unrun, CHECKED)) == pytest.ExitCode.OK
    assert status_after((unmodelled, MULTIPLIES))
    assert status_after((unmodelled, MODELLED)) == pytest.ExitCode.OK
