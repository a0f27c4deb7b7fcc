"""Random quantised weights, in each form that a checkpoint can give the kernels."""

import torch

from tokenshard.kernels.quantised import Encoding, QuantisedWeight
from tokenshard.utils import cdiv

FORMS = {  # encoding, group, dtype of the scales, and what else there is
    "int4": (Encoding.INT4, 128, torch.bfloat16, None),
    "int8-zero-points": (Encoding.INT8, 24, torch.float32, "zero_points"),
    "fp8-block": (Encoding.E4M3, 128, torch.float32, None),
    "nvfp4-modelopt": (Encoding.E2M1, 16, torch.uint8, "multiplies"),
    "nvfp4-compressed-tensors": (Encoding.E2M1, 16, torch.uint8, "divides"),
    "int4-zero-points": (Encoding.INT4, 24, torch.float16, "zero_points"),
    "int8-channel": (Encoding.INT8, None, torch.bfloat16, None),
    "fp8-channel": (Encoding.E4M3, None, torch.float32, None),
    "fp8-fnuz": (Encoding.E4M3_FNUZ, None, torch.float32, None),
    "mxfp4": (Encoding.E2M1, 32, torch.bfloat16, None),
    "fp8-e5m2": (Encoding.E5M2, None, torch.float16, None),
}


def quantised_weight(form, rows, columns, dtype=torch.float32):
    """Its weights are of the order of `columns ** -0.5`, and it has every finite code."""
    encoding, group, scale_dtype, extra = FORMS[form]
    group = min(group or columns, columns)
    values, grid = encoding.values(), (rows, cdiv(columns, group))
    codes = torch.randint(256, (rows, cdiv(columns * encoding.bits, 8)), dtype=torch.uint8)
    if encoding.bits == 8:
        codes = torch.where(values.isfinite()[codes.long()], codes, 0)
    unit = columns**-0.5 / values.nan_to_num(0, 0, 0).max()
    scales, optional = (torch.randn(grid) * unit).to(scale_dtype), {}
    if extra == "zero_points":
        limit = len(values) // 2
        optional = {"zero_points": torch.randint(-limit, limit, grid, dtype=torch.int8)}
    elif extra:
        scales = torch.randint(127, grid, dtype=torch.uint8)
        overall, divides = (0.5 + torch.rand(rows, 1)) * unit / 448, extra == "divides"
        optional = {"global_scales": 1 / overall if divides else overall, "divides": divides}
    return QuantisedWeight(encoding, columns, group, codes, scales, **optional, dtype=dtype)
