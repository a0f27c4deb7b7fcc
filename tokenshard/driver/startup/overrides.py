"""The settings that take the place of a checkpoint's config, sampling defaults or chat template."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import check_fields
from tokenshard.driver.defaults import SAMPLING_DEFAULTS, sampling_defaults
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.weights.folder import read_json

logger = logging.getLogger(__name__)

_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta"}


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """config.json with `hf_overrides` on top.

    The language model's keys may be given with or without `text_config` around them, since a
    checkpoint gains or loses that wrapper when it is saved again.
    """
    if "quantization_config" in overrides:
        raise ConfigError("hf_overrides cannot change quantization_config, which describes files")
    given = dict(overrides)
    inner = given.pop("text_config") if isinstance(given.get("text_config"), dict) else {}
    if not isinstance(config.get("text_config"), dict):
        return _updated(config, given | inner)
    outer = {key: value for key, value in given.items() if key in config}
    inner |= {k: v for k, v in given.items() if k in config["text_config"] or k not in config}
    return config | outer | {"text_config": _updated(config["text_config"], inner)}


def _updated(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for key in sorted(overrides.keys() - config.keys() - _ROPE_KEYS):
        logger.warning("hf_overrides adds %r, which config.json lacks; check its spelling", key)
    merged = config | overrides
    if _ROPE_KEYS.isdisjoint(overrides):
        return merged
    # Newer configs keep rope_theta among the scaling's keys. New scaling must not remove it.
    old = config.get("rope_scaling") or config.get("rope_parameters") or {}
    new = overrides.get("rope_parameters", overrides.get("rope_scaling", old)) or {}
    if not isinstance(new, dict):
        raise ConfigError("hf_overrides: rope_parameters or rope_scaling must be a JSON object")
    rope = {key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old} | new
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    merged.pop("rope_scaling", None)
    return merged | {"rope_parameters": {"rope_type": rope.get("type", "default")} | rope}


def generation_config(config: EngineConfig, own: dict[str, Any]) -> dict[str, Any]:
    """The generation config to use. `own` is the checkpoint's generation_config.json."""
    chosen = own if config.generation_config == "auto" else {}
    if config.generation_config not in ("auto", "vllm"):
        chosen = read_json(Path(config.generation_config).expanduser() / "generation_config.json")
    given = config.override_generation_config or {}
    # vLLM ignores do_sample too: a temperature of 0 is what makes a request greedy.
    problems = [
        f"{key!r} is not one of max_new_tokens, {', '.join(SAMPLING_DEFAULTS)}"
        for key in given
        if key not in (*SAMPLING_DEFAULTS, "max_new_tokens", "do_sample")
    ]
    params = sampling_defaults(given) | {"max_tokens": given.get("max_new_tokens")}
    problems += [bad.message for bad in check_fields(SamplingParams, params, "key")[1]]
    if problems:
        raise ConfigError(f"override_generation_config: {'; '.join(problems)}")
    return chosen | given


def max_tokens_cap(config: EngineConfig, generation: Mapping[str, Any]) -> int | None:
    """As in vLLM, the operator's max_new_tokens is a limit, and the checkpoint's only a default."""
    overrides = config.override_generation_config or {}
    is_operators = config.generation_config != "auto" or "max_new_tokens" in overrides
    limit = generation.get("max_new_tokens")
    return int(limit) if limit and is_operators else None


def with_chat_template(
    tokenizer: Tokenizer | None, template: str | None, kwargs: Mapping[str, Any] | None = None
) -> Tokenizer | None:
    """`template` is a file's name or Jinja text, and `kwargs` are defaults for its variables."""
    if template is None and not kwargs:
        return tokenizer
    if tokenizer is None:
        raise ConfigError("a chat template needs a tokenizer, and this checkpoint has none")
    if template is not None and (os.path.isfile(template) or "{" not in template):
        try:
            template = Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read the chat_template file: {error}") from error
    tokenizer = tokenizer.with_chat_template(template, kwargs or {})
    try:
        tokenizer.render_chat([{"role": "user", "content": "Hello"}])
    except InvalidRequestError as error:  # A sound template may well refuse this one chat.
        if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
            raise ConfigError(f"chat_template, line {cause.lineno}: {cause}") from error
    return tokenizer
