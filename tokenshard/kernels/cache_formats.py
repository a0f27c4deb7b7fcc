"""The formats of cached keys and values, in both backends.

A cache holds floats of any width, or the E4M3 codes of `value / scale`. Codes are the nearest, with
ties to even, and a value beyond their range gets the last. A value that is not finite becomes NaN.

The scales of a cache of codes are float32, with an entry for keys and one for values:

- Static scales are [2, KV heads], and are only read.
- Otherwise they are [blocks, 2, KV heads, positions]. Writing a head sets its scale, such that its
  largest magnitude gets the last code.

A latent cache counts as one head, with the latent as its key and the rotary part as its value.
"""

import torch
from torch import Tensor

from tokenshard.kernels import rounding

CODES = torch.uint8  # Few operations take torch's FP8 types, and older GPUs take none.
LARGEST = rounding.E4M3.high
NAN_CODE = 0x7F
SCALE_OF_ZEROS = rounding.LEAST_SCALE


def are_per_token(scales: Tensor | None) -> bool:
    return scales is not None and scales.ndim == 4
