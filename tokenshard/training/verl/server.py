"""What verl calls on one replica's actor. Nothing here imports verl."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenshard.api.errors import EngineError, InvalidRequestError
from tokenshard.api.outputs import FinishReason, RequestOutput, Scores
from tokenshard.api.params import RequestOutputKind
from tokenshard.driver.control.updates import LoRATarget
from tokenshard.driver.driver import Driver
from tokenshard.executors.placement import Placement
from tokenshard.protocol.weight_transfer import WeightBroadcast
from tokenshard.training.seeds import Seeds
from tokenshard.training.verl.settings import engine_settings, lora_rank

logger = logging.getLogger(__name__)

ADAPTER = "verl-policy"


class RolloutServer:
    """Its methods run on one event loop, so nothing comes between a check and what follows it."""

    def __init__(self, rollout: Any, model: Any, mode: str, replica: int) -> None:
        """`mode` says whether the GPUs are the trainer's: "hybrid", "colocated" or "standalone"."""
        self._rollout, self._mode = rollout, mode
        self._settings = engine_settings(rollout, model, mode, replica)
        # Level 2 drops the weights, so it is only for an engine that gets all of them again.
        self._sleep_level = 1 if mode == "colocated" or lora_rank(model) else 2
        self._global_steps: int | None = None
        self._seeds = Seeds(rollout.seed, replica, lambda: self._global_steps or 0)
        self._is_asleep = self._is_paused = self._rejects = False
        self._changed = asyncio.Condition()

    async def start(self, placement: Placement | None) -> None:
        self.driver = await asyncio.to_thread(Driver, self._settings, placement=placement)

    async def rank_hosts(self) -> list[str]:
        return [worker.node for worker in self.driver.workers]

    # Generation

    async def complete(
        self,
        request_id: str,
        prompt_ids: Sequence[int],
        sampling_params: Mapping[str, Any],
        **media: Any,
    ) -> dict[str, Any]:
        """The fields of verl's `TokenOutput`. While the engine is paused or asleep, this waits."""
        if given := [name for name, value in media.items() if value is not None and len(value)]:
            raise InvalidRequestError(f"prompts are text alone, but this one has {given[0]}")
        async with self._changed:
            await self._changed.wait_for(
                lambda: self._rejects or not (self._is_paused or self._is_asleep)
            )
        extra = {"global_steps": self._global_steps}
        if self._rejects:
            return {"token_ids": [], "stop_reason": "aborted", "extra_fields": extra}
        prompt: dict[str, Any] = {"token_ids": [int(token) for token in prompt_ids]}
        if ADAPTER in self.driver.loras:
            prompt["lora"] = ADAPTER
        params = self._params(request_id, prompt["token_ids"], sampling_params)
        handle = self.driver.submit(prompt, params)
        try:
            return _token_output(await handle, params, extra)
        finally:
            handle.abort()  # Ray cancels the call of a client that has given up.

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Open requests return what they have. Later ones wait, or come back empty if rejected."""
        self._is_paused, self._rejects = True, reject_request
        await self._notify()
        await asyncio.to_thread(self.driver.abort)

    async def resume_generation(self) -> None:
        self._is_paused = self._rejects = False
        await self._notify()

    # Memory

    async def sleep(self) -> None:
        if self._mode != "standalone":
            await self._sleep()

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self.driver.wake_up, tags)
        self._is_asleep = self.driver.is_sleeping
        await self._notify()

    async def release_kv_cache(self) -> None:
        await self._sleep()
        await self.wake_up(["weights"])

    async def resume_kv_cache(self) -> None:
        await self.wake_up(["kv_cache"])

    async def clear_kv_cache(self) -> None:
        await asyncio.to_thread(self.driver.reset_prefix_cache)

    # An update comes in several broadcasts, and is committed as one.

    async def begin_update(self, lora_config: Any = None) -> None:
        target = None if lora_config is None else LoRATarget(ADAPTER, lora_config)
        await asyncio.to_thread(self.driver.engine.updates.begin, target)

    async def stage_update(self, broadcast: WeightBroadcast) -> None:
        await asyncio.to_thread(self.driver.engine.updates.stage, broadcast)

    async def finish_update(self, global_steps: int | None) -> None:
        version = None if global_steps is None else f"step {global_steps}"
        await asyncio.to_thread(self.driver.engine.updates.finish, version)
        if global_steps is not None:
            self._global_steps = global_steps

    async def start_profile(self, **_: Any) -> None:
        if self._rollout.profiler and self._rollout.profiler.enable:
            logger.warning("verl's profiler is not run: set engine_kwargs.tokenshard.profile")

    async def stop_profile(self) -> None:
        """verl calls this on every engine, whether or not that has begun a profile."""

    async def _sleep(self) -> None:
        if self._rollout.free_cache_engine:
            self._is_asleep = True
            await asyncio.to_thread(self.driver.sleep, self._sleep_level, "wait")

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    def _params(self, request_id: str, ids: list[int], given: Mapping[str, Any]) -> dict[str, Any]:
        rollout, length = self._rollout, len(ids)
        params = {
            "repetition_penalty": rollout.repetition_penalty,
            "ignore_eos": rollout.ignore_eos,
            "detokenize": bool(given.get("stop")),
            **given,
            "logprobs": 0 if given.get("logprobs") else None,
            "output_kind": RequestOutputKind.FINAL_ONLY,
        }
        room = rollout.prompt_length + rollout.response_length - length
        limits = params.get("max_tokens"), params.pop("max_new_tokens", None)
        limit = next((n for n in limits if n is not None), min(rollout.response_length, room))
        params["max_tokens"] = max(
            1, min(limit, self.driver.engine.model.setup.max_model_len - length)
        )
        if rollout.full_determinism:
            # Request ids then repeat in each run. verl's default trainer gives all samples one id.
            params.setdefault("seed", self._seeds.take((request_id, ids), 1))
        return params


def _token_output(
    result: RequestOutput, params: Mapping[str, Any], extra: dict[str, Any]
) -> dict[str, Any]:
    choice = result.outputs[0]
    if choice.error:
        raise EngineError(choice.error)
    extra = extra | {"num_cached_tokens": result.num_cached_tokens}
    if result.prompt_logprobs is not None:
        extra |= _teacher_scores(result.prompt_logprobs, params["prompt_logprobs"])
    experts = choice.routed_experts
    return {
        "token_ids": choice.token_ids,
        "log_probs": None if choice.logprobs is None else choice.logprobs.logprobs.tolist(),
        # verl's own ids are int16, and torch can do little with uint16.
        "routed_experts": None if experts is None else experts.astype(np.int16),
        "stop_reason": "aborted" if choice.finish_reason is FinishReason.ABORT else "completed",
        "extra_fields": extra,
    }


def _teacher_scores(scores: Scores, count: int) -> dict[str, Any]:
    """Each is [prompt length, max(count, 1)]: row i is about token i + 1, and the last is zeros."""
    if count:
        ids, logprobs = scores.top_token_ids, scores.top_logprobs
    else:
        ids, logprobs = scores.token_ids[:, None], scores.logprobs[:, None]
    columns = {"prompt_ids": ids, "prompt_logprobs": logprobs}
    return {name: np.pad(rows, ((0, 1), (0, 0))).tolist() for name, rows in columns.items()}
