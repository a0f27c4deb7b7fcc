"""Tools, reasoning and response formats on the chat route. Traces stand in for a model's wishes."""

import contextlib
import importlib.metadata
import json

import jsonschema
import openai
import pydantic
import pytest
from tokenizers import AddedToken

from tests.checkpoints import EOS, tiny_checkpoint, tiny_tokenizer
from tests.server.harness import CHAT, COMPLETIONS, MESSAGES, serving, start_engine
from tokenshard import ConfigError
from tokenshard.text import chat
from tokenshard.text.tools.calls import ToolCall
from tokenshard.text.tools.formats import CALL_FORMATS, call_format

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 4},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["city", "days", "unit", "zip"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "1"]}},
}
SCHEMAS = {"weather": WEATHER, "time": {"type": "object", "maxProperties": 0}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = {"city": "12", "days": 3, "unit": None, "zip": "07"}
CALLS = [("weather", ARGUMENTS), ("time", {})]
FIRST, SECOND = (json.dumps({"name": name, "arguments": given}) for name, given in CALLS)
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
GLM_TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
GLM_REPLY = (
    "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value>"
    "<arg_key>unit</arg_key><arg_value>null</arg_value>"
    "<arg_key>zip</arg_key><arg_value>07</arg_value></tool_call><tool_call>time</tool_call>"
)

# For each format: what shows it in a template, its special tokens, and a reply that makes CALLS.
FORMATS = {
    "hermes": (
        "<tool_call>",
        [],
        f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    ),
    "granite": ("<|tool_call|>", ["<|tool_call|>"], f"<|tool_call|>[{FIRST}, {SECOND}]"),
    "mistral": ("[TOOL_CALLS]", ["[TOOL_CALLS]"], f"[TOOL_CALLS] [{FIRST}, {SECOND}]"),
    "mistral-named": (
        "[TOOL_CALLS][ARGS]",
        ["[TOOL_CALLS]", "[ARGS]"],
        f"[TOOL_CALLS]weather[ARGS]{json.dumps(ARGUMENTS)}[TOOL_CALLS]time[ARGS]{{}}",
    ),
    "llama3_json": (
        "<|start_header_id|>",
        ["<|python_tag|>"],
        f"<|python_tag|>{FIRST}; {SECOND}".replace("arguments", "parameters"),
    ),
    "qwen3_xml": (
        "<tool_call><function=",
        ["<tool_call>", "</tool_call>"],
        f"<tool_call>\n<function=weather>\n{XML}</function>\n</tool_call>\n"
        "<tool_call>\n<function=time>\n</function>\n</tool_call>",
    ),
    "glm47": ("<tool_call><arg_key>", [], GLM_REPLY),
    "glm47-special": ("<tool_call><arg_key>", GLM_TAGS, GLM_REPLY),
    "deepseek_v32": (
        "｜DSML｜",
        ["｜DSML｜"],
        CALL_FORMATS["deepseek_v32"].write([ToolCall(*call) for call in CALLS]),
    ),
}
TEMPLATE = (
    "{# SIGN </think> #}{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
    "{% if enable_thinking is defined %}<think>{{ '' if enable_thinking else '</think>' }}"
    "{% endif %}"
)


class Agent:
    def __init__(self, client, tokenizer, reply):
        self.client, self.tokenizer, self.reply = client, tokenizer, reply
        self.api = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="-", http_client=client)

    def ask(self, says=None, ends=True, **options):
        """The choices of a reply, once it is known that a stream adds up to the same."""
        extra = {"return_token_ids": True} | options.pop("extra_body", {})
        if says is not None:
            extra["trace_decode_token_ids"] = self.tokenizer.encode(says) + [EOS] * ends
        options = {"messages": MESSAGES, "seed": 1, "max_tokens": 400, "logprobs": True} | options
        options |= {"model": "tiny", "extra_body": extra}
        whole = self.api.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.api.chat.completions.create(**options, stream=True):
            for choice in chunk.choices:
                choice.logprobs = None  # The client would copy all earlier ones at each chunk.
            state.handle_chunk(chunk)
        streamed = state.current_completion_snapshot.choices
        assert [*map(summary, streamed)] == [*map(summary, whole.choices)]
        for choice in whole.choices:
            assert len(choice.logprobs.content) == len(choice.token_ids)
        self.prompt = self.tokenizer.decode(whole.prompt_token_ids)
        return whole.choices


