"""A tensor-parallel LLM engine that returns the numbers behind each token.

The names exported here are the public interface. So are those of `tokenshard.training` and
`tokenshard.training.trl`; every other submodule is internal.
"""

import importlib

__version__ = "0.2.0"

TYPE_CHECKING = False  # Importing `typing` for this would take longer than all the rest.
if TYPE_CHECKING:
    from tokenshard.api.codec import decode, encode
    from tokenshard.api.config import EngineConfig
    from tokenshard.api.errors import (
        CaptureError,
        ConfigError,
        EngineError,
        InvalidRequestError,
        TokenshardError,
        WeightUpdateError,
    )
    from tokenshard.api.outputs import CompletionOutput, RequestOutput, SamplingMask, Scores
    from tokenshard.api.params import (
        PoolingParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )
    from tokenshard.api.prompts import TokensPrompt
    from tokenshard.api.stats import EngineStats
    from tokenshard.compat.llm import LLM
    from tokenshard.compat.lora import LoRARequest
    from tokenshard.driver.driver import Driver
    from tokenshard.driver.requests.handle import RequestHandle
    from tokenshard.executors.placement import Placement
    from tokenshard.formats.replies import GenerateReply
    from tokenshard.sampling.extensions import LogitsProcessor, Sampler
    from tokenshard.server.app import create_app

# A name is imported when it is first used. A process that only builds requests or reads results
# then needs no torch, and the command can take charge of Ctrl-C before anything slow is loaded.
_MODULES = {
    "compat.llm": ["LLM"],
    "compat.lora": ["LoRARequest"],
    "driver.driver": ["Driver"],
    "executors.placement": ["Placement"],
    "driver.requests.handle": ["RequestHandle"],
    "sampling.extensions": ["LogitsProcessor", "Sampler"],
    "api.codec": ["decode", "encode"],
    "api.config": ["EngineConfig"],
    "api.errors": [
        "CaptureError",
        "ConfigError",
        "EngineError",
        "InvalidRequestError",
        "TokenshardError",
        "WeightUpdateError",
    ],
    "api.outputs": ["CompletionOutput", "RequestOutput", "SamplingMask", "Scores"],
    "api.params": [
        "PoolingParams",
        "RequestOutputKind",
        "SamplingParams",
        "StructuredOutputsParams",
    ],
    "api.prompts": ["TokensPrompt"],
    "formats.replies": ["GenerateReply"],
    "api.stats": ["EngineStats"],
    "server.app": ["create_app"],
}

__all__ = [
    "LLM",
    "CaptureError",
    "CompletionOutput",
    "ConfigError",
    "Driver",
    "EngineConfig",
    "EngineError",
    "EngineStats",
    "GenerateReply",
    "InvalidRequestError",
    "LoRARequest",
    "LogitsProcessor",
    "Placement",
    "PoolingParams",
    "RequestHandle",
    "RequestOutput",
    "RequestOutputKind",
    "Sampler",
    "SamplingMask",
    "SamplingParams",
    "Scores",
    "StructuredOutputsParams",
    "TokensPrompt",
    "TokenshardError",
    "WeightUpdateError",
    "create_app",
    "decode",
    "encode",
]


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
