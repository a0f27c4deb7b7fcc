"""What trained models write is read as it was meant, and what is ambiguous stays content."""

import json
import re

import pytest

from tests.text.harness import FORMATS, INTEGER, STRING, TAG_FORMATS, THINK, Chat, record
from tokenshard.text.tools import formats

TOOLS = {"read": {"properties": {"path": STRING, "mode": STRING}}, "time": {"properties": {}}}
READ, TIME = ("read", {"path": "a.txt", "mode": "r"}), ("time", {})
TIME_JSON = json.dumps({"name": "time", "arguments": {}})
WITH_OPENERS = [name for name, calls in FORMATS.items() if calls.writes_opener]
WITH_CLOSERS = [name for name, calls in FORMATS.items() if calls.closer]


@pytest.mark.parametrize("name", WITH_OPENERS)
def test_a_call_ends_the_reasoning_only_if_nothing_follows_it(name):
    chat = Chat(name, TOOLS, reasoning=THINK, starts_in_reasoning=True)
    call, mention = chat.write(READ), f"I write {chat.calls.opener} first."
    assert chat.read(f"Hm.\n{call}") == ("Hm.", "", [READ])
    assert chat.read(f"Hm.\n{call}\n</think>\n") == ("Hm.", "", [READ])
    assert chat.read(f"{mention}\n{call}") == (mention, "", [READ])
    assert chat.read(f"Say {call}. No.</think>Hi") == (f"Say {call}. No.", "Hi", [])
    assert chat.read(f"{call}</think>{chat.write(TIME)}") == (call, "", [TIME])
    assert chat.read(f"Hm. {call[:-12]}", is_cut_off=True) == (f"Hm. {call[:-12]}".strip(), "", [])
    assert chat.read(f"Hm. {call} Or not.") == ("Hm.", f"{call} Or not.", [])


@pytest.mark.parametrize("name", WITH_OPENERS)
def test_a_turn_that_ends_in_its_reasoning_is_not_empty(name):
    chat = Chat(name, TOOLS, reasoning=THINK, starts_in_reasoning=True)
    assert chat.read("It is 4.\n") == ("It is 4.", "It is 4.", [])
    assert chat.read("It is", is_cut_off=True) == ("It is", "", [])
    call = chat.write(READ)
    for text in f"{call} Or not.", call.replace("read", ""):
        _, content, calls = chat.read(f"Hm. {text}</think>")
        assert content == text or (calls and not content)
    mention = f"No {chat.calls.opener} is needed."
    assert chat.read(f"{mention}</think>") == (mention, "", [])


@pytest.mark.parametrize("name", TAG_FORMATS)
def test_a_misspelt_tag_never_becomes_part_of_a_value(name):
    chat = Chat(name, TOOLS)
    text, closer = chat.write(READ), chat.calls.value_closer.strip()
    damaged = [text.replace(closer, wrong, 1) for wrong in ("</path>", closer[:-1])]
    damaged.append(text.replace(closer, "", 1).replace("mode</arg_key>", "mode"))
    for each in damaged:
        assert chat.read(each) in [("", each, []), ("", "", [READ])]


@pytest.mark.parametrize(
    ("name", "right", "written"),
    [
        ("qwen3_xml", "=read", '="read"'),
        ("qwen3_xml", "=path", "='path'"),
        ("qwen3_xml", "\n", "\r\n"),
        ("minimax_m2", "read", "functions.read"),
        ("glm45", "read", "read()"),
        ("glm45", "<arg_value>", ""),
        ("glm45", "</arg_key>", ""),
        ("glm-lines", "<arg_value>", ""),
        ("glm45", "<tool_call>read", "read\n"),
        ("hermes", '<tool_call>\n{"name": ', '{"name":'),
        ("lfm2", "'a.txt'", "'''a.txt'''"),
        ("lfm2", "'a.txt'", "(r'a.txt')"),
    ],
)
def test_a_call_is_read_in_spite_of_a_slip(name, right, written):
    chat = Chat(name, TOOLS)
    assert right in (text := chat.write(READ))
    assert chat.read(text.replace(right, written)) == ("", "", [READ])


@pytest.mark.parametrize(
    ("name", "nothing"),
    [("hermes", '""'), ("kimi_k2", ""), ("deepseek_v31", ""), ("openai", "")],
)
def test_a_call_without_arguments_needs_no_braces(name, nothing):
    chat = Chat(name, TOOLS)
    assert chat.read(chat.write(TIME).replace("{}", nothing)) == ("", "", [TIME])


