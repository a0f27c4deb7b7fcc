"""The example that serves `create_app` under Ray Serve."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import httpx2
import pytest

from tests.integration import workload
from tests.integration.clusters import ROOT, live_actors, live_groups
from tests.integration.processes import eventually, kill_family
from tests.server.harness import GENERATE, Client, joined
from tokenshard.executors.ray import guest, private


@pytest.fixture
def environment(monkeypatch):
    """Of a Ray for this test alone, since Ray Serve's controller outlives any application."""
    monkeypatch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")  # 5 s is short on a busy CPU
    with contextlib.ExitStack() as stack:
        stack.callback((own := private.PrivateRay()).stop)
        stack.enter_context(guest.connected(own.address, own.token))
        yield (
            os.environ
            | private.SETTINGS
            | {"RAY_ADDRESS": own.address, "RAY_AUTH_TOKEN": own.token}
        )


@pytest.mark.slow
def test_the_example_serves_streams_and_metrics_behind_a_key(environment, checkpoint, driver):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, ROOT / "examples" / "ray_serve.py", checkpoint, f"--port={port}"]
    params = {"seed": 1, "top_k": 5, "max_tokens": 6, "return_sampling_mask": True}
    body = {"token_ids": workload.PROMPTS[0], "sampling_params": params}

    def is_ready():
        assert example.poll() is None
        try:
            time.sleep(0.5)
            return client.get("/health").status_code == 200
        except httpx2.TransportError:  # refused, or queued for longer than the client waits
            return False

    with (
        subprocess.Popen(command, env=environment | {"TOKENSHARD_API_KEY": "a-key"}) as example,
        Client(f"http://127.0.0.1:{port}/llm") as client,
    ):
        try:
            eventually(is_ready, timeout=400)
            client.refused(GENERATE, body, 401)
            client.headers["authorization"] = "Bearer a-key"
            expected = driver.generate(body["token_ids"], params)[0].outputs[0]
            for reply in client.ok(GENERATE, body), joined(client.streamed(GENERATE, body)):
                assert reply["choices"][0]["token_ids"] == expected.token_ids
                assert reply["choices"][0]["sampling_mask"] == expected.sampling_mask.tolist()
            assert (
                client.metric("tokenshard:http_responses_total", route=GENERATE, status="200") == 2
            )
            example.send_signal(signal.SIGINT)
            assert example.wait(120) == 0
            eventually(lambda: not live_actors("Rank") and not live_groups())
        finally:
            kill_family(example)
