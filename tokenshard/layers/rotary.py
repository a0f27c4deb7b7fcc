"""The tables that attention reads by position: rotary angles, and factors on queries."""

import math

import msgspec
import numpy as np
import torch
from torch import Tensor

from tokenshard.api.config import Positive


class Llama3Scaling(msgspec.Struct, frozen=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class Rope(msgspec.Struct, frozen=True):
    """The frequency of each pair of a head's dimensions, and a factor on cosines and sines."""

    frequencies: tuple[float, ...]
    attention_factor: float


class QueryScaling(msgspec.Struct, frozen=True):
    """Queries are multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: Positive


def plain_rope(dim: int, theta: float, scaling: Llama3Scaling | None) -> Rope:
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    if scaling:
        turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    return Rope(tuple(frequencies.numpy().tolist()), 1.0)


def rotary_table(rope: Rope, positions: int) -> Tensor:
    """float32 [positions, 2 * len(rope.frequencies)]: cosines, then sines."""
    # Angles are rounded to float32, as they were in training.
    angles = np.arange(positions, dtype=np.float32)[:, None] * np.array(
        rope.frequencies, np.float32
    )
    # Rounding from float64 makes an entry independent of the table's length and the thread count.
    waves = [wave(angles, dtype=np.float64) * rope.attention_factor for wave in (np.cos, np.sin)]
    return torch.from_numpy(np.concatenate(waves, axis=1, dtype=np.float32))


def query_scales(scaling: QueryScaling, positions: int) -> Tensor:
    """float32 [positions]."""
    factors = 1 + scaling.beta * np.log1p(np.arange(positions) // scaling.period)
    return torch.from_numpy(factors.astype(np.float32))


def pairs_as_halves(rotary_dim: int, head_dim: int) -> list[int]:
    """The order of a head's dimensions in which rotating halves rotates what were adjacent pairs.

    Queries and keys may have any order, if they have the same.
    """
    return [*range(0, rotary_dim, 2), *range(1, rotary_dim, 2), *range(rotary_dim, head_dim)]


def halves_as_pairs(rotary_dim: int, head_dim: int) -> list[int]:
    """The inverse of `pairs_as_halves`."""
    return sorted(range(head_dim), key=pairs_as_halves(rotary_dim, head_dim).__getitem__)
