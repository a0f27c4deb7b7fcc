"""The weight formats that a checkpoint's `quantization_config` may declare."""

import dataclasses
import enum
import functools
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from tokenshard.api.errors import ConfigError
from tokenshard.kernels.rounding import Rounding
from tokenshard.weights import input_schemes

_SUPPORTED = "FP8, NVFP4, MXFP4, AWQ, GPTQ, and int8 and int4 from compressed-tensors"
_UNCOMPRESSED = "dense", "fakequant"
_COMPRESSED = (
    *("int-quantized", "float-quantized", "naive-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
# These keys tell how the scales were found, or repeat a dtype that the file gives.
_DESCRIPTIVE = "observer", "observer_kwargs", "scale_dtype", "zp_dtype"
_PER_TENSOR, _PER_CHANNEL = (None, None), (1, None)
_FP8_BLOCK = 128  # transformers assumes blocks of this size where an `fp8` config names none.

Size = Annotated[int, msgspec.Meta(ge=1)]


class Layout(enum.Enum):
    """How a matrix is stored. All but the first have inputs on the first axis."""

    ROWS = enum.auto()
    AWQ = enum.auto()
    GPTQ_V2 = enum.auto()
    GPTQ = enum.auto()  # Each zero point is stored less one.
    GPTQ_MODEL = enum.auto()  # The same, but a zero point of 0 borrows from the next in its word.


class Scheme(NamedTuple):
    """A weight is `(value - zero point) * scale`, with a scale for each block of the matrix.

    4-bit floats are NVFP4, whose scales also have one global scale for the matrix, or MXFP4.
    """

    type: Literal["int", "float"]
    bits: int
    block: tuple[int | None, int | None]  # rows and columns; None is all of them
    symmetric: bool = True  # so there are no zero points
    reordered: bool = False  # so `g_idx` gives each column's group
    is_mx: bool = False  # so scales are powers of two, and there is no global scale
    layout: Layout = Layout.ROWS


_MXFP4 = Scheme("float", 4, (1, 32), is_mx=True)


class _Targets:
    """Names of layers, `re:` patterns and classes. A config may list thousands."""

    def __init__(self, targets: Collection[str]) -> None:
        self._all = set(targets)
        self._patterns = sorted(target for target in targets if target.startswith("re:"))

    def matching(self, names: Collection[str]) -> list[str]:
        """As in compressed-tensors, a name comes before a pattern, and a pattern before a class."""
        if not self._all:
            return []
        kind = "Embedding" if any("embed_tokens" in name for name in names) else "Linear"
        patterns = [t for t in self._patterns if any(re.match(t[3:], name) for name in names)]
        return [t for t in (*sorted(names), *patterns, kind) if t in self._all]


class Schemes(msgspec.Struct, frozen=True, dict=True):
    """What a config says about a model's quantisation."""

    method: str
    declared: list[Scheme]
    targets: dict[str, Scheme | None] = {}  # by layer name, class name or `re:` pattern
    ignore: list[str] = []
    floats: Literal["unrounded", "final"] | None = None
    """Whether float weights with scales beside them are final, or have yet to be rounded. None
    means that there should be no such weights.
    """
    kv_cache: Any = None  # what the config asks of the KV cache, in its own words
    inputs: dict[str, Rounding | None] = {}  # by target, without each layer's static numbers
    unsupported_inputs: str | None = None  # what the config asks of activations, and we cannot do

    @property
    def quantises_activations(self) -> bool:
        return bool(self.unsupported_inputs) or any(self.inputs.values())

    def of_inputs(self, names: Collection[str], scales: tuple[int, ...]) -> Rounding | None:
        """How a quantised layer rounds its inputs. `scales` is the shape of its weight's scales.

        Raises ValueError, with a message that continues a sentence about the weight.
        """
        if self.unsupported_inputs:
            raise ValueError(f"is part of a model with {self.unsupported_inputs}")
        if not self.quantises_activations or self._ignored.matching(names):
            return None
        found = self._rounded.matching(names)
        if not found and len(set(self.inputs.values())) > 1:
            raise ValueError("matches no target in config.json, so its inputs' scheme is not known")
        rounding = self.inputs[found[0] if found else next(iter(self.inputs))]
        has_blocks = self.method == "fp8" and len(scales) == 2 and scales[1] > 1
        if rounding and has_blocks and not (rounding.group or rounding.is_static):
            return _in_fp8_blocks(rounding)
        return rounding

    def of_layer(self, names: Collection[str]) -> Scheme | None:
        """The scheme of the layer that goes by these names, if it has one."""
        found = self._targeted.matching(names)
        return self.targets[found[0]] if found and not self._ignored.matching(names) else None

    def mentions(self, names: Collection[str]) -> bool:
        return bool(self._targeted.matching(names) or self._ignored.matching(names))

    @functools.cached_property
    def _targeted(self) -> _Targets:
        return _Targets(self.targets)

    @functools.cached_property
    def _ignored(self) -> _Targets:
        return _Targets(self.ignore)

    @functools.cached_property
    def _rounded(self) -> _Targets:
        return _Targets(self.inputs)

    @property
    def method_names(self) -> list[str]:
        """The values of the `quantization` setting that describe this model."""
        kinds = {(scheme.type, scheme.bits) for scheme in self.declared}
        is_fp8, is_modelopt = kinds == {("float", 8)}, self.method == "modelopt"
        fits = {
            self.method: True,
            self.method.replace("-", "_"): True,
            f"{self.method}_marlin": self.method in ("awq", "gptq"),
            "moe_wna16": self.method in ("awq", "gptq"),
            "int8": kinds == {("int", 8)} and self.quantises_activations,
            "modelopt_fp4": is_modelopt and ("float", 4) in kinds,
            "modelopt_fp8": is_modelopt and is_fp8,
            "modelopt_mixed": is_modelopt and len(kinds) > 1,
        }
        return [name for name in fits if fits[name]] + ["fp8"] * (is_fp8 and "fp8" not in fits)


@functools.cache
def _in_fp8_blocks(rounding: Rounding) -> Rounding:
    return dataclasses.replace(rounding, group=_FP8_BLOCK)


class _Weights(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None
    format: str | None = None


class _ModelOptLayer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: Size | None = None


class _ModelOpt(_ModelOptLayer):
    quantized_layers: dict[str, _ModelOptLayer] = {}
    config_groups: dict[str, _Group] | None = None
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None


class _Transposed(msgspec.Struct):
    """AWQ's or GPTQ's settings."""

    bits: int
    group_size: int = 128
    sym: bool = True
    zero_point: bool = True
    desc_act: bool = False
    static_groups: bool = False
    # Each of these four may name the layout.
    version: str | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    is_marlin_format: bool = False
    backend: str | None = None
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any] | None] | None = None  # other settings for some layers
    meta: dict[str, Any] | None = None


class _Config(msgspec.Struct):
    quant_method: str
    weight_block_size: tuple[Size, Size] | None = None
    activation_scheme: str | None = None
    activation_scale_ub: float | None = None
    scale_fmt: str | None = None
    format: str | None = None
    quantization_status: str | None = None
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def schemes_of(config: dict[str, Any], source: object) -> Schemes | None:
    """The schemes in a config.json, read from `source`. Any that cannot be loaded is refused."""
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    if not config.get(key):
        return None
    try:
        declared = msgspec.convert(config[key], dict[str, Any])
        if key == "compression_config":  # as llm-compressor wrote it until late 2024
            declared = {"quant_method": "compressed-tensors"} | declared
        # Its first releases put the schemes one level further down.
        declared |= msgspec.convert(declared.get("quantization_config") or {}, dict[str, Any])
        # ModelOpt 0.31 names its algorithm, but no method.
        method = declared.get("quant_method", "modelopt" if "quant_algo" in declared else None)
        if str(method).startswith("modelopt"):
            declared |= msgspec.convert(declared.get("quantization") or {}, dict[str, Any])
            return _modelopt(msgspec.convert(declared, _ModelOpt, strict=False))
        if str(method).lower() in ("awq", "gptq"):
            return _transposed(str(method).lower(), declared)
        return _schemes(msgspec.convert(declared, _Config, strict=False))
    except (msgspec.ValidationError, re.error) as error:
        raise ConfigError(f"cannot use the {key} of {source}: {error}") from error
    except NotImplementedError as error:
        raise ConfigError(
            f"{source} describes a quantised model ({error}), which is not supported; "
            f"supported are {_SUPPORTED}"
        ) from None


def _schemes(config: _Config) -> Schemes:
    match config.quant_method:
        case "fp8" | "fbgemm_fp8":
            # Without a block size, vLLM writes scales by tensor or channel, and transformers by
            # block. The shape of the scales tells which it is.
            block = config.weight_block_size
            blocks = [block] if block else [_PER_TENSOR, _PER_CHANNEL, (_FP8_BLOCK, _FP8_BLOCK)]
            declared = [Scheme("float", 8, block) for block in blocks]
            schemes = Schemes(config.quant_method, declared, kv_cache=config.kv_cache_scheme)
            return _with_inputs(schemes, lambda: {"Linear": _fp8_inputs(config)})
        case "mxfp4":
            return Schemes("mxfp4", [_MXFP4])
        case "compressed-tensors" | "sparseml":
            return _compressed_tensors(config)
    raise NotImplementedError(config.quant_method)


def _fp8_inputs(config: _Config) -> Rounding:
    if config.quant_method == "fbgemm_fp8":
        return input_schemes.of_fbgemm(config.activation_scale_ub)
    group = config.weight_block_size[1] if config.weight_block_size else None
    return input_schemes.of_fp8(config.activation_scheme, config.scale_fmt, group)


def _with_inputs(schemes: Schemes, read: Callable[[], dict[str, Rounding | None]]) -> Schemes:
    """A model whose activations cannot be rounded may still run with its weights alone."""
    try:
        return msgspec.structs.replace(schemes, inputs=read())
    except NotImplementedError as error:
        return msgspec.structs.replace(schemes, unsupported_inputs=str(error))


def _transposed(method: str, declared: dict[str, Any]) -> Schemes:
    for key in "rotation", "adapter", "activation":  # GPTQModel's additions to the maths
        if declared.get(key):
            raise NotImplementedError(f"{method} with {key}")
    old_keys = {"w_bit": "bits", "q_group_size": "group_size"}  # of AWQ's quant_config.json
    declared = {old_keys.get(key, key): value for key, value in declared.items()}
    config = msgspec.convert(declared, _Transposed, strict=False)

    names = [config.format, config.checkpoint_format, "marlin" * config.is_marlin_format]
    if method == "awq":
        names += [config.version, "llm-awq" * (config.backend == "llm-awq")]
    given = {name.lower() for name in names if name}
    if unknown := given - ({"gemm"} if method == "awq" else {"gptq", "gptq_v2"}):
        raise NotImplementedError(f"{method} in the format {min(unknown)}")
    if len(given) > 1:
        raise NotImplementedError("gptq whose format and checkpoint_format differ")
    if config.pack_dtype != "int32":
        raise NotImplementedError(f"{method} with pack_dtype {config.pack_dtype}")
    if method == "awq":
        layout, symmetric = Layout.AWQ, not config.zero_point
    elif "gptq_v2" in given:
        layout, symmetric = Layout.GPTQ_V2, config.sym
    else:
        is_gptqmodel = "gptqmodel" in str((config.meta or {}).get("quantizer")).lower()
        layout, symmetric = Layout.GPTQ_MODEL if is_gptqmodel else Layout.GPTQ, config.sym

    has_order = method == "gptq" and config.desc_act and not config.static_groups
    # The shapes of a layer's tensors tell which of these sizes it has.
    schemes = dict[Scheme, None]()
    for changes in {}, *(config.dynamic or {}).values():
        own = msgspec.convert(declared | (changes or {}), _Transposed, strict=False)
        if own.bits not in ((4,) if method == "awq" else (4, 8)):
            raise NotImplementedError(f"{method} with {own.bits} bits")
        if own.group_size < 1 and own.group_size != -1:
            raise NotImplementedError(f"{method} with group_size {own.group_size}")
        block = _PER_CHANNEL if own.group_size == -1 else (1, own.group_size)
        reordered = has_order and block != _PER_CHANNEL
        schemes[Scheme("int", own.bits, block, symmetric, reordered, layout=layout)] = None
    return Schemes(method, list(schemes))


def _modelopt(config: _ModelOpt) -> Schemes:
    layers: dict[str, _ModelOptLayer] = {"Linear": config} if config.quant_algo else {}
    if config.quant_algo == "MIXED_PRECISION":  # A name may stand for all of a layer's experts.
        named = config.quantized_layers.items()
        layers = {rf"re:{re.escape(name)}(\.|$)": layer for name, layer in named}
    declared, inputs = dict[Scheme, None](), dict[str, Rounding | None]()
    for target, layer in layers.items():
        match algorithm := str(layer.quant_algo).upper():
            case "NVFP4" | "W4A16_NVFP4":
                scheme = Scheme("float", 4, (1, layer.group_size or 16))
            case "FP8":
                scheme = Scheme("float", 8, _PER_TENSOR)
            case "FP8_PER_CHANNEL_PER_TOKEN":
                scheme = Scheme("float", 8, _PER_CHANNEL)
            case "FP8_PB_WO":
                scheme = Scheme("float", 8, (layer.group_size or 128,) * 2)
            case _:
                raise NotImplementedError(f"ModelOpt {layer.quant_algo}")
        declared[scheme] = None
        inputs[target] = input_schemes.of_modelopt(algorithm, layer.group_size)
    # Some exports of weights alone name the algorithm that rounds inputs too.
    groups = (config.config_groups or {}).values()
    if groups and not any(group.input_activations for group in groups):
        inputs = {}
    cache = config.kv_cache_scheme or config.kv_cache_quant_algo
    return Schemes("modelopt", list(declared), kv_cache=cache, inputs=inputs)


def _compressed_tensors(config: _Config) -> Schemes:
    if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise NotImplementedError(f"compressed-tensors {sparsity}")
    if config.transform_config:
        raise NotImplementedError("compressed-tensors with transforms")
    groups = list((config.config_groups or {}).values())
    declared, targets, storages = [], dict[str, Scheme | None](), set()
    for group in groups:
        scheme = None
        if group.weights:
            storages.add(storage := group.format or config.format or "dense")
            if storage not in (*_UNCOMPRESSED, *_COMPRESSED):
                raise NotImplementedError(f"compressed-tensors {storage}")
            declared.append(scheme := _scheme(group.weights))
        targets |= dict.fromkeys(group.targets, scheme)
    for target in [*targets, *(config.ignore or [])]:
        if target.startswith("re:"):
            re.compile(target[3:])  # so that a bad pattern is refused before any weight is read

    # Until a model has been compressed, the library rounds its weights in each forward pass.
    floats: Literal["unrounded", "final"] | None = "unrounded"
    if config.quantization_status == "decompressed":
        floats = "final"
    elif config.quantization_status == "compressed":
        floats = "final" if storages.issubset(_UNCOMPRESSED) else None
    ignore, cache = config.ignore or [], config.kv_cache_scheme
    schemes = Schemes("compressed-tensors", declared, targets, ignore, floats, cache)
    return _with_inputs(schemes, lambda: _inputs_by_target(groups))


def _inputs_by_target(groups: list[_Group]) -> dict[str, Rounding | None]:
    inputs: dict[str, Rounding | None] = {}
    for group in groups:
        if group.output_activations:
            raise NotImplementedError("output_activations")
        if group.input_activations and not group.weights:
            raise NotImplementedError("input_activations of layers whose weights are floats")
        asked = group.input_activations
        rounding = input_schemes.of_compressed_tensors(asked) if asked else None
        inputs |= dict.fromkeys(group.targets, rounding)
    return inputs


def _scheme(declared: dict[str, Any]) -> Scheme:
    for key, value in declared.items():
        if value and key not in (*_Weights.__struct_fields__, *_DESCRIPTIVE):
            raise NotImplementedError(f"compressed-tensors weights with {key}")
    if isinstance(text := declared.get("block_structure"), str):  # such as "128x128"
        declared = declared | {"block_structure": text.split("x")}
    weights = msgspec.convert(declared, _Weights, strict=False)

    block: tuple[int | None, int | None]
    match weights.strategy and weights.strategy.lower(), weights.group_size:
        case ("tensor", _) | (None, None):
            block = _PER_TENSOR
        case ("channel", _) | (None, -1):
            block = _PER_CHANNEL
        case "group" | "tensor_group" | None, int(size) if size > 0:
            block = 1, size
        case "block", _ if weights.block_structure:
            block = weights.block_structure
        case _:
            raise NotImplementedError(f"compressed-tensors, strategy {weights.strategy}")
    grouped = block not in (_PER_TENSOR, _PER_CHANNEL)
    reordered = grouped and weights.actorder in (True, "group", "dynamic")
    has_global_scale = str(weights.strategy).lower() == "tensor_group"
    match weights.type.lower(), weights.num_bits, has_global_scale:
        case "int", 4 | 8, False:
            return Scheme("int", weights.num_bits, block, weights.symmetric, reordered)
        case "float", 4, False if block == _MXFP4.block and weights.symmetric:
            return _MXFP4._replace(reordered=reordered)
        case ("float", 8, False) | ("float", 4, True):
            return Scheme("float", weights.num_bits, block, weights.symmetric, reordered)
    raise NotImplementedError(
        f"compressed-tensors {weights.type}{weights.num_bits}, strategy {weights.strategy}"
    )
