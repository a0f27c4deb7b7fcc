"""The API key and the admin routes."""

import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    body_for,
    error_of,
    eventually,
    joined,
    serving,
)
from tokenshard.api.errors import ConfigError
from tokenshard.server.config import ServerConfig
from tokenshard.server.routes import admin, chat, completions, generate, status, tokens
from tokenshard.server.security import check_access
from tokenshard.server.server import Server

LONG = {"max_tokens": 50, "ignore_eos": True}


def test_the_key_guards_every_route_but_health(engine):
    modules = admin, chat, completions, generate, status, tokens
    routes = [(min(r.methods), r.path) for m in modules for r in m.ROUTES if r.path != "/health"]
    with serving(engine, api_key="secret", enable_admin_routes=True) as client:
        assert client.get("/health").status_code == 200
        for method, path in [*routes, ("GET", "/health/"), ("GET", "/health/%2e%2e/info")]:
            for wrong in (b"", b"Bearer", b"Bearer secre", b"Basic secret", b"Bearer \xff"):
                response = client.request(method, path, headers={"authorization": wrong})
                assert error_of(response)["code"] == 401, path
        client.headers["authorization"] = "Bearer secret"
        assert "secret" not in client.get("/info").raise_for_status().text
        client.ok("/abort_requests", {}, headers={"origin": "http://localhost"})


def test_admin_routes_are_off_by_default(engine):
    with serving(engine) as client:
        for route in admin.ROUTES:
            response = client.request(min(route.methods), route.path)
            if route.path.endswith("/load_lora_adapter"):
                assert response.status_code == 400 and "--enable-admin-routes" in response.text
            else:
                assert response.status_code == 404


def test_admin_routes_need_a_key_off_loopback():
    with pytest.raises(ConfigError, match="needs --api-key"):  # before anything is bound
        Server(ServerConfig(host="0.0.0.0", port=0, enable_admin_routes=True))
    check_access(ServerConfig(enable_admin_routes=True, api_key="k"), on_loopback=False)


def test_a_web_page_cannot_call_admin_routes(client):
    client.refused("/abort_requests", {}, 403, headers={"origin": "http://localhost"})


@pytest.mark.parametrize(
    ("route", "name", "path"),
    [
        (GENERATE, "a", "/inference/v1/abort_requests"),
        (COMPLETIONS, "cmpl-a", "/abort_requests"),
        (CHAT, "a", "/abort_requests"),
    ],
)
def test_abort_ends_the_named_request_with_what_it_has(client, gate, background, route, name, path):
    with client.events(route, body_for(route, request_id="a", seed=1, **LONG)) as events:
        gate.allow()
        first = next(events)
        other = background(client.ok, route, body_for(route, request_id="b", **LONG))
        eventually(lambda: client.metric("tokenshard:pending_sequences") == 2)
        assert client.post(path, json={"request_ids": [name, "unknown"]}).status_code == 200
        gate.open()
        assert joined([first, *events])["choices"][0]["finish_reason"] == "abort"
    assert other.result()["choices"][0]["finish_reason"] == "length"


def test_no_ids_means_all_on_one_path_and_none_on_the_other(client, gate):
    body = body_for(GENERATE, request_id="twice", **LONG)
    with client.events(GENERATE, body) as one, client.events(GENERATE, body) as other:
        client.post("/inference/v1/abort_requests", json={"request_ids": []}).raise_for_status()
        gate.allow(3)
        assert next(one)["choices"][0]["finish_reason"] is None
        assert client.post("/abort_requests").json() == {"status": "aborted", "aborted": 2}
        gate.open()
        assert [list(s)[-1]["choices"][0]["finish_reason"] for s in (one, other)] == ["abort"] * 2


def test_prompt_scores_that_an_abort_cuts_short_stay_at_their_positions(client, gate, background):
    prompts = [[first, *range(2, 272)] for first in range(30)]
    body = {"prompt": prompts, "prompt_logprobs": 0, "max_tokens": 1}
    running = background(client.ok, COMPLETIONS, body)
    eventually(lambda: client.metric("vllm:num_requests_running") == 16)  # two steps' worth
    client.ok("/abort_requests", {})
    gate.open()
    cut = 0
    for choice, prompt in zip(running.result()["choices"], prompts, strict=True):
        rows = choice["prompt_logprobs"]
        assert all(str(token) in row for token, row in zip(prompt, rows, strict=True) if row)
        cut += rows[1] is not None and rows[-1] is None
    assert cut == 1
