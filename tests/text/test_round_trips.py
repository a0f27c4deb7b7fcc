"""What a grammar admits, the parser reads back as valid arguments, and the reverse."""

import json
import random

import jsonschema
import pytest

from tests.text.harness import EOS, FORMATS, Chat, Language, allowed, document_grammar
from tests.text.random_schemas import draw_tool
from tokenshard.protocol.grammars import json_rule
from tokenshard.sampling.matching import GrammarError

FEW_AND_MANY = [range(12), pytest.param(range(12, 112), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", FEW_AND_MANY, ids=["few", "many"])
@pytest.mark.parametrize("name", FORMATS)
def test_valid_arguments_are_admitted_and_read_back(name, seeds):
    for seed in seeds:
        rng = random.Random(f"{name} {seed}")
        (first, given), (second, more) = draw_tool(rng), draw_tool(rng)
        chat = Chat(name, {"get": first, "get_all": second}, is_special=seed % 2)
        calls = [("get", given), ("get_all", more)][: 2 if chat.calls.allows_several else 1]
        jsonschema.validate(given, first)
        text = chat.write(*calls)
        assert chat.language(must_call=seed % 4 < 2).admits(text), (first, second, text)
        assert json.dumps(chat.read(text)) == json.dumps(("", "", calls)), (first, second, text)


@pytest.mark.parametrize("seeds", FEW_AND_MANY, ids=["few", "many"])
@pytest.mark.parametrize("name", FORMATS)
def test_random_walks_give_calls_that_validate(name, seeds):
    ended = 0
    for seed in seeds[::2]:
        rng = random.Random(f"walk {name} {seed}")
        schema, _ = draw_tool(rng)
        chat = Chat(name, {"f": schema}, is_special=rng.random() < 0.5)
        language, validator = chat.language(), jsonschema.Draft202012Validator(schema)
        for text in filter(None, (language.walk(rng) for _ in range(2))):
            _, content, calls = chat.read(text)
            assert calls and not content, (schema, text)
            assert all(validator.is_valid(arguments) for _, arguments in calls), (schema, text)
            ended += 1
    assert ended >= len(seeds) // 4


@pytest.mark.parametrize("seeds", FEW_AND_MANY, ids=["few", "many"])
def test_a_response_format_has_the_masks_of_llguidance(seeds):
    """Where llguidance reads a schema too. Only we allow an exponent in a number with bounds."""
    compared = 0
    for seed in range(4 * seeds.start, 4 * seeds.stop):
        rng = random.Random(seed)
        schema, value = draw_tool(rng)
        if any(word in json.dumps(schema) for word in ("exclusiveMinimum", "(?!")):
            continue
        ours = Language(document_grammar(schema))
        matchers = ours.matcher(), Language(f"start: {json_rule(schema)}").matcher()
        try:
            matchers[1].mask()
        except GrammarError:
            continue
        text = json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=False).encode()
        for place, token in enumerate([*text, EOS]):
            assert set(allowed(matchers[0])) == set(allowed(matchers[1])), (schema, text[:place])
            for matcher in matchers:
                matcher.consume(token)
        compared += 1
    assert compared >= len(seeds)
