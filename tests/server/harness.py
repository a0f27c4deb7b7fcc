"""A real server on loopback, and what tests need to drive it."""

import base64
import contextlib
import io
import json
import socket
import threading
import time

import httpx2
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tokenshard.driver.engine import Engine
from tokenshard.server.config import ServerConfig
from tokenshard.server.server import Server

GENERATE, COMPLETIONS, CHAT = "/inference/v1/generate", "/v1/completions", "/v1/chat/completions"
MSGPACK = {"accept": "application/msgpack"}
MESSAGES = [{"role": "user", "content": "the rest is in"}]
_ARRAYS = "sample_logits", "prompt_logits", "prompt_token_id_logprobs", "routed_experts"


def start_engine(checkpoint, **settings):
    fixed = {"model": checkpoint, "served_model_name": "tiny", "executor": "inline"}
    return contextlib.closing(Engine(fixed | {"num_kv_blocks": 512} | settings))


@contextlib.contextmanager
def serving(engine, **settings):
    with contextlib.closing(Server(ServerConfig(port=0, **settings))) as server:
        server.serve(engine)
        with Client(server.url) as client:
            client.server = server
            yield client


def body_for(route, **params):
    """The same request, as each generating route spells it."""
    outer = {name: params.pop(name) for name in ("stream", "request_id") if name in params}
    if route == GENERATE:
        return {"token_ids": [5, 17, 3], "sampling_params": params} | outer
    return ({"messages": MESSAGES} if route == CHAT else {"prompt": [5, 17, 3]}) | params | outer


class Client(httpx2.Client):
    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, timeout=120)

    def ok(self, route, body, **options):
        response = self.post(route, json=body, **options)
        assert response.status_code == 200, response.text
        return strict(response.content)

    def refused(self, route, body, code=400, **options):
        response = self.post(route, json=body, **options)
        assert response.status_code == code, response.text
        return error_of(response)

    @contextlib.contextmanager
    def events(self, route, body, **options):
        with self.stream("POST", route, json=body | {"stream": True}, **options) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"] == "text/event-stream"
            yield _events(response)

    def streamed(self, route, body):
        with self.events(route, body) as events:
            return list(events)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, name
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_until_idle(self):
        names = "pending_sequences", "pending_bytes", "kv_blocks_in_use"
        eventually(lambda: not any(self.metric(f"tokenshard:{name}") for name in names))

    def raw(self, route, body, length=None):
        """A socket on which a request has been sent, and nothing read."""
        data = json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect((self.base_url.host, self.base_url.port))
        connection.sendall(head.encode() + data)
        return connection


class Gate:
    """Holds an engine between steps, so that tests need no timing."""

    def __init__(self, executor, monkeypatch):
        self._permits, collect = threading.Semaphore(0), executor.collect

        def gated():
            assert self._permits.acquire(timeout=120)
            return collect()

        monkeypatch.setattr(executor, "collect", gated)

    def allow(self, steps=1):
        self._permits.release(steps)

    def open(self):
        self.allow(10**5)


def strict(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def error_of(response):
    error = strict(response.content)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    is_too_long = "maximum context length" in error["message"] and response.url.path[:4] == "/v1/"
    assert error["code"] == ("context_length_exceeded" if is_too_long else response.status_code)
    assert error["message"]
    return error


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def load_npy(text):
    return np.load(io.BytesIO(base64.b64decode(text, validate=True)))


def joined(chunks):
    """What the chunks of a stream, or one whole reply, add up to. Arrays become lists."""
    whole, choices = {}, {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            _add(choices.setdefault(choice["index"], {}), choice)
        _add(whole, {k: v for k, v in chunk.items() if k not in ("choices", "object", "created")})
    return whole | {"choices": [choices[index] for index in sorted(choices)]}


def _add(total, delta):
    for name, value in delta.items():
        name = "message" if name == "delta" else name
        if name in _ARRAYS and value is not None:
            value = load_npy(value).tolist()
        if isinstance(value, dict):
            total[name] = total.get(name) or {}
            _add(total[name], value)
        elif total.get(name) is None:
            total[name] = value
        elif isinstance(value, list) or name in ("text", "content", "role", "finish_reason"):
            total[name] = total[name] + value  # so that what is sent twice shows
        else:
            assert value in (None, total[name]), name


def _events(response):
    rest, ended = b"", False
    for data in response.iter_bytes():
        *events, rest = (rest + data).split(b"\n\n")
        for event in events:
            assert event.startswith(b"data: ") and b"\n" not in event and not ended
            if not (ended := event == b"data: [DONE]"):
                yield strict(event[6:])
    assert ended and not rest
