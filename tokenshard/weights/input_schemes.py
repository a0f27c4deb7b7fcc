"""Reads how a `quantization_config` rounds the inputs of its quantised layers.

Each function raises NotImplementedError, with the name of what cannot be applied.
"""

import math
from typing import Any

import msgspec

from tokenshard.kernels.quantised import ENCODINGS, Encoding
from tokenshard.kernels.rounding import Rounding

_NVFP4_GROUP = 16
_FBGEMM_MAX_MAGNITUDE = 1200.0
# These keys tell how static scales were found, or repeat what follows from the others.
_DESCRIPTIVE = "observer", "observer_kwargs", "zp_dtype", "actorder"


class _Activations(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    dynamic: bool | str = False
    scale_dtype: str | None = None


def of_compressed_tensors(declared: dict[str, Any]) -> Rounding:
    """`declared` is a group's `input_activations`."""
    for key, value in declared.items():
        if value and key not in (*_Activations.__struct_fields__, *_DESCRIPTIVE):
            raise NotImplementedError(f"input_activations with {key}")
    given = msgspec.convert(declared, _Activations, strict=False)
    size = given.group_size if (given.group_size or 0) > 0 else None
    strategy = (given.strategy or ("group" if size else "tensor")).lower()
    encoding = ENCODINGS.get((given.type.lower(), given.num_bits))
    scale_dtype = (given.scale_dtype or "").removeprefix("torch.")

    if encoding is Encoding.E2M1:
        is_nvfp4 = strategy == "tensor_group" and scale_dtype in ("", "float8_e4m3fn")
        if is_nvfp4 and given.dynamic and given.symmetric and size:
            return Rounding(encoding, group=size)
    elif encoding is not None and (given.symmetric or encoding.is_integer):
        if strategy == "tensor" and not given.dynamic:
            return Rounding(encoding, is_static=True, symmetric=given.symmetric)
        # A dynamic scale for the whole tensor would depend on the batch, so each token has one.
        is_known = strategy in ("tensor", "token") or (strategy == "group" and size)
        if is_known and given.dynamic and scale_dtype in ("", "float32"):
            group = size if strategy == "group" else None
            return Rounding(encoding, group=group, symmetric=given.symmetric)
    kind = f"{'dynamic' if given.dynamic else 'static'} {given.type}{given.num_bits}"
    details = [f"strategy {strategy}", scale_dtype and f"{scale_dtype} scales"]
    details += [] if given.symmetric else ["asymmetric"]
    raise NotImplementedError(f"input_activations in {kind}, {', '.join(filter(None, details))}")


def of_modelopt(algorithm: str, group_size: int | None) -> Rounding | None:
    return {
        "NVFP4": Rounding(Encoding.E2M1, group=group_size or _NVFP4_GROUP),
        "FP8": Rounding(Encoding.E4M3, is_static=True),
        "FP8_PER_CHANNEL_PER_TOKEN": Rounding(Encoding.E4M3),
    }.get(algorithm)


def of_fp8(scheme: str | None, scale_format: str | None, group: int | None) -> Rounding:
    """The method `fp8`. `group` is the width of the weights' blocks, if they have any."""
    if scale_format not in (None, "float", "ue8m0"):
        raise NotImplementedError(f"scale_fmt {scale_format}")
    match (scheme or "dynamic").lower():
        case "dynamic":
            return Rounding(Encoding.E4M3, group=group, power_of_two=scale_format == "ue8m0")
        case "static":
            return Rounding(Encoding.E4M3, is_static=True)
    raise NotImplementedError(f"activation_scheme {scheme}")


def of_fbgemm(upper_bound: float | None) -> Rounding:
    bound = _FBGEMM_MAX_MAGNITUDE if upper_bound is None else upper_bound
    if not 0 < bound <= math.inf:
        raise NotImplementedError(f"activation_scale_ub {bound}")
    return Rounding(Encoding.E4M3, max_magnitude=bound)
