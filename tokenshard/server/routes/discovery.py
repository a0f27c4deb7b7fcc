"""What vLLM's clients ask before they start: its version, its settings and its routes."""

from typing import Any

import torch

import tokenshard
from tokenshard.server.calls import Call, Reply
from tokenshard.server.endpoint import route
from tokenshard.workers.devices import resolve_dtype

# Clients compare this with the release of vLLM that brought a feature.
VLLM_VERSION = "0.36.0"


async def version(call: Call) -> Reply:
    return Reply.json({"version": VLLM_VERSION, "tokenshard_version": tokenshard.__version__})


async def server_info(call: Call) -> Reply:
    """The settings that trainers check, under vLLM's names. `/info` has all of them."""
    engine, setup, config = call.engine, call.engine.model.setup, call.engine.config
    dtype = resolve_dtype(config, setup.spec, torch.device(engine.workers[0].device))
    takes_weights = call.server.config.enable_admin_routes
    lora = {"max_lora_rank": config.max_lora_rank, "max_loras": config.max_loras}
    settings = {
        "model_config": {
            "model": config.model,
            "served_model_name": engine.model.name,
            "dtype": str(dtype),
            "max_model_len": setup.max_model_len,
            "max_logprobs": config.max_logprobs,
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": config.return_sampling_mask,
            "enable_return_routed_experts": config.enable_return_routed_experts,
        },
        "cache_config": call.server.metrics.cache_config(engine.stats().kv_blocks),
        "parallel_config": {
            "tensor_parallel_size": config.tensor_parallel_size,
            "pipeline_parallel_size": 1,
            "data_parallel_size": config.data_parallel_size,
        },
        "scheduler_config": {
            "max_num_seqs": config.max_num_seqs,
            "max_num_batched_tokens": config.max_num_batched_tokens,
        },
        "lora_config": lora if config.enable_lora else None,
        "weight_transfer_config": {"backend": "tokenshard"} if takes_weights else None,
    }
    return Reply.json({"vllm_config": settings})


async def openapi(call: Call) -> Reply:
    """Paths and methods only, from which clients learn whether a route is there."""
    paths: dict[str, Any] = {}
    for served in call.request.app.routes:
        for method in served.methods - {"HEAD"}:
            paths.setdefault(served.path_format, {})[method.lower()] = {}
    info = {"title": "Tokenshard", "version": tokenshard.__version__}
    return Reply.json({"openapi": "3.1.0", "info": info, "paths": paths})


ROUTES = [
    route("GET", "/version", version),
    route("GET", "/server_info", server_info),
    route("GET", "/openapi.json", openapi),
]