def summary(choice):
    message = choice.message
    reasoning = getattr(message, "reasoning", None)
    return reasoning or "", message.content or "", calls_of(choice), choice.finish_reason


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@contextlib.contextmanager
def agent_for(name, folder):
    sign, special, reply = FORMATS[name]
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=True) for text in special], special_tokens=True)
    tokenizer.add_tokens(["</think>"])
    tokenizer.chat_template = TEMPLATE.replace("SIGN", sign)
    tiny_checkpoint(folder, num_hidden_layers=1, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    with start_engine(str(folder)) as engine, serving(engine) as client:
        yield Agent(client, tokenizer, reply)


@pytest.fixture(scope="module", params=FORMATS)
def agent(request, tmp_path_factory):
    with agent_for(request.param, tmp_path_factory.mktemp("agent")) as agent:
        yield agent


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    with agent_for("hermes", tmp_path_factory.mktemp("hermes")) as agent:
        yield agent


def test_calls_are_read_and_their_results_go_back(agent):
    (choice,) = agent.ask(f"<think>\nhm\n</think>\n\n{agent.reply}", tools=TOOLS)
    assert summary(choice) == ("hm", "", CALLS, "tool_calls") and choice.message.content is None
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result {index}"}
        for index, call in enumerate(choice.message.tool_calls)
    ]
    history = [*MESSAGES, choice.message.model_dump(), *results]
    assert summary(*agent.ask("Sun. ", messages=history, tools=TOOLS)) == (
        "",
        "Sun. ",
        [],
        "length",
    )
    assert all(text in agent.prompt for text in ("weather;time;", "07", "result 0", "result 1"))


def test_a_call_that_is_cut_off_or_not_wanted_is_text(agent):
    cut = agent.reply[:45]
    assert summary(*agent.ask(cut, ends=False, tools=TOOLS)) == ("", cut, [], "length")
    (choice,) = agent.ask(agent.reply, tools=TOOLS, tool_choice="none")
    assert "weather" in choice.message.content and not calls_of(choice)


# The test of strict tools forces a named call too.
@pytest.mark.parametrize(
    "tool_choice", ["required", pytest.param(TOOLS[0], id="named", marks=pytest.mark.slow)]
)
def test_a_forced_call_fits_its_schema(agent, tool_choice):
    options = {"n": 2, "reasoning_effort": "none", "logit_bias": {EOS: 20}}
    for choice in agent.ask(tools=TOOLS, tool_choice=tool_choice, **options):
        assert choice.finish_reason == ("tool_calls" if tool_choice == "required" else "stop")
        assert calls_of(choice) and not choice.message.content
        for name, arguments in calls_of(choice):
            assert tool_choice == "required" or name == "weather"
            jsonschema.validate(arguments, SCHEMAS[name])


def test_a_strict_tool_is_enforced_while_text_stays_free(agent):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert summary(*agent.ask("<think>a</think>No.", tools=strict)) == ("a", "No.", [], "length")
    (forced,) = agent.ask(tools=strict, tool_choice=TOOLS[0], reasoning_effort="none")
    [(name, arguments)] = calls_of(forced)
    assert (name, forced.finish_reason, forced.message.content) == ("weather", "stop", None)
    jsonschema.validate(arguments, WEATHER)
    text = agent.tokenizer.decode(forced.token_ids[:-1])
    assert calls_of(*agent.ask(text, tools=strict)) == calls_of(forced)
    with pytest.raises(openai.BadRequestError, match="does not fit"):
        agent.ask(text.replace("days", "weeks"), tools=strict)


@pytest.mark.parametrize("agent", ["qwen3_xml", "glm47", "glm47-special"], indirect=True)
@pytest.mark.parametrize("city", ["", "<a"])
def test_a_bare_string_may_be_empty_or_begin_a_tag(agent, city):
    calls = [ToolCall("weather", ARGUMENTS | {"city": city})]
    said = call_format(agent.tokenizer.chat_template, None).write(calls)
    (choice,) = agent.ask(said, tools=TOOLS, tool_choice="required")
    assert calls_of(choice) == calls


