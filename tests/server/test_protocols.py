"""Responses and Messages are the chat route in other words. Traces stand in for a model."""

import itertools
import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.adapters import peft_model, saved
from tests.checkpoints import EOS
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    error_of,
    serving,
    start_engine,
    strict,
)
from tests.server.thinkers import ARGUMENTS, CALL, SCHEMA, ids_of, thinker_checkpoint

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
TEXT = json.dumps(ARGUMENTS)
SAID = {
    "text": "It is é.",
    "thought": "<think>so be it</think>Yes.",
    "call": CALL,
    "all": f"<think>hm</think>One.{CALL}Two.{CALL}",
    "nothing": "",
}
QUESTION = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", "strict": None} | FUNCTION],
    MESSAGES: [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with start_engine(thinker_checkpoint(tmp_path_factory.mktemp("thinker"))) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine, enable_prompt_tokens_details=True) as client:
        yield client


def body_of(route, said=None, **fields):
    trace = {} if said is None else {"trace_decode_token_ids": [*ids_of(said), EOS]}
    return {"input" if route == RESPONSES else "messages": QUESTION, "seed": 1} | trace | fields


def events_of(client, route, body):
    response = client.post(route, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    *messages, rest = response.text.split("\n\n")
    events = [strict(message.partition("\ndata: ")[2]) for message in messages]
    assert [m.partition("\n")[0] for m in messages] == [f"event: {e['type']}" for e in events]
    assert not rest
    return events


def without_ids(value):
    if isinstance(value, dict):
        varying = "id", "call_id", "created_at", "input_tokens_details"
        return {k: without_ids(v) for k, v in value.items() if k not in varying}
    return [*map(without_ids, value)] if isinstance(value, list) else value


def chat_summary(reply):
    message = reply["choices"][0]["message"]
    calls = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    return message.get("reasoning") or "", message["content"] or "", calls


def message_from(events):
    """The message that Anthropic's client makes of a stream."""
    first, *middle, delta, last = events
    assert (first["type"], delta["type"], last["type"]) == tuple(
        f"message_{kind}" for kind in ("start", "delta", "stop")
    )
    blocks = []
    for index, group in itertools.groupby(middle, lambda event: event["index"]):
        start, *deltas, stop = group
        assert index == len(blocks) and stop["type"] == "content_block_stop"
        blocks.append(block := start["content_block"])
        key = "partial_json" if block["type"] == "tool_use" else block["type"]
        text = "".join(event["delta"][key] for event in deltas)
        block |= {"input": json.loads(text)} if key == "partial_json" else {key: text}
    rest = {name: value for name, value in delta.items() if name not in ("type", "delta")}
    return first["message"] | delta["delta"] | rest | {"content": blocks}


@pytest.mark.parametrize("said", SAID.values(), ids=SAID)
def test_a_response_says_what_the_chat_does_streamed_or_not(client, said):
    chat = client.ok(CHAT, body_of(CHAT, said, tools=TOOLS[CHAT], logprobs=True, top_logprobs=2))
    body = body_of(RESPONSES, said, tools=TOOLS[RESPONSES], top_logprobs=2)
    whole, events = client.ok(RESPONSES, body), events_of(client, RESPONSES, body)
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    for event in events:
        EVENT.validate_python(event)

    def deltas(kind, key="delta"):
        return [event[key] for event in events if event["type"] == f"response.{kind}.delta"]

    reasoning, text = ("".join(deltas(kind)) for kind in ("reasoning_text", "output_text"))
    assert (reasoning, text, deltas("function_call_arguments")) == chat_summary(chat)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]

    response = Response.model_validate(whole)
    assert (response.status, response.output_text) == ("completed", text)
    (message,) = (item for item in whole["output"] if item["type"] == "message")
    scores = chat["choices"][0]["logprobs"]["content"]
    assert message["content"][0]["logprobs"] == scores
    assert [*itertools.chain(*deltas("output_text", "logprobs"))] == scores
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == tuple(
        chat["usage"][name] for name in ("prompt_tokens", "completion_tokens")
    )
    assert usage.output_tokens_details.reasoning_tokens == len(ids_of(reasoning))
    assert chat["usage"]["completion_tokens_details"] == {
        "reasoning_tokens": len(ids_of(reasoning))
    }


