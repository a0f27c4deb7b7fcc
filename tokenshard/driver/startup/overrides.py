"""The settings that take the place of a checkpoint's config or chat template."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.text.tokenizer import Tokenizer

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
