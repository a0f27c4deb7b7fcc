"""The answer to a path that is not served. Where a trainer asks for it, this says what to do."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tokenshard.server.errors import HttpError
from tokenshard.server.routes import admin, rl

_NO_LORA = 400, "LoRA adapters are not supported, so send the merged weights"  # a 404 is retried
_ADVICE = {
    **dict.fromkeys(
        [route.path for route in (*admin.ROUTES, *rl.ROUTES)],
        (404, "start the server with --enable-admin-routes"),
    ),
    **dict.fromkeys(
        ["/load_lora_adapter", "/v1/load_lora_adapter", "/skyrl/v1/load_lora_adapter"], _NO_LORA
    ),
    "/collective_rpc": (404, "no route runs a method by its name, so use WeightSender or a folder"),
    "/init_broadcaster": (404, "set prime-rl's weight_broadcast.type to filesystem"),
    "/skyrl/v1/generate": (404, "/inference/v1/generate returns the routed experts"),
}


async def answer(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status, path = error.status_code, request.scope["path"]
    message = f"there is no route {request.method} {path!r}"
    if status == 404 and path in _ADVICE:
        status, advice = _ADVICE[path]
        message = f"there is no route {path}; {advice}"
    return HttpError(status, message).response(error.headers)
