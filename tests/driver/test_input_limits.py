"""Every input of a request has a limit, which is checked before the input is converted."""

import typing

import msgspec
import numpy as np
import pytest

from tokenshard import InvalidRequestError, SamplingParams, StructuredOutputsParams
from tokenshard.api import validation
from tokenshard.api.limits import LIMITS
from tokenshard.api.prompts import Prompt, TokenLimit

USER = {"role": "user", "content": "hi"}
ROWS = [[5] * 2**16] * (2**10 + 1)


def doubled(times):
    """Few objects that spell out to `2**times` of them."""
    value = []
    for _ in range(times):
        value = [value, value]
    return value


@pytest.fixture
def admit(driver, monkeypatch):
    """Admission, in which a limited field must be refused before it is converted."""
    convert = validation._convert

    def convert_if_small(value, annotation):
        assert isinstance(value, int | float), "the field was converted before it was measured"
        return convert(value, annotation)

    monkeypatch.setattr(validation, "_convert", convert_if_small)
    return driver.engine.admission.admit


def test_every_field_that_can_grow_has_a_limit():
    def can_grow(annotation):
        kind = typing.get_origin(annotation) or annotation
        is_sized = kind in (str, list, dict, StructuredOutputsParams)
        return is_sized or any(map(can_grow, typing.get_args(annotation)))

    fields = [*msgspec.structs.fields(SamplingParams), *msgspec.structs.fields(Prompt)]
    growing = {field.name for field in fields if can_grow(field.type)}
    assert growing - LIMITS.keys() == {"prompt", "token_ids"}  # `max_model_len` limits these.


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("bad_words", lambda: ["a"] * 8193, "entries: the limit is 8,192"),
        ("bad_words", lambda: ["a" * 2**16] * 3, "characters: the limit is 131,072"),
        ("stop", lambda: "a" * (2**21 + 1), "characters: the limit is 2,097,152"),
        ("logit_bias", lambda: dict.fromkeys(range(2**19 + 1), 1), "entries"),
        ("allowed_token_ids", lambda: np.broadcast_to(5, 10**12), "values: the limit is 524,288"),
        ("stop_token_ids", lambda: range(10**12), "values"),
        ("logprob_token_ids", lambda: (5,) * (2**19 + 1), "entries"),
        ("trace_decode_token_ids", lambda: [5] * (2**20 + 1), "entries"),
        ("trace_sampling_mask", lambda: ROWS, "values: the limit is 67,108,864"),
        ("prompt_logprob_token_ids", lambda: ROWS, "values"),
        ("structured_outputs", lambda: {"json": {"enum": doubled(60)}}, "values"),
        ("structured_outputs", lambda: StructuredOutputsParams(grammar="a" * 2**20), "characters"),
        ("extra_args", lambda: {"k" * (2**24 + 1): 1}, "characters"),
    ],
)
def test_a_sampling_parameter_past_its_limit(admit, name, make, limit):
    with pytest.raises(InvalidRequestError, match=f"{name} has too many {limit}") as refused:
        admit("hi", {name: make()})
    assert refused.value.param == name


@pytest.mark.parametrize(
    ("name", "value", "limit"),
    [
        ("messages", [USER] * (2**14 + 1), "entries: the limit is 16,384"),
        ("messages", [USER | {"content": ["a" * 2**20] * 9}], "characters"),
        ("tools", [{"function": {"name": "f"}}] * 4097, "entries: the limit is 4,096"),
        ("tools", [{"function": {"name": "f", "parameters": {"enum": doubled(60)}}}], "values"),
        ("chat_template_kwargs", {"documents": [0] * 2**18}, "values"),
        ("cache_salt", "s" * (2**16 + 1), "characters"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_field_of_a_prompt_past_its_limit(admit, name, value, limit):
    with pytest.raises(InvalidRequestError, match=f"{name} has too many {limit}"):
        admit({"messages": [USER], name: value}, {"truncate_prompt_tokens": 5})


def test_names_ids_and_characters_are_limited(driver):
    admit, names = driver.engine.admission.admit, {f"name{i}": "x" for i in range(1025)}
    with pytest.raises(InvalidRequestError, match="too many fields: the limit is 1,024"):
        admit("hi", names)
    with pytest.raises(InvalidRequestError, match="different fields: the limit is 1,024"):
        admit([USER | names], None)
    with pytest.raises(InvalidRequestError, match="request_id has too many characters"):
        admit("hi", None, "i" * (2**16 + 1))
    with pytest.raises(InvalidRequestError, match="characters, and the limit is 8,388,608"):
        admit("a" * (2**23 + 1), {"truncate_prompt_tokens": 5})


def test_a_text_well_past_a_long_context_is_refused_a_block_at_a_time(driver, monkeypatch):
    renderer, sizes = driver.engine.admission.renderer, []
    encode = renderer.tokenizer.encode
    monkeypatch.setattr(
        renderer.tokenizer, "encode", lambda t, s: sizes.append(len(t)) or encode(t, s)
    )
    limit = TokenLimit(2**17, "max_model_len")
    with pytest.raises(InvalidRequestError, match="over 147456 tokens"):
        renderer.render("語" * 60_000, limit)  # Each character is three tokens.
    assert max(sizes) <= 2**15
    assert len(renderer.render("語" * 43_000, limit).token_ids) == 129_000


def test_inputs_at_their_limits_are_admitted(driver):
    params = {"bad_words": ["a" * 16] * 8192, "allowed_token_ids": np.full(2**19, 5)}
    request = driver.engine.admission.admit({"prompt": "hi", "cache_salt": "s" * 2**16}, params)
    assert len(request.params.bad_words) == 8192 and request.settings.bad_word_ids
