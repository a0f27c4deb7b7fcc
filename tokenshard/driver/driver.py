"""The public face of the engine."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any, Self

from tokenshard.driver.admission import ParamsLike
from tokenshard.driver.executors.placement import Placement
from tokenshard.driver.handles import RequestHandle
from tokenshard.driver.prompts import is_single
from tokenshard.driver.service import Service
from tokenshard.schema.config import EngineConfig
from tokenshard.schema.errors import InvalidRequestError
from tokenshard.schema.outputs import RequestOutput
from tokenshard.schema.prompts import PromptLike
from tokenshard.schema.stats import EngineStats
from tokenshard.schema.workers import WorkerInfo


class Driver:
    """Starts the workers and schedules requests onto them. Any thread may call any method.

    A prompt is text, a list of token ids, a list of chat messages, or a mapping that holds one of
    them as `prompt`, `token_ids` or `messages` beside options such as `cache_salt`.
    """

    def __init__(
        self, config: EngineConfig | Mapping[str, Any], *, placement: Placement | None = None
    ) -> None:
        """Raises ConfigError, with every bad setting in it, if the engine cannot start."""
        self._service = Service(config, placement)
        self.config = self._service.config

    def generate(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        sampling_params: ParamsLike | Sequence[ParamsLike] | None = None,
    ) -> list[RequestOutput]:
        """Run prompts to the end, with one set of parameters for all or one each.

        If any is invalid, InvalidRequestError names it and none runs.
        """
        listed: list[Any] = [prompts] if is_single(prompts) else list(prompts)
        params = sampling_params
        each = params if isinstance(params, Sequence) else [params] * len(listed)
        if len(each) != len(listed):
            raise InvalidRequestError(f"got {len(listed)} prompts but {len(each)} sampling_params")
        requests = []
        for index, (prompt, own_params) in enumerate(zip(listed, each, strict=True)):
            try:
                requests.append(self._service.admit(prompt, own_params))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {index}: {error}", error.param) from None
        handles = self._service.start(requests)
        try:
            return [handle.result() for handle in handles]
        except BaseException:  # interrupted: nobody will read the rest
            self.abort(request.id for request in requests)
            raise

    def submit(
        self,
        prompt: PromptLike,
        sampling_params: ParamsLike | None = None,
        request_id: str | None = None,
    ) -> RequestHandle:
        """Start one request without waiting for it."""
        return self._service.start([self._service.admit(prompt, sampling_params, request_id)])[0]

    async def stream(
        self,
        prompt: PromptLike,
        sampling_params: ParamsLike | None = None,
        request_id: str | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Run one request, yielding as its `output_kind` says. Closing the stream aborts it."""
        handle = self.submit(prompt, sampling_params, request_id)
        try:
            async for output in handle:
                yield output
        finally:
            handle.abort()

    def abort(self, request_ids: str | Iterable[str] | None = None) -> int:
        """End these requests, or all, with what they have so far. Returns how many were running."""
        return self._service.abort(request_ids)

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._service.engine.executor.workers

    def stats(self) -> EngineStats:
        return self._service.engine.stats()

    def check_health(self) -> None:
        """Raise EngineError, with the cause, while workers are being rebuilt or for good."""
        self._service.engine.check_health()

    def close(self) -> None:
        """Abort what still runs, and end the workers."""
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