@pytest.mark.parametrize("said", SAID.values(), ids=SAID)
def test_a_message_says_what_the_chat_does_streamed_or_not(client, said):
    chat = client.ok(CHAT, body_of(CHAT, said, tools=TOOLS[CHAT]))
    body = body_of(MESSAGES, said, tools=TOOLS[MESSAGES], max_tokens=300, return_token_ids=True)
    whole = client.ok(MESSAGES, body)
    assert without_ids(message_from(events_of(client, MESSAGES, body))) == without_ids(whole)

    def texts(kind):
        return "".join(block[kind] for block in whole["content"] if block["type"] == kind)

    calls = [json.dumps(block["input"]) for block in whole["content"] if "input" in block]
    assert (texts("thinking"), texts("text"), calls) == chat_summary(chat)
    assert whole["stop_reason"] == ("tool_use" if calls else "end_turn")
    assert whole["token_ids"] == body["trace_decode_token_ids"]
    usage, prompt_tokens = whole["usage"], chat["usage"]["prompt_tokens"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == prompt_tokens
    assert client.ok(COUNT, body) == {"input_tokens": prompt_tokens}


def test_the_openai_package_reads_a_stream_and_sends_its_items_back(client):
    api = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="-", http_client=client)
    trace = {"trace_decode_token_ids": [*ids_of(SAID["all"]), EOS]}
    options = {"model": "tiny", "tools": TOOLS[RESPONSES], "store": True}
    with api.responses.stream(input="Hi", extra_body=trace, **options) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "sun"}
        for item in first.output[2:]
    ]
    second = api.responses.create(
        input=[*QUESTION, *first.output, *results],
        instructions="Be brief.",
        max_output_tokens=1,
        extra_body={"return_token_ids": True, "ignore_eos": True},
        **options,
    )
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert second.prompt_token_ids == second_prompt(client)


def second_prompt(client):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": TEXT}}
    turn = {"role": "assistant", "reasoning": "hm", "content": "One.Two.", "tool_calls": [call] * 2}
    results = [{"role": "tool", "tool_call_id": "a", "content": "sun"}] * 2
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION, turn, *results]
    return client.ok("/tokenize", {"messages": messages, "tools": TOOLS[CHAT]})["tokens"]


def test_a_message_and_its_results_go_back_as_the_chat_would(client):
    first = client.ok(MESSAGES, body_of(MESSAGES, SAID["all"], tools=TOOLS[MESSAGES]))
    sun = [{"type": "text", "text": "sun", "cache_control": {"type": "ephemeral"}}]
    results = [
        {"type": "tool_result", "tool_use_id": block["id"], "content": content}
        for block, content in zip(first["content"][2:], ["sun", sun], strict=True)
    ]
    turns = [
        {"role": "assistant", "content": first["content"]},
        {"role": "user", "content": results},
    ]
    body = body_of(MESSAGES, messages=QUESTION + turns, tools=TOOLS[MESSAGES], max_tokens=1)
    body |= {"system": [{"type": "text", "text": "Be brief."}], "return_token_ids": True}
    second = client.ok(MESSAGES, body | {"ignore_eos": True})
    assert second["prompt_token_ids"] == second_prompt(client)
    assert second["stop_reason"] == "max_tokens"
    results[0]["is_error"] = True
    assert client.ok(COUNT, body)["input_tokens"] > len(second["prompt_token_ids"])


SCHEMA_FORMAT = {"type": "json_schema", "schema": SCHEMA}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": SCHEMA_FORMAT}}
NAMED = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
BEGUN = {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}
ALLOWED = {"type": "allowed_tools", "mode": "required"}


