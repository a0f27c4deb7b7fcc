"""No client can take more than its share."""

import functools
import threading
import tracemalloc

import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    body_for,
    error_of,
    eventually,
    serving,
)

LONG = {"max_tokens": 400, "ignore_eos": True}
# As JSON, 20 MB of scores: more than the socket's buffers hold.
LARGE = {"n": 128, "max_tokens": 12, "ignore_eos": True, "logprobs": 283}


@pytest.fixture(scope="module")
def small(engine):
    limits = {"max_body_bytes": 1000, "max_pending_sequences": 4, "max_pending_bytes": 600_000}
    with serving(engine, enable_admin_routes=True, **limits) as client:
        yield client


def test_a_large_body_gets_413_before_it_is_sent_or_as_soon_as_it_shows(small):
    with small.raw(GENERATE, {}, length=1001) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    undeclared = small.post(GENERATE, content=iter([b" " * 600] * 2))
    assert "max_body_bytes (1,000)" in error_of(undeclared)["message"]
    assert small.post("/tokenize", content=b'{"prompt": "a"}'.ljust(1000)).status_code == 200


def test_a_body_of_too_many_objects_is_refused_before_it_is_parsed(client):
    unparsable = b'{"stop": [' + b'[],"",' * 2**18
    assert "limit is 524,288" in error_of(client.post(CHAT, content=unparsable))["message"]
    unparsable = b'{"allowed_token_ids": [' + b"7," * 2**21
    assert "limit is 1,572,864" in error_of(client.post(CHAT, content=unparsable))["message"]
    # Brackets and quotes within a string do not count.
    client.ok(CHAT, body_for(CHAT) | {"user": '[{"\\' * 2**19})


def test_nesting_is_limited(client):
    def nested(levels):  # the body, sampling_params and extra_args are three of them
        inner = functools.reduce(lambda value, _: [value], range(levels - 3), 0)
        return body_for(GENERATE, max_tokens=1, extra_args={"a": inner})

    client.ok(GENERATE, nested(32))
    assert "deeper than 32" in client.refused(GENERATE, nested(33))["message"]


def test_what_could_never_fit_gets_400(small, client):
    error = small.refused(COMPLETIONS, {"prompt": ["a", "b", "c"], "n": 2})
    assert "6 choices, but max_pending_sequences is 4" in error["message"]
    repeated = {"prompt": ["a", "b"], "allowed_token_ids": list(range(150))}
    assert "once for each of 2 prompts" in small.refused(COMPLETIONS, repeated)["message"]
    assert (
        "over 1,048,576" in client.refused("/detokenize", {"tokens": [5] * (2**20 + 1)})["message"]
    )
    logits = {"return_sample_logits": True, "max_tokens": 500}
    assert "max_pending_bytes" in small.refused(CHAT, body_for(CHAT, n=2, **logits))["message"]
    batch = {"prompt": ["a", "b"], "n": 100, **logits}  # each prompt alone is under the limit
    assert "max_output_bytes" in client.refused(COMPLETIONS, batch)["message"]


@pytest.mark.parametrize(
    ("params", "limit"),
    [({"n": 4}, "max_pending_sequences"), ({"return_sample_logits": True}, "max_pending_bytes")],
)
def test_a_full_server_answers_429_and_stays_observable(small, gate, params, limit):
    body = body_for(GENERATE, **LONG, **params)
    with small.events(GENERATE, body):
        response = small.post(GENERATE, json=body)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert limit in error_of(response)["message"]
        assert small.get("/health").status_code == 200
        assert small.ok("/abort_requests", {})["aborted"] == 1
    gate.open()
    small.wait_until_idle()
    small.ok(GENERATE, body_for(GENERATE, max_tokens=1, **params))


def test_masks_count_as_pending_when_they_come(engine):
    # Nothing says that these choices will run long, so little is reserved for their masks.
    body = body_for(
        GENERATE, n=8, max_tokens=100, logit_bias={"1": -100}, return_sampling_mask=True
    )
    with serving(engine, max_pending_bytes=20_000) as client:
        assert "masks exceed max_pending_bytes" in client.refused(GENERATE, body, 500)["message"]
        client.wait_until_idle()
        body["sampling_params"]["top_p"] = 0.001
        client.ok(GENERATE, body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [GENERATE, COMPLETIONS, CHAT])
def test_a_client_that_disconnects_frees_its_request(client, gate, route, stream):
    aborted = functools.partial(
        client.metric, "vllm:request_success_total", finished_reason="abort"
    )
    before = aborted()
    with client.raw(route, body_for(route, n=2, stream=stream, **LONG)):
        eventually(lambda: client.metric("tokenshard:kv_blocks_in_use"))
    eventually(lambda: not client.metric("tokenshard:pending_sequences"))
    gate.open()
    client.wait_until_idle()
    eventually(lambda: aborted() == before + 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_costs_its_arrays_and_holds_up_no_one(client, gate, stream):
    arrays = 128 * 12 * 283 * 12
    ended = functools.partial(client.metric, "vllm:e2e_request_latency_seconds_count")
    before = ended()
    tracemalloc.start()
    try:
        with client.raw(GENERATE, body_for(GENERATE, stream=stream, **LARGE)) as connection:
            gate.open()
            eventually(lambda: ended() > before)
            assert connection.recv(12) == b"HTTP/1.1 200"
            client.ok(GENERATE, body_for(GENERATE, max_tokens=2))
            assert client.metric("tokenshard:pending_sequences") >= 128
            _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * arrays  # the engine's records and one copy; the JSON alone would be 4 times
    client.wait_until_idle()


def test_stalled_clients_are_dropped(engine):
    with serving(engine, client_timeout=0.2) as client:
        with client.raw(GENERATE, {}, length=100) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        with client.raw(GENERATE, body_for(GENERATE, **LARGE)) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            client.wait_until_idle()
            assert not connection.makefile("rb").read().endswith(b"0\r\n\r\n")


def test_large_bodies_do_not_hold_up_small_ones(client, engine, monkeypatch, background):
    release, admit = threading.Event(), engine.admission.admit

    def slow_if_large(prompt, *args, **options):
        assert len(prompt["prompt"]) == 1 or release.wait(120)
        return admit(prompt, *args, **options)

    monkeypatch.setattr(engine.admission, "admit", slow_if_large)
    large = [background(client.refused, COMPLETIONS, {"prompt": "a" * 300_000}) for _ in range(5)]
    try:
        eventually(lambda: client.metric("tokenshard:pending_bytes") > 5 * 300_000)
        client.ok(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
    finally:
        release.set()
    assert all("max_model_len" in refusal.result()["message"] for refusal in large)
