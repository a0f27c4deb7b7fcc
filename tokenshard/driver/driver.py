"""The public face of the engine."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, Self

from tokenshard.api.config import EngineConfig
from tokenshard.api.outputs import RequestOutput
from tokenshard.api.prompts import PromptLike
from tokenshard.api.stats import EngineStats
from tokenshard.driver.admission import ParamsLike
from tokenshard.driver.control.updates import WeightSource
from tokenshard.driver.engine import Engine
from tokenshard.driver.requests.handle import RequestHandle
from tokenshard.executors.placement import Placement
from tokenshard.protocol.setup import WorkerInfo


class Driver:
    """Starts the workers and schedules requests onto them. Any thread may call any method.

    A prompt is text, a list of token ids, a list of chat messages, or a mapping that holds one of
    them as `prompt`, `token_ids` or `messages` beside options such as `lora` and `cache_salt`.

    A bad argument raises InvalidRequestError, or WeightUpdateError in an update. An engine that has
    failed, hangs or is closed raises EngineError.
    """

    def __init__(
        self, config: EngineConfig | Mapping[str, Any], *, placement: Placement | None = None
    ) -> None:
        """Raises ConfigError, with every bad setting in it, if the engine cannot start."""
        self.engine = Engine(config, placement)
        self.config = self.engine.config
        # The engine's own thread would keep the engine alive after the driver is gone.
        weakref.finalize(self, self.engine.close)

    def generate(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        sampling_params: ParamsLike | Sequence[ParamsLike] | None = None,
    ) -> list[RequestOutput]:
        """Run prompts to the end, with one set of parameters for all or one each.

        If any is invalid, InvalidRequestError names it and none runs.
        """
        handles = self.engine.submit(self.engine.admission.admit_all(prompts, sampling_params))
        try:
            return [handle.result() for handle in handles]
        except BaseException:  # After an interruption, nobody will read the rest.
            self.abort(handles)
            raise

    def submit(
        self,
        prompt: PromptLike,
        sampling_params: ParamsLike | None = None,
        request_id: str | None = None,
    ) -> RequestHandle:
        """Start one request without waiting for it."""
        request = self.engine.admission.admit(prompt, sampling_params, request_id)
        return self.engine.submit([request])[0]

    async def stream(
        self,
        prompt: PromptLike,
        sampling_params: ParamsLike | None = None,
        request_id: str | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Run one request, yielding as its `output_kind` says. Closing the stream aborts it."""
        admit = functools.partial(self.engine.admission.admit, prompt, sampling_params, request_id)
        # Compiling a grammar on the event loop would hold up the caller's other streams.
        may_compile = _may_have_grammar(prompt, sampling_params)
        request = await asyncio.to_thread(admit) if may_compile else admit()
        (handle,) = self.engine.submit([request])
        try:
            async for output in handle:
                yield output
        finally:
            handle.abort()

    def abort(
        self, request_ids: str | RequestHandle | Iterable[str | RequestHandle] | None = None
    ) -> int:
        """End these requests, or all, with what they have so far. Returns how many were running."""
        return self.engine.abort(request_ids)

    def update_weights(self, source: WeightSource, version: str | None = None) -> str:
        """Swap in new weights on every rank, or raise WeightUpdateError and change nothing.

        `source` is a checkpoint folder; (name, tensor) pairs or a dict of some or all tensors, with
        Ray object references in any place; or what `WeightSender.send` returned. Open requests go
        on under the new weights. Returns the version, which by default counts the updates.
        """
        return self.engine.updates.apply(source, version)

    def load_lora(
        self, name: str, source: WeightSource, version: str | None = None, config: Any = None
    ) -> str:
        """Load a LoRA adapter on every rank, or raise WeightUpdateError and change nothing.

        `source` is a folder that PEFT saved or a hub name, or else the adapter's tensors as
        `update_weights` takes them, with PEFT's `config`. If it replaces an adapter of this name,
        that one's open requests go on under the new weights. Returns the version.
        """
        return self.engine.loras.load(name, source, version, config)

    def unload_lora(self, name: str) -> None:
        """Refuse new requests for an adapter, and free it once the open ones have ended."""
        self.engine.loras.unload(name)

    @property
    def loras(self) -> dict[str, str]:
        """The loaded adapters' names, each with the digest of its tensors and scales."""
        return {name: lora.digest for name, lora in self.engine.loras.loaded.items()}

    @property
    def weight_version(self) -> str:
        return self.engine.weight_version

    def pause(self, mode: str = "abort", clear_cache: bool = True) -> None:
        """Stop generating: "abort" the open requests, "wait" for them, or "keep" them frozen.

        Under "keep", new requests queue. Under the others they raise EngineError. So does a "wait"
        that another thread cancels, by resuming or by freezing the requests.

        Under "keep" with `clear_cache` off, open requests keep their state across updates, and
        their `weight_versions` mark the tokens that are drawn on it as `stale`.
        """
        self.engine.controls.pause(mode, clear_cache)

    def resume(self) -> None:
        self.engine.controls.resume()

    @property
    def is_paused(self) -> bool:
        return self.engine.controls.is_paused

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Pause, and free the KV cache. Level 1 moves the weights to the host, and 2 drops them."""
        self.engine.controls.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """Take back "weights", "kv_cache" or, by default, both. With both, generation goes on.

        If there is no memory for them yet, this raises EngineError and the engine stays asleep.
        """
        self.engine.controls.wake_up(tags)

    @property
    def is_sleeping(self) -> bool:
        return self.engine.controls.is_sleeping

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix. Running requests compute theirs again."""
        self.engine.controls.reset_prefix_cache(running_too=True)

    @property
    def workers(self) -> list[WorkerInfo]:
        return self.engine.workers

    def stats(self) -> EngineStats:
        return self.engine.stats()

    def check_health(self) -> None:
        """Raise EngineError, with the cause, if the engine is rebuilding, held up or has ended.

        With several replicas, it is healthy as long as one of them can serve.
        """
        self.engine.check_health()

    def close(self) -> None:
        """Abort what still runs, and end the workers."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _may_have_grammar(prompt: PromptLike, params: ParamsLike | None) -> bool:
    if isinstance(prompt, Mapping) and prompt.get("tools") is not None:
        return True
    name = "structured_outputs"
    return bool(params.get(name) if isinstance(params, Mapping) else getattr(params, name, None))