@pytest.mark.parametrize(
    ("route", "own", "chats"),
    [
        (RESPONSES, {"temperature": 0.5, "top_k": 3}, {"temperature": 0.5, "top_k": 3}),
        (RESPONSES, {"text": {"format": SCHEMA_FORMAT | {"name": "a"}}}, AS_JSON),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "weather"}}, NAMED),
        (
            RESPONSES,
            {"tool_choice": ALLOWED | {"tools": [{"type": "function", "name": "weather"}]}},
            {"tool_choice": "required"},
        ),
        (RESPONSES, {"reasoning": {"effort": "low", "summary": "auto"}}, THINKS),
        (
            RESPONSES,
            {"input": "a b" * 300, "truncation": "auto"},
            {"messages": [{"role": "user", "content": "a b" * 300}], "truncate_prompt_tokens": -1},
        ),
        (MESSAGES, {"output_config": {"format": SCHEMA_FORMAT}}, AS_JSON),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "weather"}}, NAMED),
        (MESSAGES, {"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (MESSAGES, {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": 3}},
            THINKS | {"thinking_token_budget": 3},
        ),
        (MESSAGES, BEGUN, BEGUN | {"continue_final_message": True}),
    ],
)
def test_an_option_draws_the_tokens_of_the_chats_own(client, route, own, chats):
    common = {"max_tokens": 12, "return_token_ids": True, "return_sampling_mask": True}
    chat = client.ok(CHAT, body_of(CHAT, tools=TOOLS[CHAT], **common | chats))
    reply = client.ok(route, body_of(route, tools=TOOLS[route], **common | own))
    assert reply["prompt_token_ids"] == chat["prompt_token_ids"]
    for name in "token_ids", "sampling_mask", "sampling_logprobs":
        assert reply[name] == chat["choices"][0][name]


def test_a_message_names_the_stop_sequence(client):
    only_a = {"allowed_token_ids": ids_of("a"), "stop_sequences": ["b", "aa"], "max_tokens": 9}
    reply = client.ok(MESSAGES, body_of(MESSAGES, **only_a))
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "aa")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": None}, "input", "missing"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input", "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "image"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input", "its text"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "a schema"),
        ({"messages": [{"role": "user", "content": "other"}]}, "input", "disagrees"),
        ({"truncation": "middle"}, "truncation", "one of auto, disabled"),
        ({"n": 2}, "n", "one reply"),
        ({"temprature": 1}, "temprature", "temperature"),
    ],
)
def test_responses_refuses_by_name_what_it_cannot_do(client, fields, param, words):
    error = client.refused(RESPONSES, body_of(RESPONSES) | fields)
    assert error["param"] == param and words in error["message"]


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "claude"}, 404, "not_found_error", "tiny"),
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, None, "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, 400, None, "web_search"),
        ({"logprobs": True}, 400, None, "logprobs"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, 400, None, "context_man"),
        ({"thinking": {"type": "much"}}, 400, None, "thinking"),
    ],
)
@pytest.mark.parametrize("route", [MESSAGES, COUNT])
def test_messages_refuses_in_anthropics_shape(client, route, fields, status, kind, words):
    response = client.post(route, json=body_of(MESSAGES) | fields)
    error = response.json()["error"]
    assert (response.status_code, response.json()["type"]) == (status, "error")
    assert error["type"] == (kind or "invalid_request_error") and words in error["message"]


def test_no_value_in_a_field_fails_the_server(client):
    first = client.ok(RESPONSES, body_of(RESPONSES, SAID["all"], tools=TOOLS[RESPONSES]))["output"]
    blocks = client.ok(MESSAGES, body_of(MESSAGES, SAID["all"], tools=TOOLS[MESSAGES]))["content"]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "b"}
    turns = [{"role": "assistant", "content": blocks[:3]}, {"role": "user", "content": [result]}]
    output = {"type": "function_call_output", "call_id": "a", "output": "b"}
    bodies = {
        RESPONSES: {"input": [*first[:3], output], "tool_choice": ALLOWED | {"tools": []}},
        COUNT: {"messages": turns, "tools": TOOLS[MESSAGES], "system": "a"},
    }

    def spoilt(value):
        yield from (None, 1, [], {}, [[1]], "x")
        places = (
            value
            if isinstance(value, dict)
            else range(len(value))
            if isinstance(value, list)
            else ()
        )
        for place in places:
            for other in spoilt(value[place]):
                (copy := value.copy())[place] = other
                yield copy

    for route, body in bodies.items():
        for each in spoilt(body):
            assert client.post(route, json=each).status_code in (200, 400), each


