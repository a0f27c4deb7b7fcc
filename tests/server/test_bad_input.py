"""Whatever a body holds, the answer is a result or a refusal that names the cause."""

import copy
import json
import random

import pytest

from tests.server.harness import CHAT, COMPLETIONS, GENERATE, MESSAGES, body_for, error_of, strict
from tokenshard import SamplingParams
from tokenshard.formats.requests import GenerateRequest
from tokenshard.server.routes.chat import ChatBody
from tokenshard.server.routes.completions import CompletionBody
from tokenshard.server.routes.tokens import TokenizeBody

PARAMS = {"max_tokens": 2, "seed": 1, "top_k": 5, "stop": ["zz"], "logit_bias": {"7": 1.5}}
GOOD = {
    GENERATE: body_for(GENERATE, **PARAMS, logprobs=2),
    COMPLETIONS: {"prompt": ["the", [5, 6]], "echo": True, "logprobs": 1, **PARAMS},
    CHAT: body_for(CHAT, **PARAMS, logprobs=True, stream=True)
    | {"stream_options": {"include_usage": True}, "chat_template_kwargs": {"a": 1}},
    "/tokenize": {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
    "/detokenize": {"tokens": [5, 6]},
    "/abort_requests": {"request_ids": ["a"]},
    "/inference/v1/abort_requests": {"request_ids": ["a"]},
}
STRUCTS = SamplingParams, GenerateRequest, ChatBody, CompletionBody, TokenizeBody
NAMES = sorted({name for struct in STRUCTS for name in struct.__struct_fields__} | {"tools", ""})
VALUES = [
    *(None, True, False, 0, 1, 2, -1, -2, 282, 283, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400),
    *(0.5, -0.0, 1e-320, 1e308, float("nan"), float("inf"), float("-inf")),
    *("", " ", "a", "1", "\0", "\ud800", "🌶", "{{ 1 / 0 }}", "%s{0}", "raw_logits", "x" * 600),
    *([], [[]], [None], [0], [-1], [283], [2**64], [1.5], [True], ["a"], [""], [[1], "a"], [{}]),
    *({}, {"": None}, {"1": 1}, {"-1": 1}, {"a": {"b": []}}, {"1": float("nan")}, MESSAGES),
]


def mutated(body, rng):
    body = copy.deepcopy(body)
    for _ in range(rng.choice([1, 1, 2, 3])):
        containers = [body]
        for container in containers:
            members = container.values() if isinstance(container, dict) else container
            containers += [member for member in members if isinstance(member, dict | list)]
        target, value = rng.choice(containers + containers[:1]), copy.deepcopy(rng.choice(VALUES))
        keys = list(target) if isinstance(target, dict) else range(len(target))
        if keys and (roll := rng.random()) < 0.5:
            target[key := rng.choice(keys)] = value
            if roll < 0.1:
                del target[key]
        elif isinstance(target, dict):
            target[rng.choice(NAMES)] = value
        else:
            target.append(value)
    return json.dumps(body).encode()


def corrupted(body, rng):
    data = bytearray(json.dumps(body).encode())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        inserted = rng.choice([b"", rng.randbytes(2), b'"', b"\\u", b"[" * 5000, b"9" * 5000, b"-"])
        data[at : at + rng.choice([0, 1, 1, len(data)])] = inserted
    return bytes(data)


@pytest.mark.parametrize(
    ("damage", "count"),
    [(mutated, 100), (corrupted, 30), pytest.param(mutated, 1000, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("route", GOOD)
def test_damaged_bodies_never_give_a_500(client, route, damage, count):
    rng, statuses = random.Random(route), set()
    for _ in range(count):
        data = damage(GOOD[route], rng)
        response = client.post(route, content=data)
        statuses.add(response.status_code)
        assert response.status_code in (200, 400, 404), (data, response.text)
        if response.status_code != 200:
            error_of(response)
        elif response.headers["content-type"] == "application/json":
            strict(response.content)
        else:
            assert b'data: {"error"' not in response.content, data
    assert 400 in statuses and (200 in statuses or damage is corrupted)
    assert client.metric("tokenshard:worker_restarts_total") == 0
    client.wait_until_idle()


BAD_PARAMS = [
    ("temperature", float("nan")),
    ("repetition_penalty", float("inf")),
    ("seed", 2**64),
    ("top_k", 0.01),
    ("n", 16385),
    ("logprobs_mode", "raw"),
    ("temprature", 1),
    *((name, [bad]) for name in ("stop_token_ids", "allowed_token_ids") for bad in (283, -1)),
    ("logprob_token_ids", [283]),
    ("trace_decode_token_ids", [-1]),
    ("logit_bias", {"283": 1}),
    ("logit_bias", {"1": float("inf")}),
]


@pytest.mark.parametrize("route", [GENERATE, COMPLETIONS, CHAT])
def test_a_bad_value_is_named_and_a_concurrent_request_is_unchanged(
    client, gate, background, route
):
    good = body_for(route, seed=1, max_tokens=6, min_tokens=1)
    running = background(client.ok, route, good)
    gate.allow(2)
    for name, value in BAD_PARAMS:
        data = json.dumps(body_for(route, min_tokens=1, **{name: value}))
        error = error_of(client.post(route, content=data))
        assert (error["code"], error["param"]) == (400, name)
        assert name in error["message"]
    gate.open()
    assert running.result()["choices"] == client.ok(route, good)["choices"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (COMPLETIONS, {}, "prompt is missing"),
        (COMPLETIONS, {"prompt": []}, "the prompt is empty"),
        (COMPLETIONS, {"prompt": [[1], [283]]}, "prompt 1: token_ids holds id 283"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "needs echo"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, "best_of is not supported"),
        (CHAT, {}, "messages is missing"),
        (
            CHAT,
            {"messages": MESSAGES, "chat_template_kwargs": {"messages": []}},
            "not set messages",
        ),
        (CHAT, {"messages": MESSAGES, "chat_template_kwargs": {"self": 1}}, "not set self"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "text content",
        ),
        (GENERATE, {"prompt": "a", "stream_options": {"include_usage": True}}, "needs stream"),
        (GENERATE, {"prompt": "a", "stream": True, "stream_options": {"usage": True}}, "'usage'"),
        (GENERATE, {"prompt": "a", "request_id": "x" * 513}, "over 512 characters"),
        (GENERATE, {"token_ids": [5] * 512}, "max_model_len 512"),
        (GENERATE, [], "must be a JSON object"),
        ("/tokenize", {"token_ids": [5]}, "exactly one of prompt and messages"),
        ("/detokenize", {"tokens": [283]}, "outside the vocabulary"),
    ],
)
def test_a_refusal_names_its_cause(client, route, body, cause):
    assert cause in client.refused(route, body)["message"]


def test_an_error_does_not_repeat_a_huge_body(client):
    assert len(client.post(CHAT, json={"x" * 10**6: 1}).content) < 5000


def test_unknown_routes_and_methods_answer_in_the_same_shape(client):
    assert error_of(client.post("/v1/embeddings"))["code"] == 404
    assert error_of(client.get("/health/"))["code"] == 404
    response = client.get(GENERATE)
    assert (error_of(response)["code"], response.headers["allow"]) == (405, "POST")
