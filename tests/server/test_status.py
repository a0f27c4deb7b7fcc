"""Health, info, metrics and the tokenizer's routes."""

import os
import threading

import pytest

from tests.ranks import executor_of
from tests.server.harness import (
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    body_for,
    error_of,
    eventually,
    joined,
    serving,
    start_engine,
)
from tokenshard.api.errors import WorkerError


def test_info_lists_the_settings_and_the_workers(client):
    info = client.get("/info").json()
    assert (info["settings"]["num_kv_blocks"], info["weight_version"]) == (512, "default")
    [worker] = info["workers"]
    assert (
        (worker["rank"], worker["pid"]) == (0, os.getpid()) and worker["node"] and worker["device"]
    )


def test_tokenize_gives_the_prompt_that_generate_runs(client):
    tokens = client.ok("/tokenize", {"messages": MESSAGES, "return_token_strs": True})
    body = {"messages": MESSAGES, "return_token_ids": True, "sampling_params": {"max_tokens": 1}}
    assert tokens["tokens"] == client.ok(GENERATE, body)["prompt_token_ids"]
    assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["token_strs"]), 512)
    text = client.ok("/detokenize", {"tokens": tokens["tokens"]})["prompt"]
    assert text == "<s>user: the rest is in</s><s>assistant:"


def test_metrics_follow_a_request(client):
    expected = {
        "vllm:prompt_tokens_total": 3,
        "vllm:generation_tokens_total": 10,
        "vllm:request_success_total": 2,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 1,
    }
    client.wait_until_idle()
    before = {name: client.metric(name) for name in expected}
    client.ok(COMPLETIONS, body_for(COMPLETIONS, n=2, max_tokens=5, ignore_eos=True))
    after = {name: client.metric(name, model_name="tiny", engine="0") for name in expected}
    assert {name: after[name] - before[name] for name in expected} == expected


def test_what_a_client_writes_never_becomes_a_label(client):
    client.get('/made"up%0A')
    client.refused(COMPLETIONS, {"prompt": "a", "model": "made up"}, 404)
    assert "made" not in client.get("/metrics").text
    for route in ("other", COMPLETIONS):
        assert client.metric("tokenshard:http_responses_total", route=route, status="404")


@pytest.fixture
def fragile(checkpoint, monkeypatch):
    """An engine, a way to fail its next step, and an event that lets it finish rebuilding."""
    with start_engine(checkpoint, max_restarts=1) as engine:
        executor, failing, rebuilt = executor_of(engine), [], threading.Event()
        collect, restart = executor.collect, executor.restart

        def failing_collect():
            if failing and failing.pop():
                raise WorkerError("rank 0 died")
            return collect()

        monkeypatch.setattr(executor, "collect", failing_collect)
        monkeypatch.setattr(executor, "restart", lambda *args: rebuilt.wait(120) and restart(*args))
        try:
            yield engine, failing, rebuilt
        finally:
            rebuilt.set()


def test_during_a_rebuild_health_is_503_and_requests_wait(fragile, background):
    engine, failing, rebuilt = fragile
    body = body_for(GENERATE, seed=1, max_tokens=12, ignore_eos=True, logprobs=2)
    with serving(engine) as client, serving(engine, api_key="k") as guarded:
        expected = joined([client.ok(GENERATE, body)])["choices"]
        failing += [True, False, False, False]
        with client.events(GENERATE, body) as events:
            eventually(lambda: client.get("/health").status_code == 503)
            assert "rank 0 died" in error_of(client.get("/health"))["message"]
            assert "rank" not in error_of(guarded.get("/health"))["message"]
            late = background(client.ok, GENERATE, body)
            eventually(lambda: client.metric("tokenshard:pending_sequences") == 2)
            rebuilt.set()
            assert joined(events)["choices"] == joined([late.result()])["choices"] == expected
        assert client.get("/health").status_code == 200

        failing.append(True)  # once more than max_restarts allows
        assert client.streamed(GENERATE, body)[-1]["error"]["code"] == 503
        assert "max_restarts=1" in client.refused(GENERATE, body, 503)["message"]
        assert client.get("/health").status_code == 503
