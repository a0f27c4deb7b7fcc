"""Turns a request's `thinking_token_budget` into the token ids that the sampler watches for."""

from collections.abc import Collection

from tokenshard.api.errors import InvalidRequestError
from tokenshard.protocol.plan import ThinkingMarkers
from tokenshard.text.rendering import Renderer
from tokenshard.text.tools import formats


def thinking_markers(
    renderer: Renderer, prompt: list[int], eos_ids: Collection[int], vocab: int
) -> ThinkingMarkers:
    """Only the prompt's ids are read, so that a chat and its rendered ids draw the same tokens."""
    if (tokenizer := renderer.tokenizer) is None:
        raise _refusal("this checkpoint has no tokenizer")
    template = tokenizer.chat_template() if tokenizer.has_chat_template else ""
    if (reasoning := formats.reasoning_format(template, renderer.reasoning_parser)) is None:
        raise _refusal(
            "the chat template shows no reasoning; if there is any, set reasoning_parser"
        )

    def ids(marker: str) -> tuple[int, ...]:
        """No ids if the marker is ordinary text, which a model may spell in many ways."""
        encoded = tokenizer.encode(marker, add_special_tokens=False)
        is_own_token = encoded and encoded[0] in tokenizer.added_ids and max(encoded) < vocab
        return tuple(encoded) if is_own_token else ()

    turn = max((place + 1 for place, token in enumerate(prompt) if token in eos_ids), default=0)
    last_turn = tokenizer.decode(prompt[turn:])
    is_open = last_turn.rfind(reasoning.opener) > last_turn.rfind(reasoning.closer)
    opener, closer = () if is_open else ids(reasoning.opener), ids(reasoning.closer)
    if not closer or not (opener or is_open):
        marker = reasoning.opener if closer else reasoning.closer
        raise _refusal(f"the tokenizer has no token for {marker!r}")
    calls = formats.call_format(template, renderer.tool_call_parser)
    return ThinkingMarkers(opener, closer[0], ids(calls.opener)[:1] if calls else ())


def _refusal(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"thinking_token_budget: {cause}", "thinking_token_budget")
