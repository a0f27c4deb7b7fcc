"""The settings that take the place of a checkpoint's chat template."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tokenshard.api.errors import ConfigError, InvalidRequestError
from tokenshard.text.tokenizer import Tokenizer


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
