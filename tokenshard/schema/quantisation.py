"""The weight formats that a checkpoint's `quantization_config` may declare."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from tokenshard.schema.errors import ConfigError

_SUPPORTED = "FP8, and int8 and int4 from compressed-tensors"
_FORMATS = "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"

Size = Annotated[int, msgspec.Meta(ge=1)]


class Scheme(NamedTuple):
    """A weight is `(value - zero point) * scale`, with a scale for each block of the matrix."""

    type: Literal["int", "float"]
    bits: int
    block: tuple[int | None, int | None]  # rows and columns; None is all of them
    symmetric: bool = True  # so there are no zero points


_PER_TENSOR, _PER_CHANNEL = (None, None), (1, None)


class _Weights(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    quant_method: str
    weight_block_size: tuple[Size, Size] | None = None
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def schemes_of(config: dict[str, Any], source: object) -> set[Scheme]:
    """The schemes in a config.json, read from `source`. Any that cannot be loaded is refused."""
    if not (declared := config.get("quantization_config")):
        return set()
    try:
        return _schemes(msgspec.convert(declared, _Config))
    except msgspec.ValidationError as error:
        raise ConfigError(f"cannot use the quantization_config of {source}: {error}") from error
    except NotImplementedError as error:
        raise ConfigError(
            f"{source} describes a quantised model ({error}), which is not supported; "
            f"supported are {_SUPPORTED}"
        ) from None


def _schemes(config: _Config) -> set[Scheme]:
    if config.quant_method in ("fp8", "fbgemm_fp8"):
        block = config.weight_block_size
        return {Scheme("float", 8, b) for b in ([block] if block else [_PER_TENSOR, _PER_CHANNEL])}
    if config.quant_method != "compressed-tensors":
        raise NotImplementedError(config.quant_method)
    if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise NotImplementedError(f"compressed-tensors {sparsity}")
    if config.transform_config:
        raise NotImplementedError("compressed-tensors with transforms")
    groups = (config.config_groups or {}).values()
    return {_scheme(g.weights, g.format or config.format) for g in groups if g.weights}


def _scheme(weights: _Weights, storage: str | None) -> Scheme:
    if storage not in _FORMATS:
        raise NotImplementedError(f"compressed-tensors {storage}")
    block: tuple[int | None, int | None]
    match weights:
        case _Weights(strategy="tensor"):
            block = _PER_TENSOR
        case _Weights(strategy="channel"):
            block = _PER_CHANNEL
        case _Weights(strategy="group", group_size=int(size)) if size > 0:
            block = 1, size
        case _Weights(strategy="block", block_structure=(rows, columns)):
            block = rows, columns
        case _:
            raise NotImplementedError(f"compressed-tensors, strategy {weights.strategy}")
    match weights.type, weights.num_bits:
        case "int", 4 | 8:
            return Scheme("int", weights.num_bits, block, weights.symmetric)
        case "float", 8:
            return Scheme("float", 8, block, weights.symmetric)
    raise NotImplementedError(f"compressed-tensors {weights.type}{weights.num_bits}")