@pytest.mark.parametrize("name", TAG_FORMATS)
def test_a_doubled_closing_tag_never_becomes_part_of_a_value(name):
    chat = Chat(name, TOOLS)
    for closer in chat.calls.value_closer, chat.calls.value_closer.strip():
        text = chat.write(READ).replace(closer, closer * 2, 1)
        assert chat.read(text) == ("", text, [])


def test_a_repeated_opener_is_no_part_of_the_reasoning():
    chat = Chat("hermes", TOOLS, reasoning=THINK, starts_in_reasoning=True)
    assert chat.read("\n<think>\nHm.</think>Hi") == ("Hm.", "Hi", [])
    assert chat.read("<thin", is_cut_off=True) == ("<thin", "", [])


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "minimax_m2"])
def test_a_grammar_lets_a_call_end_the_reasoning(name, is_special):
    chat = Chat(name, TOOLS, is_special, reasoning=THINK, starts_in_reasoning=True)
    language, call = chat.language(), chat.write(READ)
    assert language.admits(f"Hm.\n{call}") and language.admits(f"Hm.</think>\n\n{call}")
    assert is_special or language.admits(f"Use {chat.calls.opener} tags.</think>{call}")
    assert not language.admits("Hm.\n" + call.replace("read", "other"))


@pytest.mark.parametrize("name", [name for name, calls in FORMATS.items() if calls.giveaway])
def test_a_call_of_a_known_tool_needs_no_opener(name):
    chat = Chat(name, TOOLS)
    call = chat.write(READ).removeprefix(chat.calls.opener).lstrip()
    assert chat.read(f"I will look.\n\n{call}") == ("", "I will look.", [READ])
    assert not chat.language(must_call=False).admits(f"I will look.\n\n{call}")
    for text in call.replace("read", "unread"), f"Like this:\n```\n{call}\n```":
        assert chat.read(text) == ("", text, [])


@pytest.mark.parametrize("name", WITH_CLOSERS)
def test_a_call_of_a_known_tool_needs_no_closer_unless_it_is_cut_off(name):
    chat = Chat(name, TOOLS)
    text = chat.write(READ).removesuffix(chat.calls.closer)
    assert chat.read(text) == ("", "", [READ])
    assert chat.read(text + chat.write(TIME)) == ("", "", [READ, TIME])
    assert chat.read(text, is_cut_off=True) == ("", text, [])
    assert chat.read(unknown := text.replace("read", "other")) == ("", unknown, [])


