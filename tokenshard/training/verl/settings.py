"""verl's settings for rollouts, as the engine's."""

from typing import Any

from tokenshard.api.errors import ConfigError


def lora_rank(model: Any) -> int:
    """The rank of the adapter that the trainer sends. It is 0 if there is none, or it is merged."""
    return 0 if model.lora.get("merge") else model.lora.get("rank") or model.lora_rank


def engine_settings(rollout: Any, model: Any, mode: str, replica: int) -> dict[str, Any]:
    """From verl's `RolloutConfig`, `HFModelConfig` and the value of its `RolloutMode`."""
    _check_supported(rollout, model, mode)
    # Only an engine on the trainer's GPUs is sure to get weights before its first request.
    is_dummy = mode == "hybrid" and "dummy" in rollout.load_format
    settings = {
        "model": model.local_path,
        "tokenizer": model.local_tokenizer_path,
        "trust_remote_code": model.trust_remote_code,
        "load_format": "dummy" if is_dummy else "auto",
        "dtype": rollout.dtype,
        "quantization": rollout.quantization,
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "data_parallel_size": rollout.data_parallel_size,
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "max_model_len": rollout.max_model_len,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": rollout.max_num_batched_tokens,
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "enforce_eager": rollout.enforce_eager,
        "enable_return_routed_experts": rollout.enable_rollout_routing_replay,
        "logprobs_mode": rollout.logprobs_mode or "raw_logprobs",
        "max_logprobs": -1,  # A teacher is asked for as many as the loss wants.
        "generation_config": "vllm",  # The trainer knows nothing of a checkpoint's own filters.
        "seed": rollout.seed + replica,
    }
    if rank := lora_rank(model):
        settings |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    return settings | dict(rollout.engine_kwargs.get("tokenshard") or {})


def check_logprobs(rollout: Any) -> None:
    """Refuses settings under which the logprobs are not those that verl's trainer computes."""
    if not rollout.calculate_log_probs:
        return
    if (rollout.logprobs_mode or "raw_logprobs") == "raw_logprobs":
        if rollout.temperature != 1:
            raise ConfigError(
                "verl's trainer divides logits by rollout.temperature, and raw logprobs leave it "
                "out: set rollout.logprobs_mode=processed_logprobs, or a temperature of 1"
            )
    elif rollout.logprobs_mode != "processed_logprobs":
        raise ConfigError(f"verl reads logprobs, which {rollout.logprobs_mode} does not give")
    elif rollout.top_p < 1 or rollout.top_k > 0:
        raise ConfigError(
            "with rollout.top_p or top_k, logprobs are over the tokens that were kept, but verl "
            "takes no masks, so its trainer's are over all tokens and the two would differ: "
            "sample without these filters, set rollout.calculate_log_probs=False, or at a "
            "temperature of 1 set rollout.logprobs_mode=raw_logprobs"
        )


def _check_supported(rollout: Any, model: Any, mode: str) -> None:
    for name in "pipeline_model_parallel_size", "expert_parallel_size":
        if getattr(rollout, name) > 1:
            raise ConfigError(f"rollout.{name} must be 1: raise tensor_model_parallel_size")
    if rollout.mtp and rollout.mtp.enable and rollout.mtp.enable_rollout:
        raise ConfigError("mtp.enable_rollout must be off, since no update carries a drafter")
    if rollout.qat and rollout.qat.get("enable"):
        raise ConfigError("qat must be off, since an update carries floats: use quantization")
    if lora_rank(model) and mode == "standalone":
        raise ConfigError("verl sends no adapter to separate GPUs: set model.lora.merge=True")
