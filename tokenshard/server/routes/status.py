"""What the server runs, and how it is doing. These routes answer even when the queue is full."""

from typing import Any

import prometheus_client as prometheus

from tokenshard.api.errors import EngineError
from tokenshard.capture import identity
from tokenshard.server.calls import Call, Reply
from tokenshard.server.endpoint import route
from tokenshard.server.security import is_authorised


async def health(call: Call) -> Reply:
    try:
        call.engine.check_health()
    except EngineError:
        if is_authorised(call.request.scope, call.server.config.api_key):
            raise
        # The cause names hosts, so only a client with the key may see it.
        raise EngineError("the engine is not ready") from None
    return Reply(media_type="text/plain")


async def liveness(call: Call) -> Reply:
    call.engine.check_health()
    return Reply.json({"status": "ok"})


async def finish_session(call: Call) -> Reply:
    """SkyRL tells its router when a trajectory ends. We route by prefix, and hold no sessions."""
    return Reply.json({"status": "ok"})


async def models(call: Call) -> Reply:
    cards = [_card(call, name) for name in (*call.engine.model.names, *call.engine.loras.loaded)]
    return Reply.json({"object": "list", "data": cards})


async def one_model(call: Call) -> Reply:
    call.check_model(name := call.request.path_params["name"])
    return Reply.json(_card(call, name))


def _card(call: Call, name: str) -> dict[str, Any]:
    model, lora = call.engine.model, call.engine.loras.loaded.get(name)
    return {
        "id": name,
        "object": "model",
        "created": call.server.started,
        "owned_by": "tokenshard",
        "root": lora.path if lora else model.setup.config.model,
        "parent": (lora.parent or model.name) if lora else None,
        "max_model_len": model.setup.max_model_len,
        "permission": [],
    }


async def info(call: Call) -> Reply:
    engine, server = call.engine, call.server.config.without_key()
    return Reply.json(
        {
            "model": engine.model.name,
            "max_model_len": engine.model.setup.max_model_len,
            "vocab_size": engine.model.setup.spec.vocab_size,
            "weight_version": engine.weight_version,
            "arithmetic": identity.of_numerics(engine),
            "loras": engine.loras.loaded,
            "settings": engine.config,
            "server": server,
            "workers": engine.workers,
            "replicas": engine.replicas(),
            "stats": engine.stats(),
        }
    )


async def metrics(call: Call) -> Reply:
    text = prometheus.generate_latest(call.server.metrics.registry)
    return Reply([text], "text/plain; version=0.0.4; charset=utf-8")


ROUTES = [
    route("GET", "/health", health),
    route("GET", "/liveness", liveness),
    route("POST", "/finish_session", finish_session),
    route("GET", "/v1/models", models),
    route("GET", "/v1/models/{name:path}", one_model),
    route("GET", "/info", info),
    route("GET", "/metrics", metrics),
]
