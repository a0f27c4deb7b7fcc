"""Rows and call helpers that the draw and rank tests share."""

import random

import torch

from tokenshard.kernels.sampling import Filters

ALL_ONES = 2**64 - 1


def draw(kernels, scores, settings, noise=None):
    """`settings` has a dict of filters for each row, and `noise` an unsigned integer."""

    def column(name, off, dtype=torch.float64):
        return torch.tensor([row.get(name, off) for row in settings], dtype=dtype)

    filters = Filters(
        temperature=column("temperature", 1.0),
        min_p=column("min_p", 0.0),
        top_k=column("top_k", 0, torch.int64),
        top_p=column("top_p", 1.0),
    )
    signed = [n - (n >> 63 << 64) for n in noise or random_noise(len(settings))]
    return kernels.draw(scores, filters, torch.tensor(signed, dtype=torch.int64))


def random_noise(count):
    generator = random.Random(count)
    return [generator.getrandbits(64) for _ in range(count)]


def padded(row, vocab, copies=1):
    """[copies, vocab]: `row`, then minus infinity."""
    return torch.tensor([[*row, *[-torch.inf] * (vocab - len(row))]] * copies, dtype=torch.float32)


def peaked(rows, vocab):
    return torch.randn(rows, vocab) * 4


def nearly_flat(rows, vocab):
    """Scores that differ in their last few bits only."""
    return 7 + torch.randn(rows, vocab) * 1e-5


def tied(rows, vocab):
    """A few distinct values, among them both zeros."""
    return (torch.randn(rows, vocab) - 1).round()


def mostly_banned(rows, vocab):
    scores = torch.randn(rows, vocab).masked_fill(torch.rand(rows, vocab) < 0.9, -torch.inf)
    scores[:, vocab // 2] = 0.5
    return scores - 30


def ascending(rows, vocab):
    """Each score beats all before it: the worst case for a running cut-off."""
    return peaked(rows, vocab).sort().values


SHAPES = [peaked, nearly_flat, tied, mostly_banned, ascending]


def rank(kernels, scores, ids, k, kept=None, temperatures=None):
    temperature = torch.tensor(temperatures or [1.0] * len(scores), dtype=torch.float64)
    return kernels.rank(scores, kept, temperature, torch.as_tensor(ids, dtype=torch.int32), k)
