"""What an operator sees."""

import logging
import re

import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    eventually,
    serving,
    start_engine,
)
from tokenshard import EngineStats
from tokenshard.server.throughput import ThroughputLog

SECRET = "s3cret"


@pytest.fixture(autouse=True)
def info(caplog):
    caplog.set_level(logging.INFO, "tokenshard")


def test_stages_updates_and_sleep_get_a_line_and_every_name_is_served(checkpoint, caplog, tmp_path):
    with (
        start_engine(checkpoint, served_model_name=["a/b", "c"]) as engine,
        serving(engine, enable_admin_routes=True, return_tokens_as_token_ids=True) as client,
    ):
        client.ok("/update_weights_from_disk", {"model_path": checkpoint, "weight_version": "v2"})
        client.refused("/update_weights_from_disk", {"model_path": str(tmp_path / "none")})
        for route in "/sleep", "/wake_up", "/pause", "/resume":
            client.post(route).raise_for_status()

        cards = client.get("/v1/models").json()["data"]
        assert [client.get(f"/v1/models/{name}").json() for name in ("a/b", "c")] == cards
        assert client.get("/v1/models/a").status_code == 404
        reply = client.ok(COMPLETIONS, {"model": "c", "prompt": [5], "logprobs": 0})
        assert reply["model"] == "a/b"
        assert reply["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")
    stages = "loading.*loaded.*warming up.*ready.*version 'v2'.*update failed: there is no folder"
    assert re.search(stages + ".*asleep at level 1.*woke.*paused.*resumed", caplog.text, re.DOTALL)


def test_a_refusal_is_logged_with_its_cause_and_none_of_the_request(engine, caplog):
    bodies = [
        (COMPLETIONS, {"prompt": SECRET * 120}, "BadRequestError in prompt"),
        (GENERATE, {"prompt": [SECRET]}, "BadRequestError in prompt"),
        (COMPLETIONS, {"prompt": ["a"], "stop": {SECRET: 1}}, "BadRequestError in stop"),
        (COMPLETIONS, {"prompt": "a", f"it's {SECRET}": 1}, "BadRequestError"),
        (COMPLETIONS, {"prompt": "a", "model": SECRET}, "NotFoundError in model"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": SECRET}]}]},
            "BadRequestError in messages",
        ),
        (
            COMPLETIONS,
            {"prompt": "a", "structured_outputs": {"regex": f"({SECRET}"}},
            "BadRequestError in structured_outputs",
        ),
        (CHAT, {"messages": [], "tools": [{"type": SECRET}]}, "BadRequestError in tools"),
        (CHAT, {"messages": [SECRET]}, "BadRequestError in messages"),
        (GENERATE, {"prompt": "a", "sampling_params": {SECRET: 1}}, "BadRequestError"),
        (f"/x%0Ay%1B?key={SECRET}", {}, "NotFoundError"),
    ]
    with serving(engine, api_key=f"{SECRET}-key") as client:
        client.refused(COMPLETIONS, {}, 401, headers={"authorization": f"Bearer {SECRET}"})
        client.headers["authorization"] = f"Bearer {SECRET}-key"
        client.ok(COMPLETIONS, {"prompt": SECRET})
        for route, body, _ in bodies:
            client.post(route, json=body)
    lines = [r.getMessage() for r in caplog.records if r.name.startswith("tokenshard")]
    pattern = r"127\.0\.0\.1 POST \S+ 4\d\d in \d+\.\d+ s: (.*)"
    first, *causes = (re.fullmatch(pattern, line)[1] for line in lines)
    assert first.startswith("AuthenticationError: ") and "API key is missing" in first
    assert causes == [cause for *_, cause in bodies]
    assert "/x%0Ay%1B 404" in lines[-1] and SECRET not in "".join(lines)


def test_the_access_log_has_every_request_and_replies_report_cached_tokens(engine, caplog):
    prompt = list(range(100, 140))
    with serving(engine, access_log=True, enable_prompt_tokens_details=True) as client:
        body = {"prompt": prompt, "max_tokens": 2, "cache_salt": "logs"}
        usages = [
            client.ok(COMPLETIONS, body)["usage"],
            client.streamed(COMPLETIONS, body | {"stream_options": {"include_usage": True}})[-1][
                "usage"
            ],
            client.ok(
                GENERATE,
                {"token_ids": prompt, "cache_salt": "logs", "sampling_params": {"max_tokens": 1}},
            )["usage"],
        ]
        eventually(lambda: len(re.findall(r"POST \S+ 200 in [\d.]+ s\n", caplog.text)) == 3)
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32, 32]


def test_by_default_no_reply_shows_that_a_prompt_was_sent_before(engine):
    chat = {"messages": [{"role": "user", "content": "a secret question " * 4}], "max_tokens": 1}
    with serving(engine) as client:
        for path, body in (CHAT, chat), (COMPLETIONS, {"prompt": [7] * 40, "max_tokens": 1}):
            first, second = (client.ok(path, body)["usage"] for _ in range(2))
            last = client.streamed(path, body | {"stream_options": {"include_usage": True}})[-1]
            assert first == second == last["usage"] and "prompt_tokens_details" not in first


def test_throughput_is_logged_once_an_interval_and_not_while_idle(caplog):
    now, stats = 0, EngineStats(kv_blocks=8)
    log = ThroughputLog(lambda: stats, 10, lambda: now)
    stats = EngineStats(
        kv_blocks=8, steps=5, prefill_tokens=30, cached_tokens=10, generated_tokens=50
    )
    for now in 9, 10, 11, 25:  # noqa: B007
        log.log_if_due()
    assert caplog.messages == [
        "prompt 3.0 tokens/s, generation 5.0 tokens/s, running 0, waiting 0, KV cache 0.0%, "
        "prefix cache hits 25.0%"
    ]
