"""Turns any form of prompt into its text, its token ids and the form that its reply may have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenshard.api.errors import InvalidRequestError, reading
from tokenshard.api.prompts import Prompt, PromptLike, TokenLimit, parse_prompt
from tokenshard.text import chat
from tokenshard.text.messages import ends_unfinished
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.text.tools import formats, offering
from tokenshard.text.tools.definitions import read_tools, schemas_of
from tokenshard.text.tools.parser import CONTENT_ONLY, ReplyForm

# These name arguments of transformers or of `render_chat`, and would never reach the template.
_RESERVED_KWARGS = {
    *("chat_template", "conversation", "tokenize", "return_assistant_tokens_mask"),
    *("messages", "self"),
}
_FEWEST_CHARACTERS, _CHARACTERS_A_TOKEN = 2**20, 16  # Text averages about four characters a token.
_START = 2**17


@dataclass(frozen=True)
class RenderedPrompt:
    text: str | None  # A prompt of token ids has none.
    token_ids: list[int]
    cache_salt: str | None
    reply_form: ReplyForm  # Only the reply to a chat may hold reasoning or tool calls.
    tools: Sequence[dict[str, Any]] = ()
    lora: str | None = None


@dataclass(frozen=True)
class Renderer:
    """Every front renders its prompts with this. Without a parser's name, the template decides."""

    tokenizer: Tokenizer | None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    # Release 0.1.0 left some fields of a message out, and its captures resume as they were made.
    strict: bool = True

    def render(self, given: PromptLike | Prompt, limit: TokenLimit | None = None) -> RenderedPrompt:
        """Refuses a prompt that is far over `limit`. The caller checks the exact length."""
        prompt = parse_prompt(given, limit)
        if prompt.token_ids is not None:
            return RenderedPrompt(
                None, prompt.token_ids, prompt.cache_salt, CONTENT_ONLY, lora=prompt.lora
            )
        if (tokenizer := self.tokenizer) is None:
            raise InvalidRequestError("this checkpoint has no tokenizer; send token ids", "prompt")
        if prompt.prompt is not None:
            text, form = prompt.prompt, CONTENT_ONLY
            add_special_tokens = prompt.add_special_tokens is not False
        else:
            text, form = self._render_chat(prompt, tokenizer)
            add_special_tokens = bool(prompt.add_special_tokens)
        if limit is not None:
            _check_length(text, limit, tokenizer)
        token_ids = tokenizer.encode(text, add_special_tokens)
        return RenderedPrompt(
            text, token_ids, prompt.cache_salt, form, prompt.tools or (), prompt.lora
        )

    def _render_chat(self, prompt: Prompt, tokenizer: Tokenizer) -> tuple[str, ReplyForm]:
        if not (messages := prompt.messages):
            raise InvalidRequestError("messages is empty", "messages")
        with reading("messages"):
            if self.strict and ends_unfinished(messages):
                prompt = msgspec.structs.replace(prompt, continue_final_message=True)
        options = _template_options(prompt)
        with reading("messages"):
            shown = options
            if prompt.tools:
                template = tokenizer.chat_template(options["tools"])
                shown = options | {"tools": offering.for_template(options["tools"], template)}
            text = chat.render(tokenizer, messages, shown, self.tool_call_parser, self.strict)

        return text, self._reply_form(prompt, text, tokenizer, options.get("tools"))

    def _reply_form(
        self, prompt: Prompt, text: str, tokenizer: Tokenizer, offered: Any
    ) -> ReplyForm:
        template, messages = tokenizer.chat_template(offered), prompt.messages or []
        tools = schemas_of(offered) if prompt.tools else {}
        calls = formats.call_format(template, self.tool_call_parser) if tools else None
        reasoning = formats.reasoning_format(template, self.reasoning_parser)
        answer = formats.answer_format(template, calls, reasoning)
        end = text.rstrip()
        begun = str(messages[-1].get("content")) if prompt.continue_final_message else ""
        is_thinking = False
        if reasoning:
            opener, closer = reasoning
            is_thinking = end.endswith(opener) or begun.rfind(opener) > begun.rfind(closer)
        is_answering = bool(answer and not is_thinking and (begun or end.endswith(answer.opener)))
        if reasoning and not is_thinking and (begun or is_answering or end.endswith(closer)):
            reasoning = None  # The prompt has already gone past the place for reasoning.
        return ReplyForm(
            reasoning,
            is_thinking,
            calls,
            tools,
            answer,
            is_answering,
            earlier_calls=sum(len(message.get("tool_calls") or ()) for message in messages),
            unknown_calls=formats.unknown_format(template) if tools and not calls else None,
        )


def _check_length(text: str, limit: TokenLimit, tokenizer: Tokenizer) -> None:
    """Counting tokens takes time, so of a text with too many characters only the start is read."""
    most = max(_FEWEST_CHARACTERS, _CHARACTERS_A_TOKEN * limit.tokens)
    if tokenizer.is_far_longer(text if len(text) <= most else text[:_START], limit.most):
        raise limit.refusal()
    if len(text) > most:
        raise limit.error(f"the prompt has {len(text):,} characters, and the limit is {most:,}")


def _template_options(prompt: Prompt) -> dict[str, Any]:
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
    return options
