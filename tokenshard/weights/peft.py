"""Reads a LoRA adapter as PEFT names and configures it. Every tensor is applied, or it is refused.

The engine and an exact trainer both read adapters here, so they cannot disagree. `read_adapter`
reads no file and no tensor's values, and gradients flow from its result to the tensors given.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from tokenshard.api.validation import suggestion
from tokenshard.kernels.lora import Factors
from tokenshard.utils import cdiv
from tokenshard.weights.mapper import Location, WeightsMapper
from tokenshard.weights.parameters import TensorSlice

Adapter = Mapping[str, Factors]
"""By the model's name for each weight. All experts' `experts.N.up_proj.weight` are one entry,
`experts.up_proj.weight`, with a matrix for each."""

Shapes = Mapping[str, tuple[int, int, int]]
"""The weights that an adapter may have, under those names, as (matrices, outputs, inputs)."""

# A live model's names also hold the adapter's, such as `default`.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])(\.[^.]+)?\.weight|embedding_(?P<table>[AB])(\.[^.]+)?)"
)
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\.\w+\.weight)")
MERGE = "merge the adapter into float32 weights with PEFT's merge_and_unload(), and serve those"
# These say how the adapter was made, or only repeat what its tensors show.
_IGNORED = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "fan_in_fan_out", "ensure_weight_tying"),
}
_DOUBLED = r".*\.gate_up_proj"
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # values of `init_lora_weights`

_Sources = dict[
    str, list[tuple[str, Location]]
]  # for a module of PEFT's, the weights that lie in it
_Rank = Annotated[int, msgspec.Meta(ge=1)]


class _Settings(msgspec.Struct, kw_only=True):
    r: _Rank
    lora_alpha: float
    peft_type: str = "LORA"
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None
    init_lora_weights: bool | str = True
    bias: str = "none"


def stack_name(name: str) -> str:
    """The name under which an adapter has this weight, together with any other experts'."""
    return _EXPERT.sub(r"\1\3", name)


def plain_config(config: Any) -> dict[str, Any]:
    """A `LoraConfig`, or the contents of adapter_config.json, as JSON's types."""
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(given, Mapping):
        raise ValueError(
            f"expected a LoraConfig or a dict as config, got a {type(config).__name__}"
        )
    return msgspec.json.decode(msgspec.json.encode(dict(given), enc_hook=str))


def largest_rank(config: Any) -> int:
    """Raises ValueError, as `read_adapter` would, for a config that cannot be honoured."""
    settings = _settings(plain_config(config))
    patterns = (settings.rank_pattern or {}).items()
    # Slots for the experts' gate and up have room for the doubled rank that PEFT gives them.
    halved = [cdiv(r, 2) if key == _DOUBLED else r for key, r in patterns]
    return max([settings.r, *halved])


def is_base_weight(name: str) -> bool:
    """PEFT saves the embedding's or the head's own weight beside an adapter of it."""
    return name.endswith(".base_layer.weight")


