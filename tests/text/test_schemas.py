"""Schemas as pydantic, zod, OpenAPI, MCP servers and data sets write them."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import pathlib
import random
import re
import sys
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from tests.text.harness import (
    INTEGER,
    STRING,
    TAG_FORMATS,
    Chat,
    Language,
    document_grammar,
    record,
)
from tokenshard.text.schemas import terminals
from tokenshard.text.tools.calls import dumps

# One format for each way to spell a value.
SPELLINGS = ["hermes", "qwen3_xml", "glm45", "gemma4", "lfm2"]
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
)
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"
DOUBLE = sys.float_info.max
CAT, DOG = record(meows=INTEGER), record(barks=INTEGER)
# For each kind of schema: the schema of one property, values that fit, and values that do not.
CASES = {
    "nullable": (INTEGER | {"nullable": True}, [None, 3], ["x"]),
    "nullable enum": ({"type": "string", "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
    "nullable allOf": ({"allOf": [CAT], "nullable": True}, [None, {"meows": 1}], [{}]),
    "annotations": (
        INTEGER | {"format": "int32", "example": 1, "x-order": 2, "deprecated": True, "xml": {}},
        [1],
        ["x"],
    ),
    "null keywords": (STRING | {"enum": None, "maxLength": None, "items": None}, ["a"], []),
    "unknown format": (STRING | {"format": "password"}, ["a"], []),
    "idle keywords": ({"type": "array", "uniqueItems": False, "if": {}}, [[1, 1]], [{}]),
    "zod's record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": STRING},
        [{"HOME": "here"}],
        [{"HOME": 1}],
    ),
    "enum of keys": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 1},
        [{"b": 1, "a": 2}],
        [{"c": 1}, {}],
    ),
    "patterns of keys": (
        {"type": "object", "patternProperties": {"^x-": INTEGER}, "additionalProperties": STRING},
        [{"x-a": 1, "b": "c"}],
        [{"x-a": "c"}, {"b": 1}],
    ),
    "count of properties": (
        {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "minProperties": 2}
        | {"maxProperties": 2, "additionalProperties": False},
        [{"a": 1, "c": 1}, {"b": 1, "c": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "zod's optional": ({"anyOf": [{"not": {}}, INTEGER]}, [1], ["x"]),
    "zod's email": (STRING | {"format": "email", "pattern": ZOD_EMAIL}, ["a@b.ch"], ["a..b@c.ch"]),
    "zod's duration": (STRING | {"pattern": ZOD_DURATION}, ["P1W", "P1DT2M"], ["P", "P1DT"]),
    "zod's time": (STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}, ["10:30"], ["10"]),
    "zod's escapes": (STRING | {"pattern": r"^\<\é\>[^\0][^]"}, ["<é>ab"], ["é>ab", "<é>a"]),
    "python's anchors": (STRING | {"pattern": r"\A[a-z]{,2}\Z"}, ["ab"], ["abc"]),
    "plain brackets": (STRING | {"pattern": r"^a{[^[\]]{2}}\p{L}$"}, ["a{bc}d"], ["a{b[}d"]),
    "a bound alone": ({"allOf": [INTEGER, {"exclusiveMaximum": 0}]}, [-1], [0]),
    "draft 4 bound": (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, [1], [0]),
    "draft 7 tuple": (
        {"type": "array", "items": [STRING, INTEGER], "additionalItems": False},
        [[], ["a"], ["a", 1]],
        [[1], ["a", 1, 1]],
    ),
    "uint64": (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [0, 2**64 - 1], [-1, 2**64]),
    "double": (
        {"type": "number", "minimum": -DOUBLE, "maximum": DOUBLE},
        [-1.5, 1e300, DOUBLE],
        [],
    ),
    "positive": ({"type": "number", "exclusiveMinimum": 0}, [1e-05, 2.5e-12, 3], [0, -1e-05]),
    "rate": (
        {"type": "number", "minimum": 1e-06, "maximum": 5e-05},
        [1e-06, 3.5e-05],
        [6e-05, 9e-07],
    ),
    "long string": (STRING | {"minLength": 1, "maxLength": 60000}, ["abc", "<a>\n" * 60], [""]),
    "own quotes": (STRING | {"pattern": '^".*"$'}, ['"a"'], ["a"]),
    "oneOf of open objects": ({"oneOf": [CAT, DOG]}, [{"barks": 1}], [{"meows": 1, "barks": 1}]),
    "oneOf of lists": (
        {"oneOf": [{"type": "array", "items": STRING}, {"type": "array", "items": INTEGER}]},
        [["a"], [1]],
        [[]],
    ),
    "titled enum": ({"oneOf": [{"const": c, "title": c} for c in "ab"]}, ["a", "b"], ["c"]),
    "string or list": (
        {"anyOf": [STRING | {"maxLength": 4}, {"type": "array"}]},
        ["abc", [1, 2, 3]],
        ["abcde"],
    ),
    "python's int": ({"type": "int"}, [3], ["x"]),
    "capitals": ({"type": "ARRAY", "items": {"type": "STRING"}}, [["1"]], [[1]]),
    "python's generics": ({"type": "Optional[List[int]]"}, [[1], None], [1]),
    "an optional str": ({"type": "str, optional"}, ["12"], []),
}


def assert_holds(chat, fitting, others=()):
    language = chat.language()
    for arguments in fitting:
        text = chat.write(("f", arguments))
        assert language.admits(text), text
        assert json.dumps(chat.read(text)[2]) == json.dumps([("f", arguments)])
    for arguments in others:
        assert not language.admits(chat.write(("f", arguments))), arguments


@pytest.mark.parametrize("case", CASES)
def test_a_schema_holds_in_every_spelling_and_as_a_response_format(case):
    schema, fitting, others = CASES[case]
    for name in SPELLINGS:
        chat = Chat(name, {"f": record(x=schema)})
        assert_holds(chat, *([{"x": value} for value in values] for values in (fitting, others)))
    document = Language(document_grammar(schema))
    assert all(document.admits(dumps(value)) for value in fitting)
    assert not any(document.admits(dumps(value)) for value in others)


class Unit(enum.Enum):
    C = "C"
    ONE = "1"


class Post(pydantic.BaseModel):
    kind: Literal["post"] = "post"
    code: str


class Map(pydantic.BaseModel):
    kind: Literal["map"] = "map"
    code: int


Place = Annotated[Post | Map, pydantic.Field(discriminator="kind")]


class Trip(pydantic.BaseModel):
    zip: str
    unit: Unit | None
    place: Place
    file: pathlib.Path
    price: decimal.Decimal
    id: uuid.UUID
    start: datetime.datetime
    length: datetime.timedelta
    host: ipaddress.IPv6Address
    link: pydantic.HttpUrl
    counts: dict[Unit, int]
    pair: tuple[int, str]
    legs: list["Trip"] = []


@pytest.mark.parametrize("name", SPELLINGS)
def test_models_of_pydantic(name):
    leg = Trip(
        zip="12345",
        unit="1",
        place=Map(code=1),
        file="a/b",
        price="0",
        id=uuid.UUID(int=5),
        start="2024-01-31T10:00:00Z",
        length=90061,
        host="::1",
        link="https://example.org/a?b=1",
        counts={"C": 1},
        pair=(1, "2"),
    ).model_dump(mode="json") | {"price": 1.5}
    trip = leg | {"unit": None, "legs": [leg]}
    assert_holds(Chat(name, {"f": Trip.model_json_schema()}), [trip], [{}, trip | {"legs": [[]]}])
    either = Chat(name, {"f": pydantic.TypeAdapter(Place).json_schema()})
    places = [{"kind": "post", "code": "12345"}, {"kind": "map", "code": 12345}]
    assert_holds(either, places, [{}, {"kind": "map", "code": "x"}])


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(
    "schema",
    [
        record(a=STRING, b={"$ref": "#/properties/a"}),
        record(a={"$ref": "#/definitions/a~1b"}, b=STRING) | {"definitions": {"a/b": STRING}},
        record(a={"$ref": "#word"}, b=STRING | {"$anchor": "word"}),
        record(a={"$ref": "word"}, b=STRING | {"$id": "word"}) | {"$id": "https://example.org/f"},
        {"allOf": [record(a=STRING), {"$ref": "#/$defs/b"}], "$defs": {"b": record(b=STRING)}},
        {"type": "dict", "additionalProperties": STRING, "minProperties": 2},
        {"anyOf": [record(a=INTEGER, c=INTEGER), record(a=STRING, b=STRING)]},
    ],
    ids=["sibling", "definitions", "anchor", "id", "allOf", "table", "anyOf"],
)
def test_strings_of_digits_stay_strings_wherever_the_schema_says_so(name, schema):
    assert_holds(Chat(name, {"f": schema}), [{"a": "1", "b": "2"}], [{"a": "1"}])


def test_an_untagged_union_is_not_decided_by_its_first_argument():
    schema = {"anyOf": [record(a=STRING, b=STRING), record(a=INTEGER, c=INTEGER)]}
    for name in TAG_FORMATS:
        assert_holds(Chat(name, {"f": schema}), [{"a": 1, "c": 2}, {"a": "1", "b": "2"}])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "'x': a grammar cannot enforce uniqueItems"),
        (
            {"type": "array", "items": record(y={"not": STRING})},
            r"'x\[\].y': a grammar cannot enforce not",
        ),
        ({"$ref": "https://example.org/x"}, r"'x': \$ref .* is not in this schema"),
        ({"$ref": "#/$defs/absent"}, r"'x': \$ref '#/\$defs/absent'"),
        ({"type": "text"}, "'x': the type 'text' is unknown"),
        ({"maxLength": "few"}, "'x': maxLength cannot be 'few'"),
        (STRING | {"pattern": "((?=a)a|b)" * 40}, "'x': its pattern has too many lookaheads"),
        ({"anyOf": {}}, "'x': anyOf must be a list"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "'x': a value could fit several branches"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "'x': no value fits"),
        ({"oneOf": [{"const": 1}, {"enum": [1]}]}, "'x': no value fits"),
        (record() | {"additionalProperties": False, "minProperties": 1}, "'x': no value fits"),
        ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": -i}]} for i in range(40)]}, "past the"),
    ],
)
def test_a_refusal_names_the_tool_and_the_property_but_free_calls_are_read(schema, cause):
    chat = Chat("qwen3_xml", {"f": record(x=schema)})
    with pytest.raises(ValueError, match=f"^tool 'f', property .*{cause}"):
        chat.language()
    assert chat.read(chat.write(("f", {"x": "abc"})))[2] == [("f", {"x": "abc"})]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_grammar_grows_as_its_schema_does(name):
    def chained(count):
        links = {f"m{i}": record(a={"$ref": f"#/$defs/m{i + 1}"}) for i in range(count)}
        codes = {"enum": [*range(10 * count), *(f"n{i}" for i in range(10 * count))]}
        models = {f"p{i}": {"items": {"$ref": f"#/$defs/m{i}"}} for i in range(count)}
        coded = {f"q{i}": {"anyOf": [{"$ref": "#/$defs/codes"}, CAT]} for i in range(count)}
        return {"properties": models | coded, "$defs": links | {f"m{count}": {}, "codes": codes}}

    small, large = (len(Chat(name, {"f": chained(n)}).language().lark) for n in (25, 100))
    assert large < 4.5 * small and large < 6 * len(json.dumps(chained(100)))
    assert_holds(Chat(name, {"f": chained(25)}), [{"p24": [{"a": 1}], "q3": "n249"}], [{"q3": 250}])


@pytest.mark.parametrize(
    "pattern",
    [
        *("^a(?!b)", "(?=.*c)ab", "^(a|b$)", "(^a$)|(^bb$)", "^(?!^a*$)[ab]*$"),
        *("^(a(?=b))?.c$", "^(?:a(?!b(?=c))|c)b", "a(?=b$|c)"),
        *("(^|c)a(c|$)", "(?:(^a|b)|c)b"),
    ],
)
def test_a_pattern_with_lookaheads_has_exactly_its_matches(pattern):
    chat = Chat("glm45", {"f": record(x=STRING | {"pattern": pattern})})
    language = chat.language()
    for length in range(4):
        for text in map("".join, itertools.product("abc", repeat=length)):
            is_admitted = language.admits(chat.write(("f", {"x": text})))
            assert is_admitted == bool(re.search(pattern, text)), text


def test_a_range_of_integers_has_exactly_its_members():
    rng = random.Random(0)
    for _ in range(30):
        low, high = sorted(rng.randint(-(10 ** rng.randint(0, 4)), 1200) for _ in "ab")
        language = Language(f"start: {terminals.integers(low, high)}")
        for value in {
            low - 1,
            low,
            high,
            high + 1,
            0,
            *(rng.randint(-999, 1300) for _ in range(9)),
        }:
            assert language.admits(str(value)) == (low <= value <= high), (low, high, value)


@pytest.mark.parametrize("pattern", ["[^]", "^(a|aa)+$", "(a{9999}){9999}"])
def test_a_pattern_that_is_too_hard_to_match_does_not_cost_a_free_call(pattern):
    chat, call = (
        Chat("glm45", {"f": record(x=STRING | {"pattern": pattern})}),
        ("f", {"x": "a" * 60 + "b"}),
    )
    assert chat.read(chat.write(call))[2] == [call]
