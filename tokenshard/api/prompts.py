"""A request's input, and how each of the forms that callers write it in is read."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple, NotRequired, TypedDict

import msgspec

from tokenshard.api.errors import ContextLengthError, InvalidRequestError, reading
from tokenshard.api.validation import checked, is_empty, plain, without_ignored_fields
from tokenshard.utils import without_nulls

_SEQUENCES = "token_ids", "prompt_token_ids", "messages"
_CHAT_OPTIONS = "add_generation_prompt", "continue_final_message", "chat_template_kwargs", "tools"


class Prompt(msgspec.Struct, frozen=True, kw_only=True):
    """Exactly one of `prompt`, `token_ids` and `messages`, and how to read it.

    Only the fronts build one, from fields whose types they have checked.
    """

    prompt: str | None = None
    token_ids: list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    cache_salt: str | None = None  # Only requests with the same salt share KV blocks.
    lora: str | None = None  # the name of a loaded adapter
    add_special_tokens: bool | None = None  # The default is true for text and false for messages.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


_DEFAULTS = Prompt()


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


class TokenLimit(NamedTuple):
    """Bounds the cost of reading a prompt, by refusing early one that is well past the limit."""

    tokens: int
    name: str | None = None  # What an error calls the limit, unless it is `max_model_len`.
    margin: int = 2**14

    @property
    def most(self) -> int:
        return self.tokens + min(self.tokens, self.margin)

    def refusal(self) -> InvalidRequestError:
        limit = f"{self.name or 'max_model_len'} {self.tokens}"
        return self.error(f"the prompt has over {self.most} tokens, far more than {limit}")

    def error(self, message: str) -> InvalidRequestError:
        if self.name is None:
            return ContextLengthError.describe(self.tokens, message)
        return InvalidRequestError(message, "prompt")


def is_single(prompts: Any) -> bool:
    """Whether this is one prompt, as opposed to a list of them."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__len__"):
        return not hasattr(prompts, "__next__")
    if getattr(prompts, "ndim", None) == 0:  # A scalar array has a `__len__`, which raises.
        return True
    with reading("prompt"):
        first = next(iter(prompts), None)
        first = plain(first) if getattr(first, "ndim", None) == 0 else first
    return isinstance(first, int) or (isinstance(first, Mapping) and "role" in first)


def parse_prompt(prompt: PromptLike | Prompt, limit: TokenLimit | None = None) -> Prompt:
    with reading("prompt"):
        if limit is not None and _count(prompt) > limit.most:
            raise limit.refusal()
        parsed = prompt if isinstance(prompt, Prompt) else _typed(prompt)
    if [parsed.prompt, parsed.token_ids, parsed.messages].count(None) != 2:
        raise InvalidRequestError("give exactly one of prompt, token_ids and messages", "prompt")
    if parsed.messages is None:
        for option in _CHAT_OPTIONS:
            given = getattr(parsed, option)
            if given != getattr(_DEFAULTS, option) and not is_empty(given):
                raise InvalidRequestError(f"{option} applies to messages only", option)
    return parsed


def as_document(fields: Any) -> Any:
    """A prompt that is read and not answered: a finished chat gets no new turn opened after it."""
    chat_fields = {"messages": fields} if isinstance(fields, list) else fields
    match chat_fields:
        case {"messages": [*_, {"role": "assistant"}]} if (
            chat_fields.get("add_generation_prompt") is None
        ):
            return chat_fields | {"add_generation_prompt": False}
    return fields


def _count(prompt: Any) -> int:
    """The prompt's ids or messages, counted without reading any. Each takes a token or more."""
    if isinstance(prompt, Prompt):
        return len(prompt.token_ids or prompt.messages or ())
    if isinstance(prompt, Mapping):
        return max(_count(prompt.get(name)) for name in _SEQUENCES)
    countable = isinstance(prompt, Sized) and not isinstance(prompt, str)
    return len(prompt) if countable and getattr(prompt, "ndim", None) != 0 else 0


def _typed(value: Any) -> Prompt:
    if not isinstance(value, list | tuple | Mapping):  # These are converted once they are measured.
        value = plain(value)
    if isinstance(value, str):
        fields: dict[str, Any] = {"prompt": value}
    elif isinstance(value, Mapping):
        known = without_ignored_fields(with_our_names(value), Prompt.__struct_fields__)
        fields = without_nulls(known)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        fields = {"messages": value}
    else:
        fields = {"token_ids": list(value) if isinstance(value, range) else value}
    return checked(Prompt, fields, "field")
