"""The CPU's recordings: tables of operations with planned buffers."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

from tokenshard.kernels import cpu
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cpu import memory, stealing

CPU, WIDTH = torch.device("cpu"), 40


def chain(x, layers, between=lambda x: x):
    """The work of `layers` gated products with residual norms, and the layers themselves."""
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(2 * WIDTH, WIDTH, generator=generator) for _ in range(layers)]
    linears = [cpu.prepare_linear(weight, None, torch.float32) for weight in weights]
    gain = torch.ones(WIDTH)

    def work():
        y, residual = x, cpu.run_torch(torch.zeros_like, x, WIDTH)
        for linear in linears:
            y, residual = cpu.add_rms_norm(y, residual, gain, 1e-6)
            y = between(cpu.activate(linear(y), Activation.SILU))
        return y

    return work, linears


@pytest.mark.parametrize("between", [False, True], ids=["one table", "cut by torch calls"])
def test_a_replay_has_the_bits_of_eager_calls_at_any_row_count(between):
    def halve(y):
        return cpu.run_torch(lambda rows: rows / 2, y, WIDTH) if between else y

    x = torch.zeros(30, WIDTH)
    work, _ = chain(x, 3, halve)
    [replay] = cpu.record([work], CPU)
    for rows in 30, 1, 13:
        x.normal_()
        assert torch.equal(replay(rows), work()[:rows])


def test_a_replay_is_right_with_more_or_fewer_threads_than_it_was_recorded_for():
    work, _ = chain(torch.randn(30, WIDTH), 3)
    expected, threads = work(), torch.get_num_threads()
    try:
        for recorded, replayed in (5, 1), (1, 2):
            torch.set_num_threads(recorded)
            [replay] = cpu.record([work], CPU)
            torch.set_num_threads(replayed)
            assert torch.equal(replay(30), expected)
    finally:
        torch.set_num_threads(threads)


def test_a_part_takes_its_own_items_and_then_those_of_slower_parts(monkeypatch):
    monkeypatch.setattr(stealing, "threads", lambda: 3)
    cursors = stealing.cursors()
    take = numba.njit(lambda cursors, part: stealing.take(cursors, 7, part))
    for _ in range(2):  # A replay finds the cursors as they were recorded.
        taken = [take(cursors, part) for part in (0, 2, 1, 1, 1, 1, 1, 1, 0, 2)]
        assert taken == [0, 4, 2, 3, 5, 6, 1, -1, -1, -1]


def test_a_replay_uses_weights_that_were_filled_in_later():
    work, [linear] = chain(torch.randn(4, WIDTH), 1)
    [replay] = cpu.record([work], CPU)
    before = replay(4).clone()
    linear.fill(torch.randn(2 * WIDTH, WIDTH))
    assert torch.equal(replay(4), work())
    assert not torch.equal(replay(4), before)


def test_more_layers_take_no_more_buffers():
    def addresses(layers):
        seen = set()
        work, _ = chain(
            torch.zeros(30, WIDTH), layers, lambda y: seen.add(y.numpy().ctypes.data) or y
        )
        cpu.record([work], CPU)
        return len(seen)

    assert addresses(30) == addresses(10) < 5


def test_torch_arithmetic_that_a_replay_would_miss_is_refused():
    work, _ = chain(torch.zeros(4, WIDTH), 1, lambda y: y * 2)
    with pytest.raises(RuntimeError, match="mul cannot be recorded"):
        cpu.record([work], CPU)
    assert work().shape == (4, WIDTH)  # the failed recording has ended


def test_small_weights_lie_in_order_in_one_array_that_goes_with_the_last_of_them():
    def in_a_new_thread():
        first, second = memory.floats(1000), memory.floats(3)
        assert 4000 <= second.ctypes.data - first.ctypes.data < 4200
        assert first.ctypes.data % 64 == second.ctypes.data % 64 == 0
        arena = weakref.ref(first.base)
        del first
        assert arena() is second.base
        del second
        assert arena() is None

    with ThreadPoolExecutor(1) as pool:
        pool.submit(in_a_new_thread).result()
