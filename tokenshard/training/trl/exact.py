"""Gives TRL's policy the forward pass of a server, and checks that the two agree."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from tokenshard.api.config import Numerics
from tokenshard.api.errors import ConfigError
from tokenshard.api.outputs import SamplingSettings
from tokenshard.api.params import LogprobsMode
from tokenshard.capture.manifest import ARITHMETIC_REVISIONS, Arithmetic
from tokenshard.training.draws import Draws
from tokenshard.training.exact.policy import make_exact
from tokenshard.training.remote import RemoteServer
from tokenshard.training.trl.client import generate_one
from tokenshard.workers.devices import platform_name


class ExactPolicy:
    def __init__(self, args: Any, server: RemoteServer) -> None:
        self._args, self._server = args, server

    @functools.cached_property
    def settings(self) -> SamplingSettings:
        """How the server samples this run's requests, once it has merged its own defaults."""
        args = self._args
        names = "temperature", "top_p", "top_k", "repetition_penalty"
        params = {name: getattr(args, name) for name in names} | {"min_p": args.min_p or 0.0}
        if args.vllm_structured_outputs_regex is not None:
            params["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
        params |= args.generation_kwargs or {}
        params |= {"n": 1, "max_tokens": params.get("min_tokens") or 1, "logprobs": 0}
        params |= {"logprobs_mode": LogprobsMode.PROCESSED_LOGPROBS, "return_sampling_mask": False}
        settings = generate_one(self._server, {"sampling_params": params}, [0]).sampling_settings
        assert settings is not None
        if settings.extensions:
            names_ = ", ".join(settings.extensions)
            raise ConfigError(f"exact=True cannot follow the server's sampler through {names_}")
        return settings

    def apply(self, model: Any, accelerator: Any, outputs: Collection[str]) -> None:
        """Takes the place of TRL's `add_fused_lm_head`, for the policy and its reference."""
        info = self._server.get("/info")
        dtype = _server_dtype(info, accelerator.device)
        plugin = accelerator.state.fsdp_plugin if accelerator.distributed_type == "FSDP" else None
        if accelerator.state.deepspeed_plugin or (plugin and plugin.fsdp_version != 2):
            raise ConfigError("exact=True works with DDP and FSDP2, but not DeepSpeed or FSDP1")
        if plugin and plugin.mixed_precision_policy:
            plugin.mixed_precision_policy = dataclasses.replace(
                plugin.mixed_precision_policy,
                param_dtype=dtype,
                output_dtype=None,
                cast_forward_inputs=False,
            )
        forward = make_exact(model, dtype, max_model_len=info["max_model_len"]).forward
        fused = functools.partial(_fused_forward, forward, self.settings, "entropy" in outputs)
        model.forward = functools.update_wrapper(fused, forward, updated=())

    def compare(self, ours: Tensor, theirs: Tensor, accelerator: Any) -> None:
        """Raises ConfigError in every process unless the logprobs of all have the same bits."""
        gaps = (ours - theirs).abs()[ours != theirs]
        own = ours.new_tensor([[len(gaps), len(ours), float(F.pad(gaps, (0, 1)).max())]])
        wrong, total, largest = accelerator.gather(own).T
        if wrong.any():
            raise ConfigError(
                f"exact=True, but {wrong.sum():.0f} of the first {total.sum():.0f} logprobs differ "
                f"from the server's, by up to {largest.max():.2g}. The arithmetic is the same, so "
                "the server has other weights or another config: it may be quantised, have "
                "hf_overrides, or take updates from someone else. With PEFT, load the base in the "
                "checkpoint's dtype or in float32"
            )


def _server_dtype(info: dict[str, Any], device: torch.device) -> torch.dtype:
    """Raises ConfigError unless this process can have the server's arithmetic."""
    theirs = msgspec.convert(info["arithmetic"], Arithmetic)
    dtype = getattr(torch, theirs.dtype)
    own = {"platform": platform_name(device, dtype), "revision": ARITHMETIC_REVISIONS[device.type]}
    ours = msgspec.structs.replace(theirs, mode=Numerics.EXACT.value, **own)
    problems = {
        f"the server computes in {theirs}, and this trainer in {ours}": not ours.matches(theirs),
        f"the server rounds its KV cache ({theirs.kv_cache})": theirs.kv_cache,
        "the server rounds its activations": theirs.rounds_activations,
        "the server quantises its weights": info["settings"].get("quantization"),
    }
    if found := [problem for problem, is_so in problems.items() if is_so]:
        raise ConfigError(f"exact=True cannot hold: {'; '.join(found)}")
    return dtype


def _fused_forward(
    forward: Callable[..., Any],
    settings: SamplingSettings,
    with_entropy: bool,
    *args: Any,
    fused_lm_head: bool = False,
    **arguments: Any,
) -> Any:
    """TRL asks for the logprobs of `labels`, within masks that are padded with -1."""
    if not fused_lm_head:
        return forward(*args, **arguments)
    drawn, masks = arguments.pop("labels") != -100, None
    if (support := arguments.pop("support_ids", None)) is not None:
        kept = (support := support[drawn]) >= 0
        masks = support[kept], F.pad(kept.sum(1).cumsum(0), (1, 0))
    input_ids, real = arguments["input_ids"], arguments["attention_mask"].bool()
    draws = Draws(input_ids, real, drawn, [settings] * len(drawn), masks)
    output = forward(draws=draws, with_entropy=with_entropy, **arguments)
    return FusedCausalLMOutput(
        log_probs=output.logprobs[:, 1:],
        entropy=output.entropy[:, 1:] if with_entropy else None,
        aux_loss=output.aux_loss,
    )
