"""Each family's format is found from its chat template, and reads what that template writes."""

import importlib.metadata
import json
import re
from pathlib import Path

import pytest

from tests.text.harness import FORMATS, INTEGER, STRING, Chat, record
from tokenshard import InvalidRequestError
from tokenshard.text.rendering import Renderer
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.text.tools.choice import ToolChoice, chosen_form

SCHEMA = record(city=STRING, days=INTEGER, metric={"type": "boolean"}, tags={"type": "array"})
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": SCHEMA}}
]
ARGUMENTS = {"city": "12345", "days": 3, "metric": True, "tags": ["a", {"b": None}]}
QUESTION = {"role": "user", "content": "Weather?"}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
TURN = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "sunny"},
]
# The published templates that TRL ships, by the format of their calls.
PUBLISHED = {
    "hermes": "qwen2_5 qwen3 smollm2 gemma3 phi4",
    "qwen3_xml": "qwen3_coder qwen3_coder_v2 qwen3_5_think qwen3_6 nemotron_3_nano",
    "glm45": "glm4_7 glm5_2",
    "glm-lines": "glm4moe",
    "llama3_json": "llama3_1 llama3_2",
    "mistral-named": "mistral_medium_3_5",
    "gemma4": "gemma4 gemma4_v10 diffusion_gemma",
    "deepseek_v3": "deepseekv3 deepseekv3_v4",
    "deepseek_v31": "deepseekv3_v6",
    "openai": "gptoss",
    "lfm2": "lfm2 lfm2_v2 lfm2_v3 lfm2_2_5",
    "olmo3": "olmo3_instruct olmo3_think",
    "phi4_mini_json": "phi4_mini",
}


def writing(calls, call, between=""):
    """A template that puts a turn's calls into `calls`, each as `call` with the function `f`."""
    each = "{% for c in m.tool_calls %}{% set f = c.function %}" + call
    each += "{{ '' if loop.last else '" + between + "' }}{% endfor %}"
    return (
        "{{ tools | tojson }}{% for m in messages %}<s>{{ m.content }}{{ m.tool_call_id }}"
        "{% if m.tool_calls %}" + calls.replace("CALLS", each, 1) + "{% endif %}</s>{% endfor %}"
    )


def invocation(prefix, attribute=""):
    value = "{{ v if v is string else v | tojson }}"
    argument = f'<{prefix}parameter name="{{{{ k }}}}"{attribute}>{value}</{prefix}parameter>\n'
    arguments = "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"
    return f'<{prefix}invoke name="{{{{ f.name }}}}">\n{arguments}</{prefix}invoke>\n'


JSON = "{{ f.arguments | tojson }}"
OWN = {
    "kimi_k2": writing(
        "<|tool_calls_section_begin|>CALLS<|tool_calls_section_end|>",
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
    ),
    "minimax_m2": writing("<minimax:tool_call>\nCALLS</minimax:tool_call>", invocation("")),
    "deepseek_v32": writing(
        "<｜DSML｜function_calls>\nCALLS</｜DSML｜function_calls>",
        invocation("｜DSML｜", ' string="{{ (v is string) | tojson }}"'),
    ),
    "nemotron_json": writing("<TOOLCALL>[CALLS]</TOOLCALL>", "{{ f | tojson }}", ", "),
    "cohere_command3": writing(
        "<|START_ACTION|>[\n{{ '    ' }}CALLS{{ '\\n' }}]<|END_ACTION|>",
        '{"tool_call_id": "0", "tool_name": "{{ f.name }}", "parameters": ' + JSON + "}",
    ),
}


def published(name):
    trl = importlib.metadata.distribution("trl")
    return trl.locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def render(checkpoint):
    tokenizer = Tokenizer(Path(checkpoint))

    def render(template, messages, **fields):
        renderer = Renderer(tokenizer.with_chat_template(template, {}))
        return renderer.render({"messages": messages, "tools": TOOLS} | fields)

    return render


@pytest.mark.parametrize(
    ("name", "file"),
    [(name, file) for name, files in PUBLISHED.items() for file in files.split()]
    + [(name, None) for name in OWN],
)
def test_a_call_in_the_history_is_one_that_the_format_reads_and_admits(render, name, file):
    template = published(file) if file else OWN[name]
    prompt = render(template, [QUESTION, *TURN])
    calls = prompt.reply_form.calls
    assert type(calls) is type(FORMATS[name]) and calls.end == FORMATS[name].end
    assert "Does." in prompt.text and "sunny" in prompt.text

    opener = {"llama3_json": '{"name"', "openai": " to="}.get(name, calls.opener)
    value = prompt.text.index("12345")
    last = calls.closer or {"openai": "<|call|>"}.get(name, "]}" + "}" * (name == "llama3_json"))
    written = prompt.text[prompt.text.rindex(opener, 0, value) :]
    written = written[: written.index(last) + len(last)]
    chat = Chat(name, {"f": SCHEMA})
    assert chat.read(written) == ("", "", [("f", ARGUMENTS)])
    assert chat.language().admits(written)


