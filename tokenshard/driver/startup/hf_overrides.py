"""Puts `hf_overrides` on top of config.json, and refuses those that would change nothing."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tokenshard.api.errors import ConfigError
from tokenshard.api.validation import suggestion
from tokenshard.driver.startup.architectures import model_type_of
from tokenshard.models import FAMILIES
from tokenshard.models.config import NEUTRAL_VALUES, ROPE_KEYS

# Workers read these keys from the file itself.
_OF_FILES = "quantization_config", "compression_config", "transformers_weights"
_SCALINGS = "rope_parameters", "rope_scaling"
# Older configs keep these beside the scaling, and newer ones in it.
_BESIDE_SCALING = "rope_theta", "partial_rotary_factor"
# Any family reads these keys, though transformers' defaults do not list them.
_UNLISTED = "auto_map", "original_max_position_embeddings", *_SCALINGS, *_BESIDE_SCALING


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """config.json with `hf_overrides` on top.

    The language model's keys may be given with or without `text_config` around them, since a
    checkpoint gains or loses that wrapper when it is saved again.
    """
    given, inner = _levels(overrides)
    if not isinstance(text := config.get("text_config"), dict):
        return _updated(config, given | inner)
    # The wrapper has a model_type of its own. Any other key that it repeats means the same.
    repeated = {key: value for key, value in inner.items() if key != "model_type"}
    outer = {key: value for key, value in (repeated | given).items() if key in config}
    given = {k: v for k, v in given.items() if k not in config or (k in text and k != "model_type")}
    return config | outer | {"text_config": _updated(text, inner | given)}


def check_keys(config: dict[str, Any], overrides: Mapping[str, Any], path: Path) -> None:
    """Refuse a key that neither `config`, which is not yet overridden, nor its family has."""
    from transformers import AutoConfig  # takes seconds, so not before it is needed

    model_type = model_type_of(overridden(config, overrides), path)
    defaults = AutoConfig.for_model(model_type).to_dict()
    known: dict[str, Any] = dict.fromkeys(
        (*_UNLISTED, *NEUTRAL_VALUES, *FAMILIES[model_type].unlisted_keys)
    )
    for source in defaults, config:
        known |= source | (source.get("text_config") or {})
    given, inner = _levels(overrides)
    if problems := _unknown(given | inner, known):
        raise ConfigError(f"hf_overrides: {'; '.join(problems)}")


def _unknown(given: dict[str, Any], known: dict[str, Any], within: str = "") -> list[str]:
    problems = []
    for key, value in given.items():
        if key not in known:
            problems.append(f"the model's config has no key {within}{key}{_guess(key, known)}")
        elif isinstance(value, dict) and key in _SCALINGS:
            problems += _unread_by_rope(value, known.get("layer_types"))
        elif isinstance(value, dict) and isinstance(known[key], dict) and key != "auto_map":
            problems += _unknown(value, known[key], f"{within}{key}.")
    return problems


def _unread_by_rope(rope: dict[str, Any], layer_types: Collection[str] | None) -> list[str]:
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    problems = []
    for key, value in rope.items():
        if isinstance(value, dict) and key in (layer_types or ()):
            problems += _unread_by_rope(value, ())
        elif kind in ROPE_KEYS and key not in ROPE_KEYS[kind]:  # The family refuses other kinds.
            hint = _guess(key, ROPE_KEYS[kind]) or "; give the whole scaling, with its rope_type"
            problems.append(f"rope scaling {kind!r} has no key {key}{hint}")
    return problems


def _guess(key: object, known: Collection[str]) -> str:
    return suggestion(str(key), known)


def _levels(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The overrides that stand at the top, and those within `text_config`."""
    given = dict(overrides)
    if not isinstance(inner := given.pop("text_config", {}), dict):
        raise ConfigError("hf_overrides: text_config must be a JSON object")
    for key in _OF_FILES:
        if key in given or key in inner:
            raise ConfigError(f"hf_overrides cannot change {key}, which describes files")
    given, inner = (
        {"dtype" if key == "torch_dtype" else key: value for key, value in level.items()}
        for level in (given, inner)
    )
    return given, inner


def _updated(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = config | overrides
    scalings = [overrides[key] or {} for key in _SCALINGS if key in overrides]
    beside = {key: overrides[key] for key in _BESIDE_SCALING if key in overrides}
    if not (scalings or beside):
        return merged
    old = config.get("rope_scaling") or config.get("rope_parameters") or {}
    new = scalings[0] if scalings else old
    if not isinstance(new, dict) or any(other != new for other in scalings):
        raise ConfigError("hf_overrides: give rope_parameters or rope_scaling, as one JSON object")
    if beside and any(isinstance(value, dict) for value in new.values()):
        raise ConfigError(
            f"hf_overrides: each layer type has its own {min(beside)}, so set it in rope_parameters"
        )
    # New scaling must not remove the rope_theta that the old one holds.
    rope = {key: old[key] for key in _BESIDE_SCALING if key in old} | new | beside
    merged.pop("rope_scaling", None)
    return merged | {"rope_parameters": {"rope_type": rope.get("type", "default")} | rope}
