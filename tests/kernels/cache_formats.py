"""Caches of each format, and what compressed-tensors makes of the same keys and values."""

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from tokenshard.kernels.cache_formats import CODES

FP8 = {"num_bits": 8, "type": "float"}


def library_codes(x, scale=None):
    """The codes and scales of `x` [tokens, heads, dim], for `scale` [heads] or else by token."""
    x = x.float().transpose(0, 1)[None]  # as the library's attention has it
    if scale is None:
        args = QuantizationArgs(**FP8, strategy="token", dynamic=True)
        scale, _ = compute_dynamic_scales_and_zp(x, args, None)
    else:
        args, scale = QuantizationArgs(**FP8, strategy="attn_head"), scale[:, None, None]
    codes = quantize(x, scale, None, args, dtype=torch.float8_e4m3fn)
    return codes[0].transpose(0, 1), scale.expand_as(x)[0, :, :, 0].T


def as_cached(x, dtype, scale=None):
    """`x` [tokens, heads, dim] in float64, once a cache of `dtype` has rounded it."""
    if dtype != CODES:
        return x.to(dtype).double()
    codes, scales = library_codes(x, scale)
    return codes.double() * scales.double()[:, :, None]


def hard_values():
    """Each code's value, each tie between two codes, their neighbours, and values out of range."""
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    points = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.tensor([464, 1e-30, 3e38])])
    near = torch.cat([points, *(points.nextafter(torch.tensor(end)) for end in (0.0, torch.inf))])
    return torch.cat([near, -near])
