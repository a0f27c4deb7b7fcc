"""`create_app`, inside someone else's ASGI application."""

import gc

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from tests.ranks import threaded_driver
from tests.server.harness import GENERATE, body_for
from tokenshard import ConfigError, create_app

PARAMS = {"seed": 1, "max_tokens": 4, "top_k": 5}
BODY = body_for(GENERATE, **PARAMS)


def test_the_app_takes_lifespan_events_and_keeps_its_driver_alive(checkpoint, driver):
    app = create_app(threaded_driver(checkpoint))
    gc.collect()
    with TestClient(app) as client:
        (choice,) = client.post(GENERATE, json=BODY).json()["choices"]
        assert client.post("/pause").status_code == 404
    assert choice["token_ids"] == driver.generate(BODY["token_ids"], PARAMS)[0].outputs[0].token_ids


def test_under_a_prefix_the_key_streams_and_metrics_work(driver):
    app = create_app(driver, api_key="a-key", enable_admin_routes=True)
    client = TestClient(Starlette(routes=[Mount("/llm", app)]))
    assert client.get("/llm/health").status_code == 200
    assert client.get("/llm/is_paused").status_code == 401
    client.headers["authorization"] = "Bearer a-key"
    assert client.get("/llm/is_paused").json() == {"is_paused": False}
    stream = client.post(f"/llm{GENERATE}", json=BODY | {"stream": True})
    assert stream.text.endswith("data: [DONE]\n\n")
    assert f'route="{GENERATE}",status="200"' in client.get("/llm/metrics").text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_admin_routes": True}, "needs an api_key"),
        ({"api_key": ""}, "one or more ASCII"),
        ({"port": 8000}, "port is a setting of the server that runs the app"),
        ({"apikey": "a"}, "did you mean 'api_key'"),
        ({"max_body_bytes": 0}, "max_body_bytes=0"),
    ],
)
def test_a_bad_setting_is_refused(driver, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        create_app(driver, **settings)


def test_only_a_driver_is_taken(checkpoint):
    with pytest.raises(ConfigError, match="expected a Driver, got a str"):
        create_app(checkpoint)
