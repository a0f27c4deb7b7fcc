"""TRL's generation backend, which is the same in both modes: each process is a server's client.

TRL's own code still gathers any sharded weights.
"""

import collections
import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from trl.generation import vllm_generation

from tokenshard.api.errors import WeightUpdateError
from tokenshard.training.exact.policy import (
    as_read,
    engine_weights,
    exact_forward,
    transformers_model,
)
from tokenshard.training.sender import TensorMetadata
from tokenshard.training.trl.adapters import sends_adapter
from tokenshard.training.trl.client import ADAPTER, Client

logger = logging.getLogger(__name__)


class Generation(vllm_generation.VLLMGeneration):
    """Every process calls each method together, except for `generate` while the engine is awake."""

    def __init__(self, client: Client, **settings: Any) -> None:
        self.vllm_client = client
        self._is_held = False  # whether a block of `awake` is open
        super().__init__(**settings)

    def _init_vllm(self) -> None:
        info = self.vllm_client.server.get("/info")
        # A trainer that died may have left a server asleep, and without weights.
        self._is_awake = not self.vllm_client.server.get("/is_sleeping")["is_sleeping"]
        # In colocate mode, TRL's tool loop reads the context's length from vLLM's own objects.
        limits = SimpleNamespace(max_model_len=info["max_model_len"])
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits))
        self._sends_adapter = hasattr(self.model, "peft_config") and sends_adapter(self.model, info)
        self._sends_base = not self._sends_adapter or not self._is_base_loaded(info)
        # Level 2 drops all weights, but neither an adapter's base nor a drafter is sent again.
        keeps_weights = self._sends_adapter or info["settings"].get("speculative_config")
        self._sleep_level = 1 if keeps_weights else 2
        self.sleep()
        self.accelerator.wait_for_everyone()

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """Gives one completion for each prompt. TRL repeats a prompt that needs several."""
        if any(images or ()):
            self.vllm_client.image_features()
        names = "temperature", "top_p", "top_k", "repetition_penalty", "structured_outputs_regex"
        params = {name: getattr(self, name) for name in (*names, "logprobs")}
        params |= {"min_p": self.min_p or 0.0, "max_tokens": self.max_completion_length}
        # A seed among these is already the root of the client's seeds.
        more = {name: value for name, value in self.generation_kwargs.items() if name != "seed"}
        runs = [(prompt, len(list(run))) for prompt, run in itertools.groupby(prompts)]
        with self.awake(), profiler or contextlib.nullcontext():
            output = self.vllm_client.generate(
                [prompt for prompt, _ in runs],
                n=[count for _, count in runs],
                return_sampling_mask=self.return_sampling_mask,
                generation_kwargs=more,
                **params,
            )
        fields = "completion_ids", "logprobs", "logprob_token_ids", "sampling_mask"
        return list(prompts), *(output[field] for field in fields)

    def sync_weights(self) -> None:
        if not self.enable_sleep_mode:  # An engine that sleeps gets the weights as it wakes.
            self.publish()

    def publish(self) -> None:
        """Sends the policy's weights, and leaves the engine awake."""
        self.accelerator.wait_for_everyone()
        if not self._is_awake:
            vllm_generation.empty_cache()
            self._control("/wake_up", tags=["weights"])
        try:
            self._send()
        except WeightUpdateError as error:
            # Other processes would not gather again, and a colocated engine is never rebuilt.
            if self.accelerator.num_processes > 1 or self.mode == "colocate":
                raise
            logger.warning("sending the weights again, in case a replica failed: %s", error)
            self.vllm_client.wait_for_rebuilds()
            self._send()
        if not self._is_awake:
            vllm_generation.empty_cache()
            self._control("/wake_up")
        self._is_awake = True
        self.accelerator.wait_for_everyone()

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Wakes an engine that sleeps, with the current weights, and then puts it back to sleep."""
        if self._is_held or not self.enable_sleep_mode:
            yield
            return
        self.publish()
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        self.sleep()

    def sleep(self) -> None:
        """From release 1.21 on, TRL calls this too, once a round of generation is over."""
        if self.enable_sleep_mode and self._is_awake:
            self.accelerator.wait_for_everyone()
            self._control("/sleep", level=self._sleep_level)
            self._is_awake = False
            self.accelerator.wait_for_everyone()  # No process may train until its memory is free.

    def _control(self, path: str, **arguments: Any) -> None:
        if self.vllm_client.weights:
            self.vllm_client.server.post(path, **arguments)

    def _send(self) -> None:
        client = self.vllm_client
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # A pass with no backward leaves some whole, and maybe rounded.
        if self._sends_base:
            with self._unmerged():
                metadata, weights = self._metadata, self._weights()
                if client.weights:
                    client.update_named_params(metadata, weights)
                collections.deque(weights, maxlen=0)  # The others take part in each gather.
            self._sends_base = not self._sends_adapter
        if self._sends_adapter:
            factors = [tensor for name, tensor in self.model.named_parameters() if ".lora_" in name]
            with self._dist.gather_params(factors), self._dist.summon_full_params(self.model):
                tensors = list(engine_weights(self.model))
                if client.weights:
                    client.update_adapter(tensors, self.model.active_peft_config)
            client.model = ADAPTER

    def _unmerged(self) -> contextlib.AbstractContextManager[Any]:
        if not self._sends_adapter:
            return contextlib.nullcontext()
        return mock.patch.object(vllm_generation, "_merge_lora", lambda layer, weight: weight)

    @functools.cached_property
    def _metadata(self) -> list[TensorMetadata]:
        return [(name, tensor.dtype, tensor.shape) for name, tensor in self._weights()]

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters as the policy reads them, and then buffers, which are never rounded."""
        # TRL 1.21 lists buffers too, and its `_iter_named_params` splits stacked experts.
        is_newer = hasattr(self, "_iter_model_params")
        listed = self._iter_model_params() if is_newer else self._iter_named_params()
        buffers = set(self.model.buffers())
        yield from as_read(self.model, (pair for pair in listed if pair[1] not in buffers))
        yield from self._saved_buffers()

    def _saved_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Reads no `state_dict`, which FSDP1 would gather."""
        for prefix, module in transformers_model(self.model).named_modules():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                    yield self._fix_param_name_to_vllm(name, ["_fsdp_wrapped_module."]), buffer

    def _is_base_loaded(self, info: dict[str, Any]) -> bool:
        """Whether a server holds the weights beneath the adapter, as the policy reads them."""
        if self.mode == "colocate":  # Sending costs little, and the base may have been edited.
            return False
        settings, name = info["settings"], self.model.name_or_path
        # A hub name has many revisions, and transformers does not note which it has loaded.
        is_same_folder = settings["model"] == name and os.path.isdir(name)
        is_as_loaded = (
            info["weight_version"] == "default" and settings.get("load_format") != "dummy"
        )
        is_rounded = exact_forward(self.model) and self._dist.is_fsdp
        is_quantised = getattr(self.model, "is_quantized", False)
        is_there = is_same_folder and is_as_loaded and self._is_awake
        return is_there and not is_rounded and not is_quantised