@pytest.mark.parametrize("length", [600, 5000, 2**21])
def test_each_protocols_clients_recognise_a_prompt_that_is_too_long(client, length):
    text = "x" * length
    chat = {"messages": [{"role": "user", "content": text}]}
    bodies = {CHAT: chat, COMPLETIONS: {"prompt": ["a", text]}, RESPONSES: {"input": text}}
    for route, body in bodies.items():
        error = client.post(route, json=body).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert "model's maximum context length is 512 tokens" in error["message"]
    assert "maximum context length" in client.refused(GENERATE, {"prompt": text})["message"]
    assert (
        client.post(MESSAGES, json=chat).json()["error"]["message"].startswith("prompt is too long")
    )
    if length < 2**20:
        assert client.ok(COUNT, chat)["input_tokens"] > length


def test_a_failure_in_a_stream_is_the_protocols_own_event(client):
    impossible = {"allowed_token_ids": ids_of("a"), "bad_words": ["aa"], "max_tokens": 5}
    last = events_of(client, RESPONSES, body_of(RESPONSES, **impossible))[-1]
    assert "no token" in EVENT.validate_python(last).response.error.message
    last = events_of(client, MESSAGES, body_of(MESSAGES, **impossible))[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_the_key_may_come_in_anthropics_header(engine):
    with serving(engine, api_key="sesame") as client:
        body = body_of(MESSAGES, max_tokens=1)
        client.ok(MESSAGES, body, headers={"x-api-key": "sesame"})
        client.ok(MESSAGES, body, headers={"authorization": "Bearer sesame", "x-api-key": "-"})
        wrong = {"x-api-key": "sesam"}
        refused = client.post(MESSAGES, json=body, headers=wrong)
        assert (refused.status_code, refused.json()["error"]["type"]) == (
            401,
            "authentication_error",
        )
        assert error_of(client.post(RESPONSES, json=body, headers=wrong))["code"] == 401


def test_an_adapters_name_is_a_model_on_both_routes(tmp_path):
    model = thinker_checkpoint(tmp_path / "model")
    with start_engine(model, enable_lora=True) as engine, serving(engine) as client:
        engine.loras.load("mine", saved(peft_model(model), tmp_path / "adapter"))
        fields = {"model": "mine", "max_tokens": 2, "return_sample_logits": True}
        base, adapted = (
            client.ok(CHAT, body_of(CHAT, **fields | {"model": name}))["choices"][0][
                "sample_logits"
            ]
            for name in ("tiny", "mine")
        )
        for route in RESPONSES, MESSAGES:
            reply = client.ok(route, body_of(route, **fields))
            assert reply["model"] == "mine" and reply["sample_logits"] == adapted != base


@pytest.mark.parametrize(
    ("said", "thought"),
    [
        (f"<think>so{CALL}", "so"),
        (f"<think>so{CALL}or not</think>No.", f"so{CALL}or not"),
        ("<think>cut off", "cut off</s>"),
        ("No <think>thought</think>", ""),
    ],
)
def test_reasoning_tokens_are_those_of_the_thought(client, said, thought):
    body = body_of(CHAT, said, tools=TOOLS[CHAT], n=2)
    last = client.streamed(CHAT, body | {"stream_options": {"include_usage": True}})[-1]
    for reply in last, client.ok(CHAT, body):
        counted = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
        assert counted == 2 * len(ids_of(thought))