def test_reasoning_follows_the_prompt_and_precedes_a_response_format(hermes):
    asked = {"response_format": {"type": "json_object"}, "reasoning_effort": "high"}
    assert summary(*hermes.ask("a {</think>\n\n{}", **asked)) == ("a {", "{}", [], "length")
    assert hermes.prompt.endswith("<think>")
    with pytest.raises(openai.BadRequestError, match=r"response_format: .* does not fit"):
        hermes.ask("a</think>b", **asked)
    off = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    assert summary(*hermes.ask("a</think>", **off)) == ("", "a</think>", [], "length")
    hidden = hermes.ask("<think>a</think>b", extra_body={"include_reasoning": False})
    assert summary(*hidden) == ("", "b", [], "length")


def test_a_response_format_leaves_room_for_calls(hermes):
    asked = {"response_format": {"type": "json_object"}, "tools": TOOLS}
    assert calls_of(*hermes.ask(hermes.reply, **asked)) == CALLS
    assert summary(*hermes.ask('{"a": 1}', **asked)) == ("", '{"a": 1}', [], "length")


@pytest.mark.parametrize("agent", ["hermes", "qwen3_xml", "glm47"], indirect=True)
def test_a_tool_that_is_not_strict_is_as_free_beside_a_response_format(agent):
    calls = [ToolCall("weather", {"zip": "07", "unit": "C", "city": "Oslo"})]
    said = call_format(agent.tokenizer.chat_template, None).write(calls)
    assert calls_of(*agent.ask(said, tools=TOOLS, response_format={"type": "json_object"})) == calls


