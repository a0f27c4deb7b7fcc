"""A request's input."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import msgspec


class Prompt(msgspec.Struct, frozen=True, kw_only=True):
    """Exactly one of `prompt`, `token_ids` and `messages`, and how to read it."""

    prompt: str | None = None
    token_ids: list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    cache_salt: str | None = None  # only requests with the same salt share KV blocks
    add_special_tokens: bool | None = None  # by default for text, and not for messages
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


class TokensPrompt(TypedDict):
    """vLLM's way to write a prompt of token ids."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


def with_our_names(fields: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's Python interface calls the ids `prompt_token_ids`."""
    alias = {} if "token_ids" in fields else {"prompt_token_ids": "token_ids"}
    return {alias.get(name, name): value for name, value in fields.items()}


PromptLike = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""Text, token ids, chat messages, or a mapping with the fields of `Prompt`."""