@pytest.mark.parametrize("name", TAG_FORMATS)
def test_a_value_without_its_closing_tag_swallows_nothing(name):
    chat = Chat(name, TOOLS)
    closer, other = chat.calls.value_closer, ("read", {"path": "b.txt"})
    for calls in [READ], [other, READ], [other, TIME], [other]:
        text = chat.write(*calls)
        for unclosed in text.replace(closer, "", 1), "".join(text.rsplit(closer, 1)):
            assert chat.read(unclosed) == ("", "", calls)
    unknown = chat.write(("read", {"path": "a", "size": "b"})).replace(closer, "", 1)
    assert chat.read(unknown) == ("", unknown, [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_lacks_any_one_tag_gives_no_wrong_call(name):
    chat, calls = Chat(name, TOOLS), [READ, ("read", {"path": "b.txt"})]
    text = chat.write(*calls[: 2 if chat.calls.allows_several else 1])
    for tag in re.finditer(r"<[^<>]*>|\[[A-Z_]+\]", text):
        _, content, found = chat.read(damaged := text[: tag.start()] + text[tag.end() :])
        assert all(call in calls for call in found) and (found or content), damaged


@pytest.mark.parametrize("name", FORMATS)
def test_a_string_may_hold_closing_tags(name):
    chat = Chat(name, TOOLS)
    tags = re.findall(r"</[^<>]*>|<[^<>]*(?:end|END|call\|)[^<>]*>", chat.write(READ))
    for tag in [*tags, "</tool_call>", "[TOOL_CALLS]"]:
        call = "read", {"path": f'END = "{tag}"  # ends a value\nx = 1', "mode": "r"}
        assert chat.read(chat.write(call)) == ("", "", [call])
        assert "key" in tag or chat.language().admits(chat.write(call))


@pytest.mark.parametrize("name", TAG_FORMATS)
def test_under_a_grammar_a_closing_tag_that_is_not_quoted_ends_its_value(name):
    chat = Chat(name, TOOLS)
    language, closer = chat.language(), chat.calls.value_closer
    for value in f"{closer}x", f"a{closer}x":
        assert not language.admits(chat.write(("read", {"path": value})))


@pytest.mark.parametrize("name", TAG_FORMATS)
def test_a_value_that_holds_a_whole_call_is_never_run_as_one(name):
    chat = Chat(name, TOOLS)
    call = "read", {"path": f"Example:\n{chat.write(READ)}\nor\n{chat.write(READ)}\nThat is all."}
    assert chat.read(text := chat.write(call)) in [("", "", [call]), ("", text, [])]


@pytest.mark.parametrize("name", TAG_FORMATS)
def test_odd_names_and_tags_inside_a_list_are_read_as_written(name):
    tags = ["</arg_value><arg_key>", "\n</parameter>\n</function>"]
    arguments = {"a": "[1", "a>b<": "v", "": 2, "tags": tags}
    schema = record(**{"a": STRING, "a>b<": STRING, "": INTEGER, "tags": {"type": "array"}})
    for tool in "f g", "f[0]>":
        chat = Chat(name, {"f": {}, tool: schema})
        assert chat.read(chat.write((tool, arguments)))[2] == [(tool, arguments)]


@pytest.mark.parametrize("name", ["qwen3_xml", "glm45", "minimax_m2"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "boolean"}, True),
        ({"type": ["integer", "null"]}, None),
        ({"type": "array", "items": STRING}, ["a", "it's", "a\n\\"]),
        ({"type": "object"}, {"a": [None, False], "b": {"c": 1e-05}}),
        (record(on={"type": "boolean"}, unit={"enum": ["C"]}), {"on": False, "unit": "C"}),
    ],
)
def test_a_value_may_be_spelt_as_in_python(name, schema, value):
    chat = Chat(name, {"f": record(x=schema)})
    text = chat.write(("f", {"x": str(value)}))
    assert chat.read(text)[2] == [("f", {"x": value})] and chat.language().admits(text)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "True", "True"),
        (STRING, "['a']", "['a']"),
        (STRING, '"Oslo"', '"Oslo"'),
        ({"enum": ["C"]}, '"C"', "C"),
        (INTEGER, " 3 ", 3),
        (INTEGER, "many", "many"),
        (INTEGER | {"maximum": 5}, "12", 12),
        ({"anyOf": [INTEGER | {"maximum": 5}, STRING]}, "12", "12"),
        ({"type": "array"}, "(1, 2)", [1, 2]),
        ({}, "(1)", "(1)"),
        ({"type": "array"}, "[(1), (1,), (), +1_000, .5]", [1, [1], [], 1000, 0.5]),
        ({"type": "array"}, "{'a', r'\\n'}", ["a", "\\n"]),
        ({"type": "array"}, '"[1]"', [1]),
        ({"type": "object"}, "{1: 'a'}", {"1": "a"}),
        ({"type": "boolean"}, "TRUE", True),
        (INTEGER, '"3"', 3),
        (INTEGER, "007", 7),
        *(({}, text, text) for text in ("+4712", "1.", "007", "{1}", "TRUE")),
        ({"type": "number"}, "1e400", 10**400),
    ],
)
def test_the_schema_decides_what_a_bare_value_is(schema, text, value):
    chat = Chat("qwen3_xml", {"f": record(x=schema)})
    assert chat.read(chat.write(("f", {"x": text})))[2] == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"Wait.\n<tool_call>[{TIME_JSON}]</tool_call>\n", "Wait.", [TIME]),
        ("hermes", "<tool_call>{'name': 'f', 'arguments': {'a': True,}}</tool_call>", "", None),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": "{\\"a\\": true}"}</tool_call>',
            "",
            None,
        ),
        (
            "hermes",
            f"<tool_call>{{</tool_call><tool_call>{TIME_JSON}",
            "<tool_call>{</tool_call>",
            [TIME],
        ),
        ("hermes", ' a <tool_call>{"name": "f", "arguments": [1]}</tool_call> b <tool', None, []),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>', None, []),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "C:\\new\\dir"}}</tool_call>',
            None,
            [],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "C:\\app"}}</tool_call>', None, []),
        ("qwen3_xml", "<tool_call><function=time/></tool_call>", "", [TIME]),
        ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call> <tool_call></tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "f</tool_call>', None, []),
        ("hermes", "<tool_call>" + "[" * 20000, None, []),
        ("hermes", TIME_JSON, None, []),
        ("hermes", " <thin", None, []),
        ("granite", f" [{TIME_JSON}]", "", [TIME]),
        ("granite", "[1] says so", None, []),
        ("phi4_mini_json", f"functools[{TIME_JSON}]", "", [TIME]),
        ("phi4_mini_json", "Import functools first.", None, []),
        ("llama3_json", f"<|python_tag|>{TIME_JSON}; {TIME_JSON}", "", [TIME, TIME]),
        ("llama3_json", '{"name": "Ada"}', None, []),
        ("mistral", "[TOOL_CALLS]time[CALL_ID]a1[ARGS]{}", "", [TIME]),
        ("pythonic", "[time(), read('a.txt')]", None, []),
        ("lfm2", "<|tool_call_start|>[f(a=True)]<|tool_call_end|>On it.", "On it.", None),
        ("olmo3", "<function_calls>f(a=true)</function_calls>", "", None),
        ("gemma4", "<|tool_call>call:f{ a: true }<tool_call|>", "", None),
        ("qwen3_xml", "<tool_call><function=f>oops</function></tool_call>", None, []),
        ("qwen3_xml", "<tool_call><function=f><parameter=a>true</parameter></tool_call>", "", None),
        ("glm45", f"<tool_call>{TIME_JSON}</tool_call><tool_call>f oops</tool_call>", None, []),
        ("glm45", "<tool_call>f<arg_key>a</arg_key></tool_call>", None, []),
        ("glm45", "Calls begin with the <tool_call> tag", None, []),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_reply_loses_no_text(name, text, content, calls):
    """A content of None stands for the whole text, and calls of None for f(a=True)."""
    expected = (
        text if content is None else content,
        [("f", {"a": True})] if calls is None else calls,
    )
    assert Chat(name, TOOLS, reasoning=THINK).read(text) == ("", *expected)


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("<|channel|>final<|message|>Use to=x.<|return|>", "Use to=x.", []),
        (" to=functions.time<|channel|>commentary json<|message|>{}<|call|>", "", [TIME]),
        ("<|channel|>commentary to=functions.time <|constrain|>json<|message|>{}", "", [TIME]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.time<|message|>{}",
            "Wait.",
            [TIME],
        ),
    ],
)
def test_harmony_sorts_messages_by_their_headers(text, content, calls, is_special):
    chat = Chat("openai", TOOLS, is_special)
    for thought, reasoning in ("", ""), (ANALYSIS, "Hm."):
        assert chat.read(thought + text) == (reasoning, content, calls)
        assert chat.language(must_call=False).admits(thought + text)
        assert chat.language().admits(thought + text) == (not content)


