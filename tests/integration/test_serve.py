"""`tokenshard serve` with its ranks in Ray actors: as a command, and as a job."""

import os
import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from tests.integration.processes import (
    assert_ended,
    assert_on_loopback,
    eventually,
    family,
    kill_family,
)
from tests.server.harness import GENERATE, Client, body_for, error_of, joined

AS_VLLM_USERS_TYPE_IT = """
    --host 127.0.0.1 --port 0 --tensor-parallel-size 2
    --enable-batch-sharded-sampling --return-sampling-mask --logprobs-mode processed_logprobs
    --max-model-len 256 --max-num-seqs 2 --gpu-memory-utilization 0.35 --enforce-eager
    --no-enable-prefix-caching --trust-remote-code
"""


def health(client):
    try:
        return client.get("/health").status_code
    except httpx2.ConnectError:
        return None


def worker_pids(client):
    return [worker["pid"] for worker in client.get("/info").json()["workers"]]


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    command = [sys.executable, "-m", "tokenshard", "serve", checkpoint]
    log = tmp_path_factory.mktemp("serve") / "log"
    with log.open("w") as stderr:
        process = subprocess.Popen([*command, *AS_VLLM_USERS_TYPE_IT.split()], stderr=stderr)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"\sat\s+(http://127\.0\.0\.1:\d+)\s", log.read_text())

    try:
        with Client(eventually(announced, timeout=180)[1]) as client:
            assert health(client) == 200
            assert set(worker_pids(client)) < {member.pid for member in family(process.pid)}
            yield process, client
        members = [member.pid for member in family(process.pid)]
        process.terminate()
        assert process.wait(60) == 0
        assert_ended(members)
    finally:
        kill_family(process)


def test_the_command_of_vllm_users_returns_support_sets(server):
    process, client = server
    reply = client.ok(GENERATE, body_for(GENERATE, top_k=5, seed=123, max_tokens=2))
    [choice] = reply["choices"]
    assert [len(mask) for mask in choice["sampling_mask"]] == [5, 5]
    assert all(map(list.__contains__, choice["sampling_mask"], choice["token_ids"]))
    assert_on_loopback(family(process.pid))


@pytest.mark.slow  # tests/server and test_driver.py each show one half of this.
def test_an_open_stream_outlives_a_rank_with_the_same_bits(server):
    _, client = server
    outputs = {"logprobs": 2, "prompt_logprobs": 1, "return_sample_logits": True}
    # Six choices in two slots, so that the stream is far from its end when the rank is killed.
    body = body_for(GENERATE, n=6, seed=1, top_p=0.9, max_tokens=80, ignore_eos=True, **outputs)
    body["request_id"], victim = "a", worker_pids(client)[1]
    with client.events(GENERATE, body | {"stream_options": {"include_usage": True}}) as events:
        first = next(events)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: health(client) == 503)
        assert f"rank 1 (pid {victim}" in error_of(client.get("/health"))["message"]
        assert client.metric("vllm:num_requests_waiting")
        streamed = joined([first, *events])
    assert health(client) == 200
    assert streamed == joined([client.ok(GENERATE, body)])


@pytest.mark.slow
def test_a_rank_killed_while_idle_shows_in_health_and_a_request_waits_for_the_next(server):
    _, client = server
    body = body_for(GENERATE, request_id="a", seed=2, max_tokens=4, logprobs=2)
    expected, before = client.ok(GENERATE, body), worker_pids(client)
    client.wait_until_idle()
    os.kill(before[0], signal.SIGKILL)
    eventually(lambda: health(client) == 503)
    assert client.ok(GENERATE, body) == expected
    assert health(client) == 200 and not set(before) & set(worker_pids(client))


@pytest.mark.slow
def test_serve_runs_as_a_job_and_stopping_it_leaves_nothing(cluster, checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["python", "-m", "tokenshard", "serve", checkpoint, f"--port={port}"]
    command += ["--device=cpu", "--tensor-parallel-size=2", "--num-kv-blocks=64"]
    cluster.job("submit", "--no-wait", "--submission-id=serve", "--", *command)
    with Client(f"http://127.0.0.1:{port}") as client:
        try:
            eventually(lambda: health(client) == 200, timeout=180)
            reply = client.ok(GENERATE, body_for(GENERATE, max_tokens=3, ignore_eos=True))
            assert reply["usage"]["completion_tokens"] == 3
            workers = worker_pids(client)
        finally:
            cluster.job("stop", "serve")
        assert_ended(workers)  # the fixture checks for actors and placement groups
        assert health(client) is None
