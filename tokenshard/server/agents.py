"""Reads a chat's reply as a message: its reasoning, its content and its tool calls."""

from collections.abc import Collection
from typing import Any

from tokenshard.api.outputs import CompletionOutput, FinishReason
from tokenshard.text.tools.calls import dumps
from tokenshard.text.tools.choice import ToolChoice
from tokenshard.text.tools.parser import ReplyForm, ReplyParser


class MessageReader:
    """Turns one choice's text into the fields of its message, or of each delta of it."""

    def __init__(
        self, form: ReplyForm, choice: ToolChoice, include_reasoning: bool, eos_ids: Collection[int]
    ) -> None:
        self._form, self._choice, self._include_reasoning = form, choice, include_reasoning
        self._parser, self._calls = ReplyParser(form), 0
        self._eos_ids = eos_ids

    def read(self, output: CompletionOutput, is_delta: bool) -> dict[str, Any]:
        if output.finish_reason:
            is_stopped = output.stop_reason not in (None, *self._eos_ids)
            parsed = self._parser.finish(output.text, is_cut_off(output, self._eos_ids), is_stopped)
        else:
            parsed = self._parser.feed(output.text)
        # As in vLLM, a request for one call gets the first of those that the model wrote.
        calls = parsed.calls if self._choice.parallel else parsed.calls[: 1 - self._calls]
        fields: dict[str, Any] = {"content": parsed.content}
        if not parsed.content and (calls or parsed.reasoning):
            fields["content"] = None
        if self._form.reasoning and self._include_reasoning:
            reasoning = parsed.reasoning or None
            fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
        for name, arguments in calls:
            function = {"name": name, "arguments": dumps(arguments)}
            call = {
                "id": self._form.call_id(name, self._calls),
                "type": "function",
                "function": function,
            }
            place = {"index": self._calls} if is_delta else {}
            fields.setdefault("tool_calls", []).append(place | call)
            self._calls += 1
        return fields

    def finish_reason(self, output: CompletionOutput) -> str | None:
        """As in vLLM, a call that the request named ends with "stop"."""
        chose_call = self._calls and not self._choice.is_named
        if output.finish_reason and chose_call and not is_cut_off(output, self._eos_ids):
            return "tool_calls"
        return output.finish_reason


def is_cut_off(output: CompletionOutput, eos_ids: Collection[int]) -> bool:
    """A trace always ends by its length, and is whole if its last token is EOS."""
    at_eos = output.token_ids and output.token_ids[-1] in eos_ids
    return not (output.finish_reason is FinishReason.STOP or at_eos)
