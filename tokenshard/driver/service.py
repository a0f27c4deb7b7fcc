"""A running engine and its admission: what `Driver`, the command line and the server build on."""

import atexit
import contextlib
import uuid
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from tokenshard.driver.admission import Admission, ParamsLike
from tokenshard.driver.controls import Controls
from tokenshard.driver.engine import Engine
from tokenshard.driver.executors import start_executor
from tokenshard.driver.executors.placement import Placement
from tokenshard.driver.fleet import Fleet
from tokenshard.driver.handles import RequestHandle
from tokenshard.driver.profile import Profile
from tokenshard.driver.requests import Request
from tokenshard.driver.settings import ServedModel, prepare
from tokenshard.driver.updates import Updates
from tokenshard.schema.bodies import GenerateRequest
from tokenshard.schema.config import EngineConfig
from tokenshard.schema.errors import InvalidRequestError
from tokenshard.schema.probes import Probe
from tokenshard.schema.prompts import PromptLike


class Service:
    def __init__(
        self,
        settings: ServedModel | EngineConfig | Mapping[str, Any],
        placement: Placement | None = None,
    ) -> None:
        self.model = settings if isinstance(settings, ServedModel) else prepare(settings)
        self.config = self.model.setup.config
        with contextlib.ExitStack() as on_failure:
            profile = None
            if self.config.profile:
                profile = Profile(self.config.profile, self.config.tensor_parallel_size)
                on_failure.callback(profile.close)
            fleet = Fleet(self.model.setup, lambda setup: start_executor(setup, placement))
            self.engine = Engine(self.config, fleet, profile)
            on_failure.pop_all()
        self.controls = Controls(self.engine)
        self.updates = Updates(self.engine)
        self._finalizer = weakref.finalize(self, self.engine.close)
        atexit.register(self._finalizer)  # after Ray's own exit hook, so that it runs before it
        self._admission = Admission(self.model, fleet.num_blocks * self.config.block_size)

    def admit(
        self,
        prompt: PromptLike,
        params: ParamsLike | None,
        request_id: str | None = None,
        probe: Probe | None = None,
    ) -> Request:
        """Check and tokenise a request, on the calling thread. It does not run until `start`."""
        if not isinstance(request_id, str | None):
            raise InvalidRequestError("request_id must be a string", "request_id")
        request_id = uuid.uuid4().hex if request_id is None else request_id
        return self._admission.admit(prompt, {} if params is None else params, request_id, probe)

    def admit_body(
        self, body: GenerateRequest, defaults: Mapping[str, Any], request_id: str | None = None
    ) -> Request:
        """A generate request, which runs to the end of the context unless something says less."""
        if body.model not in (None, self.model.name):
            message = f"the model is {self.model.name!r}, not {body.model!r}"
            raise InvalidRequestError(message, "model")
        limit = {"max_tokens": self.model.generation_config.get("max_new_tokens")}
        params = {**limit, **defaults, **(body.sampling_params or {})}
        return self.admit(body.as_prompt(), params, request_id)

    def start(self, requests: list[Request]) -> list[RequestHandle]:
        """Run requests. Those started together share a prefill if their prompts are the same."""
        self.engine.submit(requests)
        return [RequestHandle(request, self.abort) for request in requests]

    def abort(self, request_ids: str | Iterable[str] | None = None) -> int:
        return self.engine.abort([request_ids] if isinstance(request_ids, str) else request_ids)

    def close(self) -> None:
        self._finalizer()
        atexit.unregister(self._finalizer)
