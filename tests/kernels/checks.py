"""Comparisons that the kernel tests share."""

import dataclasses

import torch

# Half types allow two units in the last place; float32 leaves room for the error of a long sum.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def assert_near(actual, expected):
    """`actual` is the float64 `expected`, of order 1, as nearly as its own dtype allows."""
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    torch.testing.assert_close(actual.view(integers), expected.view(integers), rtol=0, atol=0)


def assert_same_rows(part, whole, rows):
    """Every field of the result `part` has the bits of those rows of the result `whole`."""
    for field in dataclasses.fields(part):
        assert_same_bits(getattr(part, field.name), getattr(whole, field.name)[rows])


def strided(scores):
    """The same scores inside a wider buffer, unaligned, and surrounded by larger values."""
    rows, vocab = scores.shape
    view = torch.full((rows, vocab + 131), 1e9)[:, 3 : 3 + vocab]
    return view.copy_(scores)
