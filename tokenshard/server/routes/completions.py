"""OpenAI's completions."""

import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Any

import msgspec

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import CompletionOutput, FinishReason, Scores
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.requests.request import Request
from tokenshard.formats import reply_json
from tokenshard.formats.piecewise import array
from tokenshard.formats.replies import Usage
from tokenshard.formats.reply_json import floats
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import route
from tokenshard.server.generation import ChoicePart, Generation, ReplyEncoding, ReplyFormat, respond
from tokenshard.server.routes import openai
from tokenshard.server.token_names import NamedToken


class CompletionBody(openai.Body, frozen=True, kw_only=True):
    prompt: str | list[Any] | None = None  # Text, token ids, or a list of either.
    echo: bool = False
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] = 16


async def completions(call: Call) -> Reply | Stream:
    return await respond(call, *await read_call(call))


async def read_call(call: Call) -> Generation:
    body, stream, given = await call.parse(CompletionBody.parse)
    heading, names = openai.heading(call, body, "cmpl-", "text_completion")
    if not (body.max_tokens or body.echo):
        raise InvalidRequestError("max_tokens=0 needs echo", "max_tokens")
    params = given | {"max_tokens": body.max_tokens or 1}
    if body.echo and ("logprobs" in params or "logprob_token_ids" in params):
        params.setdefault("prompt_logprobs", params.get("logprobs", 0))
    if params.get("structured_outputs"):
        call.expect_grammar()
    choices = _Choices(call, body, asks_for_prompt_scores="prompt_logprobs" in given)

    def admit(prompt: Any) -> Request:
        fields = {"prompt" if isinstance(prompt, str) else "token_ids": prompt}
        options = {"cache_salt": body.cache_salt, "add_special_tokens": body.add_special_tokens}
        with openai.grammar_from(body.format_field):
            return call.engine.admission.admit(
                fields | options,
                params,
                defaults=Defaults.COMPLETIONS,
                streamed=body.stream,
                only_scores=not body.max_tokens,
                model=body.model,
            )

    def document(parts: list[ChoicePart], usage: Usage | None) -> dict[str, Any]:
        return heading | {"choices": array(map(choices.format, parts)), "usage": usage}

    def edit(choice: CompletionOutput) -> CompletionOutput:
        return choice if body.max_tokens else _without_tokens(choice)

    prompts = await call.read_body(_prompts, body.prompt, params, call.server.config.max_body_bytes)
    return Generation(prompts, admit, ReplyFormat(names, document, stream, ReplyEncoding(), edit))


def _prompts(prompt: str | list[Any] | None, params: dict[str, Any], limit: int) -> list[Any]:
    if prompt is None:
        raise InvalidRequestError("prompt is missing", "prompt")
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [prompt]
    # Each prompt becomes a request, with a copy of such things as a whole vocabulary's logit_bias.
    if len(prompt) * len(msgspec.json.encode(params)) > limit:
        raise InvalidRequestError(
            f"the sampling parameters, once for each of {len(prompt):,} prompts, exceed "
            f"max_body_bytes ({limit:,}); send fewer prompts at a time",
            "prompt",
        )
    return prompt


def _without_tokens(choice: CompletionOutput) -> CompletionOutput:
    """The engine draws a token if there is room, which a request that only scores leaves out."""
    scores, routes = choice.logprobs, choice.routed_experts
    return CompletionOutput(
        index=choice.index,
        seed=choice.seed,
        token_ids=[],
        text="",
        finish_reason=FinishReason.LENGTH if choice.token_ids else choice.finish_reason,
        logprobs=scores and reply_json.rows_of(scores, 0, 0),
        routed_experts=routes[:-1] if routes is not None and choice.token_ids else routes,
    )


class _Offsets:
    """Where each token begins in a choice's text. Tokens within one character share its place."""

    def __init__(self) -> None:
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, tokens: Iterable[NamedToken], text: str) -> Iterator[int]:
        for token in tokens:
            yield self._position
            # The tokenizer may have added special tokens, and a space before the first word.
            if not token.is_special or text.startswith(token.name, self._position):
                padded = not self._position and not text.startswith(" ")
                self._advance(token.data.removeprefix(b" ") if padded else token.data)
        self._position = len(text)
        self._decoder.reset()

    def of_output(self, tokens: Iterable[NamedToken], skip_special_tokens: bool) -> Iterator[int]:
        for token in tokens:
            yield self._position
            if not (token.is_special and skip_special_tokens):
                self._advance(token.data)

    def _advance(self, data: bytes) -> None:
        self._position += len(self._decoder.decode(data))


class _Choices:
    def __init__(self, call: Call, body: CompletionBody, asks_for_prompt_scores: bool) -> None:
        # As in vLLM, a prompt that comes back as ids is not echoed too. Its scores stand apart.
        self._body, self._echoes = body, body.echo and not body.return_token_ids
        self._lists_prompt_scores = asks_for_prompt_scores or not self._echoes
        self._tokenizer, self._names = call.engine.model.tokenizer, call.server.token_names
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def format(self, part: ChoicePart) -> dict[str, Any]:
        echo = self._prompt_text(part) if self._echoes and part.opens_choice else None
        scores = part.choice.logprobs
        fields = {
            **openai.choice_fields(part, self._body),
            "text": (echo or "") + part.choice.text,
            "logprobs": None if scores is None else self._logprobs(part, scores, echo),
            **openai.prompt_fields(part, self._body, part.opens_choice),
        }
        return fields if self._lists_prompt_scores else fields | {"prompt_logprobs": None}

    def _prompt_text(self, part: ChoicePart) -> str:
        if part.prompt.prompt is not None or self._tokenizer is None:
            return part.prompt.prompt or ""
        return self._tokenizer.decode(part.prompt.prompt_token_ids or [])

    def _logprobs(self, part: ChoicePart, scores: Scores, echo: str | None) -> dict[str, Any]:
        offsets, token = self._offsets[part.index], self._names.token
        ids, (values, tops) = part.choice.token_ids, self._columns(scores)
        places = offsets.of_output(map(token, ids), part.params.skip_special_tokens)
        if echo is not None:
            prompt, prompt_ids = part.prompt, part.prompt.prompt_token_ids or []
            prompt_values, prompt_tops = self._columns(prompt.prompt_logprobs)
            ids = prompt_ids + ids
            values = chain(
                reply_json.by_prompt_position(prompt, part.params, prompt_values), values
            )
            tops = chain(reply_json.by_prompt_position(prompt, part.params, prompt_tops), tops)
            places = chain(offsets.of_prompt(map(token, prompt_ids), echo), places)
        return {
            "tokens": array(map(self._name, ids)),
            "token_logprobs": array(values),
            "top_logprobs": array(tops),
            "text_offset": array(places),
        }

    def _columns(self, scores: Scores | None) -> tuple[Iterable[Any], Iterable[Any]]:
        if scores is None:
            return (), ()
        return floats(scores.logprobs), map(self._by_name, reply_json.entries(scores))

    def _by_name(self, entry: dict[str, Any]) -> dict[str, float]:
        """Two tokens may have the same text. The better score is kept, so the maximum is right."""
        named: dict[str, float] = {}
        for item in (*entry["top_logprobs"], entry):
            name = self._name(item["token_id"])
            named[name] = max(item["logprob"], named.get(name, item["logprob"]))
        return named

    def _name(self, token: int) -> str:
        return self._names.name(token, self._body.return_tokens_as_token_ids)


ROUTES = [route("POST", "/v1/completions", completions, queued=True)]
