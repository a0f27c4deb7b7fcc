"""The table of rotary position angles."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenshard.schema.model import ModelSpec


def rotary_table(spec: ModelSpec, positions: int) -> Tensor:
    """float32 [positions, head_dim]: cosines, then sines."""
    # Angles are rounded to float32, as they were in training.
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
    frequencies = 1.0 / spec.rope_theta**exponents
    if scaling := spec.rope_scaling:
        turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    # Rounding from float64 makes an entry independent of the table's length and the thread count.
    wide = angles.numpy().astype(np.float64)
    return torch.from_numpy(np.concatenate([np.cos(wide), np.sin(wide)], axis=1, dtype=np.float32))