@pytest.mark.parametrize("missing", ["<|end|>", "<|start|>assistant", "<|end|><|start|>assistant"])
def test_a_header_ends_the_reasoning_of_gpt_oss(missing):
    chat, thought = Chat("openai", TOOLS), ANALYSIS.replace(missing, "")
    assert chat.read(f"{thought}<|channel|>final<|message|>Hi") == ("Hm.", "Hi", [])
    assert chat.read(thought + chat.write(READ)) == ("Hm.", "", [READ])
    assert not chat.language(must_call=False).admits(
        ANALYSIS.replace("Hm.", chat.write(READ)) + chat.write(TIME)
    )


def test_a_message_to_a_built_in_tool_of_gpt_oss_is_content():
    message = "<|channel|>analysis to=python code<|message|>print(1)"
    reasoning, content, calls = Chat("openai", TOOLS).read(ANALYSIS + message)
    assert (reasoning, calls) == ("Hm.", []) and content.endswith(message)


@pytest.mark.parametrize("is_special", [False, True])
def test_the_markers_around_an_answer_are_left_out(is_special):
    thinking = formats.REASONING_FORMATS["cohere_command3"]
    answer = formats.answer_format("<|START_RESPONSE|>", None, thinking)
    chat = Chat("cohere_command3", TOOLS, is_special, reasoning=thinking, answer=answer)
    text = "Hm.".join(thinking) + "yes".join(answer)
    assert chat.read(text) == ("Hm.", "yes", [])
    assert chat.language(must_call=False).admits(text)
    assert chat.language(must_call=False, answer='start: "yes"').admits(text)
