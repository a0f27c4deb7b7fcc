"""The HTTP client with which a trainer's process calls a Tokenshard server."""

import os
import time
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from tokenshard.api.config import API_KEY_VARIABLES
from tokenshard.api.errors import ConfigError, EngineError, InvalidRequestError

GENERATE = "/inference/v1/generate"
MAX_CONNECTIONS = 512

_CONNECT_SECONDS = 10.0
_POLL_SECONDS = 0.5


class RemoteServer:
    """With no `api_key`, the key comes from the variables that `tokenshard serve` reads."""

    def __init__(self, url: str, api_key: str | None) -> None:
        if not (isinstance(url, str) and url.startswith(("http://", "https://"))):
            raise ConfigError(f"a server's URL begins with http:// or https://, unlike {url!r}")
        self.url = url.rstrip("/").removesuffix("/v1")
        self.session = requests.Session()
        if self.url.startswith("http://127.0.0.1:"):
            self.session.trust_env = False  # A proxy could not reach it, but would learn the key.
        self.api_key = api_key or next(filter(None, map(os.environ.get, API_KEY_VARIABLES)), None)
        if self.api_key:
            self.session.headers["Authorization"] = f"Bearer {self.api_key}"
        # Only generation is safe to repeat. These statuses mean that the server is full or paused.
        retry = Retry(
            total=8,
            backoff_factor=0.5,
            status_forcelist=(429, 503),
            allowed_methods=None,
            raise_on_status=False,
        )
        adapter = HTTPAdapter(pool_maxsize=MAX_CONNECTIONS, max_retries=retry)
        self.session.mount(self.url + GENERATE, adapter)

    def wait_until_healthy(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            try:
                self.call("GET", "/health", timeout=_CONNECT_SECONDS)
            except EngineError as error:
                if time.monotonic() >= deadline:
                    raise EngineError(f"no server was ready in {timeout:g} s: {error}") from None
                time.sleep(_POLL_SECONDS)
            else:
                return

    def get(self, path: str) -> Any:
        return self.call("GET", path).json()

    def post(self, path: str, **body: Any) -> Any:
        return self.call("POST", path, json=body).json()

    def call(
        self, method: str, path: str, timeout: float | None = None, **options: Any
    ) -> requests.Response:
        """Raises the error that the same mistake would raise on a `Driver`."""
        try:
            response = self.session.request(
                method, self.url + path, timeout=(_CONNECT_SECONDS, timeout), **options
            )
        except requests.RequestException as error:
            raise EngineError(f"cannot reach {self.url}: {error}") from error
        if response.ok:
            return response
        if response.status_code == 401:
            raise ConfigError(
                f"{self.url} has an API key, and this one is missing or wrong: pass api_key, or "
                "set TOKENSHARD_API_KEY"
            )
        try:
            cause = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):  # A proxy or another server has answered.
            cause = f"{method} {path} got status {response.status_code}"
        kind = {400: InvalidRequestError, 404: ConfigError}.get(response.status_code, EngineError)
        raise kind(f"{self.url}: {cause}")
