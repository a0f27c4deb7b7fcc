"""Turns any form of prompt into token ids."""

import contextlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.prompts import Prompt, PromptLike, with_our_names
from tokenshard.api.validation import checked, is_empty, plain, without_ignored_fields
from tokenshard.text import chat
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.text.tools.definitions import read_tools

_SEQUENCES = "token_ids", "prompt_token_ids", "messages"
_CHAT_OPTIONS = "add_generation_prompt", "continue_final_message", "chat_template_kwargs", "tools"
# Arguments of transformers' own, which would change what it does rather than reach the template.
_RESERVED_KWARGS = {"chat_template", "conversation", "tokenize", "return_assistant_tokens_mask"}
_RESERVED_KWARGS |= {"messages", "self"}  # and those of `render_chat`


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Refuse a caller's value that raises when it is converted or quoted, whatever it raises.

    Examples are a list that holds itself, a tensor with no data, and an integer of 5,000 digits.
    """
    try:
        yield
    except InvalidRequestError:
        raise
    except Exception as error:
        raise InvalidRequestError(f"{name} cannot be read: {error}", name) from error


def is_single(prompts: Any) -> bool:
    """Whether this is one prompt, as opposed to a list of them."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__len__"):
        return not hasattr(prompts, "__next__")
    if getattr(prompts, "ndim", None) == 0:  # it has `__len__`, which raises
        return True
    with reading("prompt"):
        first = next(iter(prompts), None)
        first = plain(first) if getattr(first, "ndim", None) == 0 else first
    return isinstance(first, int) or (isinstance(first, Mapping) and "role" in first)


def parse(prompt: PromptLike, limit: int | None = None, setting: str = "max_model_len") -> Prompt:
    with reading("prompt"):
        if limit is not None and _count(prompt) > 2 * limit:
            raise _far_too_long(limit, setting)
        return _parse(plain(prompt))


def as_document(fields: Any) -> Any:
    """A prompt that is read and not answered: a finished chat gets no new turn opened after it."""
    chat_fields = {"messages": fields} if isinstance(fields, list) else fields
    match chat_fields:
        case {"messages": [*_, {"role": "assistant"}]} if (
            chat_fields.get("add_generation_prompt") is None
        ):
            return chat_fields | {"add_generation_prompt": False}
    return fields


def _far_too_long(limit: int, setting: str) -> InvalidRequestError:
    message = f"the prompt has over {2 * limit} tokens, far more than {setting} {limit}"
    return InvalidRequestError(message, "prompt")


def _count(prompt: Any) -> int:
    """The prompt's ids or messages, counted without reading any. Each is a token at least."""
    if isinstance(prompt, Mapping):
        return max(_count(prompt.get(name)) for name in _SEQUENCES)
    countable = isinstance(prompt, Sized) and not isinstance(prompt, str)
    return len(prompt) if countable and getattr(prompt, "ndim", None) != 0 else 0


def _parse(value: Any) -> Prompt:
    if isinstance(value, str):
        fields: dict[str, Any] = {"prompt": value}
    elif isinstance(value, Mapping):
        known = without_ignored_fields(with_our_names(value), Prompt.__struct_fields__)
        fields = {name: item for name, item in known.items() if item is not None}
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        fields = {"messages": value}
    else:
        fields = {"token_ids": list(value) if isinstance(value, range) else value}
    parsed = checked(Prompt, fields, "field")
    if [parsed.prompt, parsed.token_ids, parsed.messages].count(None) != 2:
        raise InvalidRequestError("give exactly one of prompt, token_ids and messages", "prompt")
    for option in _CHAT_OPTIONS:
        given = getattr(parsed, option)
        if parsed.messages is None and given != getattr(Prompt(), option) and not is_empty(given):
            raise InvalidRequestError(f"{option} applies to messages only", option)
    return parsed


def tokenize(
    prompt: Prompt,
    tokenizer: Tokenizer | None,
    limit: int | None = None,
    setting: str = "max_model_len",
    tool_call_parser: str | None = None,
) -> tuple[str | None, list[int]]:
    """The prompt's text, if it has any, and its ids.

    A text far over `limit` tokens is refused in the name of `setting`. The caller checks the rest.
    """
    if prompt.token_ids is not None:
        return None, prompt.token_ids
    if tokenizer is None:
        raise InvalidRequestError("this checkpoint has no tokenizer; send token ids", "prompt")
    if prompt.prompt is not None:
        text, add_special_tokens = prompt.prompt, prompt.add_special_tokens is not False
    else:
        text = chat_text(prompt, tokenizer, tool_call_parser)
        add_special_tokens = bool(prompt.add_special_tokens)
    if limit is not None and tokenizer.is_far_longer(text, limit):
        raise _far_too_long(limit, setting)
    return text, tokenizer.encode(text, add_special_tokens)


def chat_text(prompt: Prompt, tokenizer: Tokenizer, tool_call_parser: str | None) -> str:
    if not prompt.messages:
        raise InvalidRequestError("messages is empty", "messages")
    options: dict[str, Any] = {
        "add_generation_prompt": prompt.add_generation_prompt and not prompt.continue_final_message,
        "continue_final_message": prompt.continue_final_message,
    }
    if reserved := _RESERVED_KWARGS.intersection(prompt.chat_template_kwargs or ()):
        message = f"chat_template_kwargs may not set {min(reserved)}"
        raise InvalidRequestError(message, "chat_template_kwargs")
    options |= prompt.chat_template_kwargs or {}
    if prompt.tools:
        if options.get("tools"):
            raise InvalidRequestError("give tools here or in chat_template_kwargs", "tools")
        options["tools"] = read_tools(prompt.tools)
    with reading("messages"):
        return chat.render(tokenizer, prompt.messages, options, tool_call_parser)
