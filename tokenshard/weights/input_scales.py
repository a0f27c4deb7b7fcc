"""The tensors that hold the static scales and zero points of a layer's inputs."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tokenshard.kernels.quantised import Encoding
from tokenshard.kernels.rounding import Rounding
from tokenshard.weights.mapper import Location
from tokenshard.weights.names import Rename
from tokenshard.weights.stored import StoredTensor

# A stack of experts is a parameter and no module, so an underscore joins its name to the scale's.
_NAME = re.compile(r"(.*)[._](?:input|activation)_(scale|global_scale|zero_point)")


class InputScales:
    def __init__(self, stored: Iterable[StoredTensor], rename: Rename) -> None:
        self._tensors: dict[tuple[str, str], StoredTensor] = {}  # by layer and kind
        for tensor in stored:
            match = _NAME.fullmatch(tensor.name)
            if match and (weight := rename(f"{match[1]}.weight")):
                self._tensors[weight.removesuffix(".weight"), match[2]] = tensor

    def complete(self, places: Sequence[Location], scheme: Rounding) -> Rounding:
        """`scheme` with the numbers of a weight's layer, from the first of its places to have any.

        Raises ValueError, with a message that continues a sentence about the weight.
        """
        is_nvfp4 = scheme.encoding is Encoding.E2M1
        if not (scheme.is_static or is_nvfp4):
            return scheme
        scale = self._read(places, "global_scale") if is_nvfp4 else None
        if scale is None and (scale := self._read(places, "scale")) and is_nvfp4:
            scale = float(np.float32(1) / np.float32(scale))  # ModelOpt stores the inverse.
        zero_point = 0.0 if scheme.symmetric else self._read(places, "zero_point")
        if scale is None or zero_point is None:
            missing = "input_scale" if scale is None else "input_zero_point"
            raise ValueError(f"has no {missing}, which config.json's scheme for its inputs needs")
        if not 0 < scale < math.inf:
            raise ValueError(f"has an input scale of {scale}, so it was never calibrated")
        return dataclasses.replace(scheme, scale=scale, zero_point=zero_point)

    def _read(self, places: Sequence[Location], kind: str) -> float | None:
        keys = {(place.name.removesuffix(".weight"), kind): place.expert for place in places}
        if not (key := next((key for key in keys if key in self._tensors), None)):
            return None
        tensor, expert = self._tensors[key], keys[key]
        values = tensor[()].float()
        if expert is not None and values.numel() > 1:
            values = values[expert : expert + 1]
        if values.unique().numel() != 1:
            raise ValueError(f"has {tensor.name} of shape {list(tensor.shape)}, not one number")
        return values.flatten()[0].item()