def test_a_pattern_that_llguidance_refuses_is_named_by_its_place(hermes):
    schema = {"properties": {"word": {"type": "string", "pattern": r"(a)\1"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    for fields, place in [
        ({"tools": tools, "tool_choice": "required"}, "tools: tool 'f', property 'word'"),
        ({"response_format": form}, "response_format: property 'word'"),
    ]:
        message = hermes.client.refused(CHAT, {"messages": MESSAGES} | fields)["message"]
        assert message.startswith(place) and "backreferences" in message and "%json" not in message


@pytest.mark.parametrize("agent", ["hermes", "qwen3_xml", "glm47-special"], indirect=True)
@pytest.mark.parametrize(
    "limits", [{"pattern": "^a", "maxLength": 0}, {"format": "uuid", "pattern": "^x"}]
)
def test_a_string_whose_limits_contradict_each_other_is_refused(agent, limits):
    schema = {"properties": {"word": {"type": "string"} | limits}, "required": ["word"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    body = {"messages": MESSAGES, "tools": tools, "tool_choice": "required"}
    assert agent.client.refused(CHAT, body)["message"].startswith(
        "tools: tool 'f', property 'word'"
    )


def test_reasoning_is_content_too_if_the_model_ends_its_turn_there(hermes):
    thinks = {"reasoning_effort": "high"}
    assert summary(*hermes.ask("Four.", **thinks))[:2] == ("Four.", "Four.")
    assert summary(*hermes.ask("Four.", ends=False, **thinks))[:2] == ("Four.", "")
    letter = hermes.tokenizer.convert_tokens_to_ids("a")
    biased = {"logit_bias": {letter: 100}, "extra_body": {"thinking_token_budget": 2}}
    assert summary(*hermes.ask(stop="</think>", **biased, **thinks)) == ("aa", "", [], "stop")


def test_only_one_call_or_only_some_tools(hermes):
    assert calls_of(*hermes.ask(hermes.reply, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    options = {"tool_choice": allowed, "parallel_tool_calls": False, "reasoning_effort": "none"}
    assert calls_of(*hermes.ask(tools=TOOLS, **options)) == CALLS[1:]


def test_parse_gives_a_pydantic_model(hermes):
    class Answer(pydantic.BaseModel):
        sure: bool
        count: int = pydantic.Field(ge=0, le=99)

    reply = hermes.api.chat.completions.parse(
        model="tiny", messages=MESSAGES, response_format=Answer, reasoning_effort="none", seed=0
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)


def test_a_template_without_tools_is_given_them_as_text(client):
    body = {"messages": MESSAGES, "tools": TOOLS[1:]}
    reply = client.ok(CHAT, body | {"tool_choice": TOOLS[1], "return_token_ids": True})
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "time"
    assert client.ok("/tokenize", body)["tokens"] == reply["prompt_token_ids"]
    assert json.dumps(TOOLS[1]) in tiny_tokenizer().decode(reply["prompt_token_ids"])


BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [TOOLS[0], TOOLS[0]]},
        {"tools": [{"function": {"name": "f", "parameters": []}}]},
        {
            "tools": [{"function": {"name": "f", "parameters": BAD_SCHEMA}}],
            "tool_choice": "required",
        },
        {"tool_choice": "any", "tools": TOOLS},
        {"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": TOOLS},
        {"tool_choice": "required", "tools": TOOLS, "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": BAD_SCHEMA}}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
        {"reasoning_effort": "much"},
        {"truncate_prompt_tokens": 0},
    ],
)
def test_a_bad_request_is_refused_in_the_name_of_its_field(client, fields):
    assert client.refused(CHAT, {"messages": MESSAGES} | fields)["param"] == next(iter(fields))


@pytest.mark.parametrize(("count", "kept"), [(3, 3), (-1, 510)])
def test_a_prompt_is_truncated_to_its_last_tokens(client, count, kept):
    prompt = [2 + index % 200 for index in range(2000)]
    body = {"truncate_prompt_tokens": count, "max_tokens": 2, "return_token_ids": True}
    reply = client.ok(COMPLETIONS, body | {"prompt": prompt})
    assert reply["choices"][0]["prompt_token_ids"] == prompt[-kept:]
    chat = client.ok(CHAT, body | {"messages": [{"role": "user", "content": "x" * 2000}]})
    assert len(chat["prompt_token_ids"]) == kept


def test_the_settings_name_a_parser_or_turn_automatic_calls_off(checkpoint):
    with pytest.raises(ConfigError, match=r"tool_call_parser='other'.*hermes"):
        start_engine(checkpoint, tool_call_parser="other")
    settings = {"tool_call_parser": "mistral", "reasoning_parser": "qwen3"}
    with (
        start_engine(checkpoint, enable_auto_tool_choice=False, **settings) as engine,
        serving(engine) as client,
    ):
        agent = Agent(client, tiny_tokenizer(), None)
        said = f"<think>a</think>[TOOL_CALLS][{SECOND}]"
        (choice,) = agent.ask(said, tools=TOOLS[1:], tool_choice="required")
        assert summary(choice) == ("a", "", CALLS[1:], "tool_calls")
        with pytest.raises(openai.BadRequestError, match="enable_auto_tool_choice"):
            agent.ask(tools=TOOLS[1:])


def with_template(engine, template):
    return engine.model.tokenizer.with_chat_template(template, {})


def test_calls_are_written_as_the_published_template_of_glm_writes_them(engine):
    path = importlib.metadata.distribution("trl").locate_file("trl/chat_templates/glm5_2.jinja")
    template = path.read_text()
    calls = [{"function": {"name": name, "arguments": given}} for name, given in CALLS]
    messages = [*MESSAGES, {"role": "assistant", "tool_calls": calls}]
    assert GLM_REPLY in chat.render(with_template(engine, template), messages, {"tools": TOOLS})
    assert call_format(template, None).write([ToolCall(*call) for call in CALLS]) == GLM_REPLY


def test_calls_that_a_template_cannot_write_become_content(engine):
    template = (
        "{# <|start_header_id|> #}{{ tools | length }}{% for m in messages %}{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}{% endfor %}"
    )
    tokenizer = with_template(engine, template)
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    text = chat.render(tokenizer, [{"role": "assistant", "tool_calls": calls}], {"tools": TOOLS})
    assert text == '2{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}'


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granite-3.1-1b-a400m-instruct", "granite-4.0-350m"])
def test_granite_calls_a_tool_and_uses_its_result(name):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather now.", "parameters": city}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {"tools": [{"type": "function", "function": function}], "temperature": 0}
    model = f"ibm-granite/{name}"
    with start_engine(model, max_model_len=1024) as engine, serving(engine) as client:
        client.timeout = 500
        agent = Agent(client, engine.model.tokenizer, None)
        (choice,) = agent.ask(messages=messages, max_tokens=40, **options)
        assert summary(choice) == ("", "", [("get_weather", {"city": "Paris"})], "tool_calls")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id}
        messages += [choice.message, result | {"content": '{"celsius": 23, "sky": "sunny"}'}]
        chat = agent.api.chat.completions
        answer = chat.create(model="tiny", messages=messages, max_tokens=30, **options)
        assert "23" in answer.choices[0].message.content
        asked = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]
        reply = chat.parse(model="tiny", messages=asked, response_format=Person, temperature=0)
        assert reply.choices[0].message.parsed == Person(name="Ada", age=36)