def test_glm_4_gets_each_call_as_a_turn_and_no_call_escapes_a_strict_tool(render):
    template = (
        "{{ tools | length }}{% for m in messages %}{% if m.role == 'observation' %}<|observation|>"
        "{% elif m.role != 'tool' %}<|{{ m.role }}|>{{ m.metadata }}{% else %}{% continue %}"
        "{% endif %}{{ '\\n' + m.content }}{% endfor %}"
    )
    call = f"f\n{json.dumps(ARGUMENTS)}"
    text = render(template, [QUESTION, *TURN]).text
    assert text.endswith(f"<|assistant|>{call}<|observation|>\nsunny")
    chat = Chat("glm4", {"f": SCHEMA})
    assert chat.read(f"\nWait.<|assistant|>{call}") == ("", "\nWait.", [("f", ARGUMENTS)])
    language = chat.language(must_call=False)
    assert language.admits(call) and language.admits("f\nis a tool")
    assert not language.admits("Wait.\nf\n{}")


def test_kimi_sees_and_gives_ids_that_name_the_tool(render):
    prompt = render(OWN["kimi_k2"], [QUESTION, *TURN])
    assert prompt.text.count("functions.f:0") == 2
    assert prompt.reply_form.call_id("g", 1) == "functions.g:2"


@pytest.mark.parametrize(
    ("template", "sample"),
    [
        (published("muse_spark"), "atem:invoke"),
        (published("deepseekv4_1_flash"), "DSML"),
        (writing("<tool_call>CALLS</tool_call>", "{{ f.name }} with " + JSON), "A_TOOL with"),
        (writing("CALLS", "run {{ f.name }}" + JSON).replace("tools |", "0 |"), "run A_TOOL"),
    ],
    ids=["unknown", "a later version", "a known tag", "no place for tools"],
)
def test_a_format_that_no_parser_reads_is_refused_with_a_sample(render, template, sample):
    with pytest.raises(InvalidRequestError, match=f"(?s)format of calls is unknown.*{sample}"):
        form = render(template, [QUESTION]).reply_form
        chosen_form(form, ToolChoice.read("auto", TOOLS, True), enable_auto_tool_choice=True)
    assert render(template, [QUESTION], tools=None).text


@pytest.mark.parametrize(
    ("file", "messages", "thinks", "opener", "is_open"),
    [
        ("diffusion_gemma", [QUESTION], True, "<|channel>thought", False),
        ("gemma4_v10", [QUESTION, *TURN], True, "<|channel>thought", True),
        ("gemma4_v10", [QUESTION], False, None, False),
        ("gptoss", [QUESTION], True, "<|channel|>analysis<|message|>", False),
        ("olmo3_think", [QUESTION], True, "<think>", True),
        ("cohere2", [QUESTION], True, None, False),
    ],
)
def test_the_prompt_shows_where_the_reasoning_stands(
    render, file, messages, thinks, opener, is_open
):
    switch = {"enable_thinking": thinks}
    form = render(published(file), messages, chat_template_kwargs=switch).reply_form
    assert (form.reasoning and form.reasoning.opener, form.starts_in_reasoning) == (opener, is_open)


def test_a_system_message_that_needs_the_user_to_speak_last_survives_a_call(render):
    template = (
        "{{ tools | length }}{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}[TOOL_CALLS][{{ c.function | tojson }}]"
        "{% endfor %}{% endfor %}"
    )
    asked = [{"role": "system", "content": "Be brief."}, QUESTION]
    first, second = (render(template, chat).text for chat in (asked, asked + TURN))
    assert "Be brief." in first and second.startswith(first) and second.endswith("sunny")


@pytest.mark.parametrize("file", ["gemma4_v10", "gptoss", "qwen3_coder_v2"])
def test_a_template_that_lists_parameters_itself_sees_through_references(render, file):
    def prompt(**fields):
        return render(
            published(file), [QUESTION], tools=[{"function": {"name": "f"} | fields}]
        ).text

    tree = record(unit={"$ref": "#/$defs/Unit"}, parts={"type": "array", "items": {"$ref": "#"}})
    variants = [record(kind={"const": "post"}, code=STRING), {"$ref": "#/$defs/Tree"}]
    definitions = {"Tree": tree, "Unit": STRING | {"enum": ["kelvin"]}}
    text = prompt(parameters={"oneOf": variants, "$defs": definitions})
    assert all(word in text for word in ("post", "code", "kelvin", "parts")) and prompt()


def test_harmony_takes_back_a_turn_with_reasoning_a_preamble_and_two_calls(render):
    second = CALL | {"id": "second", "function": {"name": "g", "arguments": {}}}
    turn = TURN[0] | {"content": "Wait.", "reasoning": "Hm.", "tool_calls": [CALL, second]}
    late = {"role": "tool", "tool_call_id": "second", "content": "noon"}
    text = render(published("gptoss"), [QUESTION, turn, late, TURN[1]]).text
    assert re.search(r"(?s)Hm\.\n\nWait\..*to=functions.f.*sunny.*to=functions.g.*noon", text)
    assert "<|channel|>final" not in text


@pytest.mark.parametrize("file", ["gemma4_v10", "gptoss", "qwen3_coder_v2"])
def test_a_template_that_lists_parameters_itself_takes_any_schema_and_default(render, file):
    unit = {"$ref": "#/$defs/Unit"}
    schema = record(
        unit={"anyOf": [unit, {"type": "null"}], "default": None},
        level=INTEGER | {"enum": [1, 2], "default": 1},
        size={"oneOf": [STRING, INTEGER], "default": 1},
        anything=True,
        definitions={"$ref": "#/$defs/Scale"},
    )
    schema["$defs"] = {"Unit": STRING | {"enum": ["kelvin"]}, "Scale": STRING | {"enum": ["mohs"]}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    text = render(published(file), [QUESTION], tools=tools).text
    assert all(word in text for word in ("kelvin", "level", "size", "anything", "mohs"))
