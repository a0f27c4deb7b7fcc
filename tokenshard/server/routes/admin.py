"""The routes of --enable-admin-routes, under vLLM's paths: abort, pause, sleep, update weights."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from starlette.routing import Route

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.validation import checked
from tokenshard.driver.control.updates import LoRATarget
from tokenshard.protocol.weight_transfer import (
    Memory,
    TransferContents,
    TransferInit,
    WeightBroadcast,
)
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import Handler, route
from tokenshard.server.errors import HttpError

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)

ROUTES: list[Route] = []


class AbortBody(msgspec.Struct):
    request_ids: list[str] | None = None


class PauseArguments(msgspec.Struct):
    mode: str = "abort"
    clear_cache: bool = True


class SleepArguments(msgspec.Struct):
    level: int = 1
    mode: str = "abort"
    tags: list[Memory] | None = None  # The kinds of memory to free. The default is all.


class WakeArguments(msgspec.Struct):
    tags: list[str] | None = None


class ResetArguments(msgspec.Struct):
    reset_running_requests: bool = False
    reset_external: bool = False  # Either value holds, since there is no cache outside the engine.


class InitBody(msgspec.Struct):
    init_info: dict[str, Any] | None = None


class StartBody(msgspec.Struct):
    is_checkpoint_format: bool = True
    # With these two, the update loads a LoRA adapter, in place of any of that name.
    lora_name: str | None = None
    lora_config: dict[str, Any] | None = None


class UnloadBody(msgspec.Struct):
    lora_name: str | None = None
    lora_int_id: int | None = None  # The name alone decides.


class LoadBody(UnloadBody):
    lora_path: str | None = None
    load_inplace: bool = False
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False  # The tensors' shapes show this.


class UpdateBody(msgspec.Struct):
    update_info: TransferContents | None = None
    # prime-rl names a folder here, and the call is then a whole update.
    weight_dir: str | None = None


class FinishBody(msgspec.Struct):
    weight_version: str | None = None


class DiskBody(FinishBody):
    model_path: str | None = None


class VersionBody(msgspec.Struct):
    new_version: str | None = None


def admin_route(method: str, path: str) -> Callable[[Handler], Handler]:
    """Adds a handler to `ROUTES`, behind the guard that every admin route has."""

    def register(handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def guarded(call: Call) -> Reply | Stream:
            # Any web page can make its visitor's browser post to loopback, but not without Origin.
            if call.server.config.api_key is None and "origin" in call.request.headers:
                raise HttpError(403, "admin routes take calls from browsers only with an API key")
            return await handler(call)

        ROUTES.append(route(method, path, guarded))
        return handler

    return register


@admin_route("POST", "/abort_requests")
async def abort_some_or_all(call: Call) -> Reply:
    names = (await call.fields(AbortBody)).request_ids
    aborted = call.engine.abort(call.server.pending.request_ids(names) if names else None)
    return Reply.json({"status": "aborted", "aborted": aborted})


@admin_route("POST", "/inference/v1/abort_requests")
async def abort_named(call: Call) -> Reply:
    names = (await call.fields(AbortBody)).request_ids
    if names is None:
        raise InvalidRequestError("request_ids is missing", "request_ids")
    call.engine.abort(call.server.pending.request_ids(names))
    return Reply(media_type="text/plain")


@admin_route("POST", "/pause")
async def pause(call: Call) -> Reply:
    query = await _arguments(call, PauseArguments)
    await _on_own_thread(call.engine.controls.pause, query.mode, query.clear_cache)
    return Reply.json({"status": "paused"})


@admin_route("POST", "/resume")
async def resume(call: Call) -> Reply:
    await _on_own_thread(call.engine.controls.resume)
    return Reply.json({"status": "resumed"})


@admin_route("GET", "/is_paused")
async def is_paused(call: Call) -> Reply:
    return Reply.json({"is_paused": call.engine.controls.is_paused})


@admin_route("POST", "/sleep")
async def sleep(call: Call) -> Reply:
    query = await _arguments(call, SleepArguments)
    level, controls = query.level, call.engine.controls
    kept = set(Memory).difference(query.tags or Memory)
    if kept and level == 0:
        raise InvalidRequestError("level 0 frees nothing, so it takes no tags", "tags")
    if Memory.WEIGHTS in kept and level == 2:
        level = 1  # Level 2 would drop the weights.

    def free() -> None:
        controls.sleep(level, query.mode)
        if kept:
            controls.wake_up(kept)

    await _on_own_thread(free)
    return Reply.json({"status": "sleeping", "level": level})


@admin_route("POST", "/wake_up")
async def wake_up(call: Call) -> Reply:
    tags, controls = (await _arguments(call, WakeArguments)).tags, call.engine.controls
    # As in vLLM, the last wake also ends a pause. SkyRL pauses, sleeps, and never resumes.
    await _on_own_thread(lambda: controls.wake_up(tags, resumes=True))
    status = "sleeping" if controls.is_sleeping else "awake"
    return Reply.json({"status": status, "tags": tags or list(Memory)})


@admin_route("GET", "/is_sleeping")
async def is_sleeping(call: Call) -> Reply:
    return Reply.json({"is_sleeping": call.engine.controls.is_sleeping})


@admin_route("POST", "/reset_prefix_cache")
async def reset_prefix_cache(call: Call) -> Reply:
    running_too = (await _arguments(call, ResetArguments)).reset_running_requests
    success = await _on_own_thread(call.engine.controls.reset_prefix_cache, running_too)
    return Reply.json({"success": success})


@admin_route("POST", "/update_weights_from_disk")
async def update_weights_from_disk(call: Call) -> Reply:
    body = await call.fields(DiskBody)
    folder = _required(body.model_path, "model_path")
    return _updated(await _on_own_thread(call.engine.updates.apply, folder, body.weight_version))


@admin_route("POST", "/init_weight_transfer_engine")
async def init_weight_transfer_engine(call: Call) -> Reply:
    info = _required((await call.fields(InitBody)).init_info, "init_info")
    if info.pop("packed", False):
        raise InvalidRequestError("packed transfers are not supported", "packed")
    for name in "master_address", "master_port", "world_size":
        _required(info.get(name), name)
    call.server.transfer = checked(TransferInit, info, "field")
    return Reply.json({"message": "the sender's address is set"})


@admin_route("POST", "/start_weight_update")
async def start_weight_update(call: Call) -> Reply:
    body, lora = await call.fields(StartBody), None
    if not body.is_checkpoint_format:
        message = "is_checkpoint_format=false is not supported; send the checkpoint's own tensors"
        raise InvalidRequestError(message, "is_checkpoint_format")
    if body.lora_name is not None or body.lora_config is not None:
        name = _required(body.lora_name, "lora_name")
        lora = LoRATarget(name, _required(body.lora_config, "lora_config"))
    await _on_own_thread(call.engine.updates.begin, lora)
    return Reply.json({"message": "an update is open"})


@admin_route("POST", "/update_weights")
async def update_weights(call: Call) -> Reply:
    body = await call.fields(UpdateBody)
    if body.weight_dir is not None:
        if body.update_info is not None:
            raise InvalidRequestError("give one of update_info and weight_dir", "weight_dir")
        return _updated(await _on_own_thread(call.engine.updates.apply, body.weight_dir, None))
    contents = _required(body.update_info, "update_info")
    if call.server.transfer is None:
        raise InvalidRequestError("call /init_weight_transfer_engine first")
    broadcast = WeightBroadcast(init_info=call.server.transfer, update_info=contents)
    await _on_own_thread(call.engine.updates.stage, broadcast)
    return Reply.json({"message": f"{len(contents.names)} tensors are staged"})


@admin_route("POST", "/finish_weight_update")
async def finish_weight_update(call: Call) -> Reply:
    version = (await call.fields(FinishBody)).weight_version
    return _updated(await _on_own_thread(call.engine.updates.finish, version))


@admin_route("POST", "/update_weight_version")
async def update_weight_version(call: Call) -> Reply:
    version = _required((await call.fields(VersionBody)).new_version, "new_version")
    await _on_own_thread(call.engine.updates.rename, version)
    return Reply.json({"success": True, "new_version": version})


@admin_route("POST", "/v1/load_lora_adapter")
async def load_lora_adapter(call: Call) -> Reply:
    return await _load_lora(call, always_in_place=False)


@admin_route("POST", "/load_lora_adapter")  # prime-rl's
@admin_route("POST", "/skyrl/v1/load_lora_adapter")
async def load_lora_adapter_in_place(call: Call) -> Reply:
    await _load_lora(call, always_in_place=True)
    return Reply.json({"status": "ok"})


@admin_route("POST", "/v1/unload_lora_adapter")
async def unload_lora_adapter(call: Call) -> Reply:
    name = _required((await call.fields(UnloadBody)).lora_name, "lora_name")
    if name not in call.engine.loras.loaded:
        raise HttpError(404, f"no adapter {name!r} is loaded", "lora_name")
    await _on_own_thread(call.engine.loras.unload, name)
    return _in_words(f"Success: LoRA adapter '{name}' removed successfully.")


@admin_route("GET", "/weight_info")
async def weight_info(call: Call) -> Reply:
    return Reply.json({"weight_version": call.engine.weight_version})


@admin_route("GET", "/get_world_size")
async def get_world_size(call: Call) -> Reply:
    return Reply.json({"world_size": len(call.engine.workers)})


async def _load_lora(call: Call, always_in_place: bool) -> Reply:
    body = await call.fields(LoadBody)
    name, path = _required(body.lora_name, "lora_name"), _required(body.lora_path, "lora_path")
    replaces, parent = always_in_place or body.load_inplace, body.base_model_name
    await _on_own_thread(
        lambda: call.engine.loras.load(name, path, replaces=replaces, parent=parent)
    )
    return _in_words(f"Success: LoRA adapter '{name}' added successfully.")


def _in_words(text: str) -> Reply:
    return Reply([text.encode()], "text/plain; charset=utf-8")


async def _on_own_thread(control: Callable[..., T], *args: Any) -> T:
    """Gives a control call a thread. In a pool, waiting calls could shut out the one they await."""
    pool = ThreadPoolExecutor(1, "tokenshard-control")
    outcome = pool.submit(control, *args)
    pool.shutdown(wait=False)
    return await asyncio.wrap_future(outcome)


async def _arguments(call: Call, struct: type[S]) -> S:
    """Reads arguments from the query and the body. A query's value is JSON, or else plain text."""
    query, values = call.request.query_params, dict[str, Any]()
    for name, text in query.items():
        try:
            values[name] = msgspec.json.decode(text.lower())
        except msgspec.DecodeError:
            values[name] = text
    if "tags" in query:
        values["tags"] = [tag for tag in query.getlist("tags") if tag]
    in_body = await call.parse(dict) if call.body.strip() else {}
    for name, value in in_body.items():
        if value is not None and values.setdefault(name, value) != value:
            raise InvalidRequestError(f"the query and the body disagree on {name!r}", name)
    return checked(struct, values, "argument")


def _required(value: T | None, name: str) -> T:
    if value is None:
        raise InvalidRequestError(f"{name} is missing", name)
    return value


def _updated(version: str) -> Reply:
    return Reply.json(
        {"success": True, "message": "the weights are updated", "weight_version": version}
    )
