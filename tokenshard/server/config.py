"""The server's own settings. As in `EngineConfig`, a field is also a flag and a key of the file."""

from typing import Annotated, Any

import msgspec

from tokenshard.api.fields import Heading, doc

# For `sys.setswitchinterval` in a process that serves. The engine's thread lets go of the GIL at
# every kernel, and must not wait Python's usual 5 ms to get it back.
SWITCH_INTERVAL = 1e-4


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, doc("The address to listen on.", Heading.SERVER)] = "127.0.0.1"
    port: Annotated[
        int, doc("The port to listen on; 0 takes a free one.", Heading.SERVER, ge=0, le=65535)
    ] = 8000
    api_key: Annotated[
        str | None,
        doc(
            "A key that every route but /health requires. Or set TOKENSHARD_API_KEY.",
            Heading.SERVER,
        ),
    ] = None
    enable_admin_routes: Annotated[
        bool,
        doc(
            "Serve the routes that pause, sleep and update weights. Unless the host is loopback, "
            "they need an API key.",
            Heading.SERVER,
        ),
    ] = False
    enable_tokenizer_info_endpoint: Annotated[
        bool, doc("Serve /tokenizer_info, which shows the chat template.", Heading.SERVER)
    ] = False
    client_timeout: Annotated[
        float,
        doc(
            "Seconds that a client may take to send, or go without reading.",
            Heading.SERVER,
            gt=0,
            le=1e6,
        ),
    ] = 120.0
    drain_timeout: Annotated[
        float,
        doc("Seconds that requests get to finish after SIGTERM.", Heading.SERVER, ge=0, le=1e6),
    ] = 30.0

    return_tokens_as_token_ids: Annotated[
        bool,
        doc(
            "Name the tokens in logprobs as token_id:N, unless a request says otherwise.",
            Heading.OUTPUTS,
        ),
    ] = False
    return_raw_routed_experts: Annotated[
        bool,
        doc(
            "Give the generate route's routed experts as verifiers and prime-rl read them, and "
            "not as a .npy file.",
            Heading.OUTPUTS,
        ),
    ] = False
    enable_prompt_tokens_details: Annotated[
        bool,
        doc("Report how many of a prompt's tokens another request had computed.", Heading.OUTPUTS),
    ] = False

    max_body_bytes: Annotated[
        int, doc("A request with a larger body gets status 413.", Heading.LIMITS, ge=1)
    ] = 32 * 2**20
    max_pending_sequences: Annotated[
        int,
        doc(
            "The most choices that are not yet sent. Further requests get status 429.",
            Heading.LIMITS,
            ge=1,
        ),
    ] = 32768
    max_pending_bytes: Annotated[
        int,
        doc(
            "The most that unanswered requests' bodies and outputs may take. Further requests get "
            "status 429.",
            Heading.LIMITS,
            ge=1,
        ),
    ] = 16 * 2**30

    access_log: Annotated[
        bool, doc("Log every request, and not only those that fail.", Heading.LOGS)
    ] = False
    log_stats_interval: Annotated[
        float, doc("Seconds between lines of throughput; 0 logs none.", Heading.LOGS, ge=0, le=1e6)
    ] = 10.0

    def without_key(self) -> dict[str, Any]:
        return {k: v for k, v in msgspec.structs.asdict(self).items() if k != "api_key"}

    def __repr__(self) -> str:
        return f"ServerConfig({self.without_key()})"
