"""The server's own settings. The engine's are in `EngineConfig`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    enable_admin_routes: bool = False
    access_log: bool = False

    max_body_bytes: int = 32 * 2**20
    max_pending_sequences: int = 32768
    max_pending_bytes: int = 16 * 2**30
    client_timeout: float = 120.0
    drain_timeout: float = 30.0
