"""The server's own settings. As in `EngineConfig`, a field is also a flag and a key of the file."""

from typing import Annotated, Any

import msgspec

from tokenshard.api.validation import doc


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, doc("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, doc("0 takes a free one.", ge=0, le=65535)] = 8000
    api_key: Annotated[
        str | None, doc("Guards every route but /health. Or set TOKENSHARD_API_KEY.")
    ] = None
    enable_admin_routes: Annotated[bool, doc("Off loopback, these need an API key.")] = False
    access_log: Annotated[bool, doc("Log every request, and not only those that fail.")] = False
    log_stats_interval: Annotated[
        float, doc("Seconds between lines of throughput; 0 logs none.", ge=0, le=1e6)
    ] = 10.0
    return_tokens_as_token_ids: Annotated[bool, doc("The default for requests.")] = False
    enable_prompt_tokens_details: Annotated[
        bool, doc("Report cached tokens on the generate route too.")
    ] = False

    max_body_bytes: Annotated[int, doc("A larger body gets 413.", ge=1)] = 32 * 2**20
    max_pending_sequences: Annotated[int, doc("Choices not yet sent; more get 429.", ge=1)] = 32768
    max_pending_bytes: Annotated[
        int, doc("Their bodies, logits and scores; more get 429.", ge=1)
    ] = 16 * 2**30
    client_timeout: Annotated[
        float, doc("Seconds that a client may take to send, or go without reading.", gt=0, le=1e6)
    ] = 120.0
    drain_timeout: Annotated[
        float, doc("Seconds that requests get to finish after SIGTERM.", ge=0, le=1e6)
    ] = 30.0

    def without_key(self) -> dict[str, Any]:
        return {k: v for k, v in msgspec.structs.asdict(self).items() if k != "api_key"}

    def __repr__(self) -> str:
        return f"ServerConfig({self.without_key()})"
