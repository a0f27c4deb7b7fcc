"""The tensors that hold the static scales and zero points of a layer's inputs."""

import dataclasses
import math
import re
from collections.abc import Iterable

import numpy as np

from tokenshard.kernels.quantised import Encoding
from tokenshard.kernels.rounding import Rounding
from tokenshard.weights.mapper import WeightsMapper
from tokenshard.weights.parameters import TensorSlice
from tokenshard.weights.stored import StoredTensor

# A stack of experts is a parameter and no module, so an underscore joins its name to the scale's.
_NAME = re.compile(r"(.*)[._](?:input|activation)_(scale|global_scale|zero_point)")


class InputScales:
    def __init__(self, stored: Iterable[StoredTensor], mapper: WeightsMapper) -> None:
        self._mapper = mapper
        self._tensors: dict[str, dict[str, StoredTensor]] = {}  # by kind and layer
        for tensor in stored:
            is_likely = "input_" in tensor.name or "activation_" in tensor.name
            match = is_likely and _NAME.fullmatch(tensor.name)
            if match and (weight := mapper(f"{match[1]}.weight")):
                self._tensors.setdefault(match[2], {})[weight.removesuffix(".weight")] = tensor

    def complete(self, part: TensorSlice, scheme: Rounding) -> Rounding:
        """`scheme` with the numbers of a weight's layer, from the first of its places to have any.

        Raises ValueError, with a message that continues a sentence about the weight.
        """
        is_nvfp4 = scheme.encoding is Encoding.E2M1
        if not (scheme.is_static or is_nvfp4):
            return scheme
        scale = self._read(part, "global_scale") if is_nvfp4 else None
        if scale is None and (scale := self._read(part, "scale")) and is_nvfp4:
            scale = float(np.float32(1) / np.float32(scale))  # ModelOpt stores the inverse.
        zero_point = 0.0 if scheme.symmetric else self._read(part, "zero_point")
        if scale is None or zero_point is None:
            missing = "input_scale" if scale is None else "input_zero_point"
            raise ValueError(f"has no {missing}, which config.json's scheme for its inputs needs")
        if not 0 < scale < math.inf:
            raise ValueError(f"has an input scale of {scale}, so it was never calibrated")
        return dataclasses.replace(scheme, scale=scale, zero_point=zero_point)

    def _read(self, part: TensorSlice, kind: str) -> float | None:
        by_layer = self._tensors.get(kind, {})
        for place in self._mapper.locations(part) if by_layer else ():
            if tensor := by_layer.get(place.name.removesuffix(".weight")):
                break
        else:
            return None
        values, expert = tensor[()].float().numpy(), place.expert
        if expert is not None and values.size > 1:
            values = values[expert : expert + 1]
        if len(numbers := set(values.ravel().tolist())) != 1:
            raise ValueError(f"has {tensor.name} of shape {list(tensor.shape)}, not one number")
        return numbers.pop()