def digest(config: Any, tensors: Mapping[str, Tensor]) -> str:
    """An adapter's identity: its A and B, and the settings behind their scales."""
    settings = _settings(plain_config(config))
    scaling = settings.r, settings.lora_alpha, settings.use_rslora
    patterns = settings.rank_pattern or {}, settings.alpha_pattern or {}
    targets = sorted(settings.target_parameters or ())
    total = hashlib.sha256(msgspec.json.encode([*scaling, *patterns, targets]))
    pairs = _pairs({name: tensor for name, tensor in tensors.items() if not is_base_weight(name)})
    for module in sorted(pairs):
        for tensor in pairs[module]:
            total.update(msgspec.json.encode([module, str(tensor.dtype), list(tensor.shape)]))
            total.update(tensor.detach().contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def locations(mapper: WeightsMapper, name: str, shape: tuple[int, int, int]) -> list[Location]:
    """Where one of `Shapes` may lie in a trainer's tensors. The first expert stands for all."""
    first_expert = re.sub(r"(?<=\.experts\.)(?=\w+\.weight$)", "0.", name)
    return list(mapper.locations(TensorSlice.of(first_expert, shape[1:])))


def read_adapter(
    config: Any, tensors: Mapping[str, Tensor], mapper: WeightsMapper, shapes: Shapes
) -> dict[str, Factors]:
    """The `Adapter` that these tensors make, as saved or as a live model names them.

    Raises ValueError, with its name, for a setting or a tensor that could not be applied.
    """
    settings, adapter = _settings(plain_config(config)), dict[str, Factors]()
    sources, experts = _sources(mapper, shapes), dict[str, dict[int, Factors]]()
    for module, (a, b) in _pairs(tensors).items():
        for name, factors in _read_module(settings, module, a, b, mapper, sources).items():
            if name in adapter:
                raise ValueError(f"{module} adapts {name}, which has another pair of tensors")
            adapter[name] = factors
    for name in list(adapter):
        if match := _EXPERT.fullmatch(name):
            experts.setdefault(stack_name(name), {})[int(match[2])] = adapter.pop(name)
    for name, members in experts.items():
        if name in adapter:
            raise ValueError(f"{name} is adapted both as a stack and expert by expert")
        adapter[name] = _stacked(name, members, mapper.experts)
    if not adapter:
        raise ValueError("the adapter holds no lora_A and lora_B tensors of the language model")
    return adapter


def tensors_by_weight(
    config: Any, tensors: Mapping[str, Tensor], mapper: WeightsMapper, shapes: Shapes
) -> dict[str, list[str]]:
    """For each weight of the `Adapter`, the names of the tensors that it is read from."""
    settings, sources = _settings(plain_config(config)), _sources(mapper, shapes)
    weights = {
        module: set(map(stack_name, _read_module(settings, module, a, b, mapper, sources)))
        for module, (a, b) in _pairs(tensors).items()
    }
    names: dict[str, list[str]] = {}
    for name in tensors:
        for weight in weights[name.rpartition(".lora_")[0]]:
            names.setdefault(weight, []).append(name)
    return names


def check_config(config: Any) -> None:
    """Raises ValueError, with its name, for a setting that could not be applied."""
    _settings(plain_config(config))


def _settings(config: dict[str, Any]) -> _Settings:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise ValueError(f"peft_type is {kind!r}, but only LORA adapters are applied; {MERGE}")
    try:
        settings = msgspec.convert(config | {"peft_type": kind}, _Settings)
        for pattern in *(settings.rank_pattern or ()), *(settings.alpha_pattern or ()):
            _compiled(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise ValueError(f"the adapter's config is invalid: {error}") from error
    known = _IGNORED.union(_Settings.__struct_fields__)
    refused = [key for key, value in config.items() if value and key not in known]
    refused += ["bias"] * (settings.bias != "none")
    refused += ["init_lora_weights"] * (settings.init_lora_weights not in _KEEP_THE_BASE)
    if refused:
        raise ValueError(f"{refused[0]}={config[refused[0]]!r} is not supported; {MERGE}")
    return settings


def _pairs(tensors: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and B."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (match := _FACTOR.fullmatch(name)):
            raise ValueError(f"{name} is no lora_A or lora_B weight, so it is not applied; {MERGE}")
        if not tensor.numel():
            raise ValueError(f"{name} is empty: gather ZeRO-3's or FSDP's shards before saving it")
        if tensor.ndim != 2 or not tensor.is_floating_point():
            raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not a float matrix")
        halves, half = modules.setdefault(match["module"], {}), match["linear"] or match["table"]
        if half in halves:
            raise ValueError(f"{name} belongs to a second adapter of {match['module']}")
        halves[half] = tensor
    for module, halves in modules.items():
        if len(halves) == 1:
            raise ValueError(f"{module} has no lora_{'B' if 'A' in halves else 'A'}")
    return {module: (halves["A"], halves["B"]) for module, halves in modules.items()}


def _sources(mapper: WeightsMapper, shapes: Shapes) -> _Sources:
    sources: _Sources = {}
    for name, shape in shapes.items():
        for location in locations(mapper, name, shape):
            # The names of a stack's A and B leave out which of the experts' parameters it is.
            is_stack = location.expert is not None
            source = location.name.rpartition(".")[0] + ".weight" if is_stack else location.name
            sources.setdefault(stack_name(source), []).append((name, location))
    return sources


def _read_module(
    settings: _Settings, module: str, a: Tensor, b: Tensor, mapper: WeightsMapper, sources: _Sources
) -> dict[str, Factors]:
    """The weights that one pair of tensors adapts. A fused layer has several."""
    if (source := mapper(f"{module}.weight")) is None:
        return {}
    expert = _EXPERT.fullmatch(source)
    found = sources.get(stack_name(source))
    if not found or (expert and int(expert[2]) >= mapper.experts):
        raise ValueError(f"{module} is no layer that takes an adapter{suggestion(source, sources)}")
    fitting = [(name, place) for name, place in found if place.shape == (len(b), a.shape[1])]
    location = (fitting or found)[0][1]
    if any(place.name != location.name for _, place in fitting):
        raise ValueError(f"{module}'s parameters have one shape, so A and B could belong to either")

    # PEFT wraps a module once for each targeted parameter, and matches patterns without that.
    key = re.sub(r"^base_model\.model\.|\.(base_layer|_\w+_wrapped_module)\b", "", module)
    matrices, parameter = 1, f"{key}.{location.name.rpartition('.')[2]}"
    if location.expert is not None:
        matrices, key = mapper.experts, parameter
    elif any(f".{parameter}".endswith(f".{each}") for each in settings.target_parameters or ()):
        key = parameter
    rank, scale = _rank_and_scale(settings, key)
    _check_shapes(key, a, b, matrices * rank, *location.shape)

    # A stack's A has the expert first, and its B has the expert last.
    a, b = a.unflatten(0, (matrices, rank)), b.unflatten(1, (rank, matrices))
    number = f".experts.{expert[2]}." if expert else ".experts."
    return {
        name.replace(".experts.", number): Factors(a, place.rows_of(b).permute(2, 0, 1), scale)
        for name, place in fitting
    }


def _stacked(name: str, members: Mapping[int, Factors], experts: int) -> Factors:
    """Experts that were saved one by one, as a stack. One that was left out gets zeros."""
    if len({(len(a[0]), scale) for a, _, scale in members.values()}) > 1:
        raise ValueError(f"the experts of {name} differ in their rank or alpha; {MERGE}")
    a, b, scale = next(iter(members.values()))
    zeros = Factors(torch.zeros_like(a), torch.zeros_like(b), scale)
    ordered = [members.get(expert, zeros) for expert in range(experts)]
    return Factors(torch.cat([x.a for x in ordered]), torch.cat([x.b for x in ordered]), scale)


def _compiled(pattern: str) -> re.Pattern[str]:
    """A key of `rank_pattern` or `alpha_pattern` matches the end of a name, from a dot on."""
    return re.compile(rf"(.*\.)?({pattern})$")


def _rank_and_scale(settings: _Settings, key: str) -> tuple[int, float]:
    def setting(patterns: Mapping[str, Any] | None, default: Any) -> Any:
        pairs = (patterns or {}).items()
        return next((v for k, v in pairs if _compiled(k).match(key)), default)

    rank = setting(settings.rank_pattern, settings.r)
    alpha = setting(settings.alpha_pattern, settings.lora_alpha)
    return rank, alpha / (math.sqrt(rank) if settings.use_rslora else rank)


def _check_shapes(module: str, a: Tensor, b: Tensor, rank: int, outputs: int, inputs: int) -> None:
    if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
        raise ValueError(
            f"{module} has A {list(a.shape)} and B {list(b.shape)}, but the model and the "
            f"adapter's config call for {[rank, inputs]} and {[outputs, rank]}"
        )
