"""A tensor-parallel LLM engine that returns the numbers behind each token.

The names exported here are the public interface. So are those of `tokenshard.training` and
`tokenshard.training.trl`; every other submodule is internal.
"""

import importlib

__version__ = "0.1.0"

TYPE_CHECKING = False  # Importing `typing` for this would take longer than all the rest.
if TYPE_CHECKING:
    from tokenshard.compat.llm import LLM
    from tokenshard.driver.driver import Driver
    from tokenshard.driver.executors.placement import Placement
    from tokenshard.driver.results.handle import RequestHandle
    from tokenshard.sampling.extensions import LogitsProcessor, Sampler
    from tokenshard.schema.codec import decode, encode
    from tokenshard.schema.config import EngineConfig
    from tokenshard.schema.errors import (
        CaptureError,
        ConfigError,
        EngineError,
        InvalidRequestError,
        TokenshardError,
        WeightUpdateError,
    )
    from tokenshard.schema.outputs import CompletionOutput, RequestOutput, SamplingMask, Scores
    from tokenshard.schema.params import RequestOutputKind, SamplingParams, StructuredOutputsParams
    from tokenshard.schema.prompts import TokensPrompt
    from tokenshard.schema.replies import GenerateReply
    from tokenshard.schema.stats import EngineStats
    from tokenshard.server.app import create_app

# A name is imported when it is first used. A process that only builds requests or reads results
# then needs no torch, and the command can take charge of Ctrl-C before anything slow is loaded.
_MODULES = {
    "compat.llm": ["LLM"],
    "driver.driver": ["Driver"],
    "driver.executors.placement": ["Placement"],
    "driver.results.handle": ["RequestHandle"],
    "sampling.extensions": ["LogitsProcessor", "Sampler"],
    "schema.codec": ["decode", "encode"],
    "schema.config": ["EngineConfig"],
    "schema.errors": [
        "CaptureError",
        "ConfigError",
        "EngineError",
        "InvalidRequestError",
        "TokenshardError",
        "WeightUpdateError",
    ],
    "schema.outputs": ["CompletionOutput", "RequestOutput", "SamplingMask", "Scores"],
    "schema.params": ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"],
    "schema.prompts": ["TokensPrompt"],
    "schema.replies": ["GenerateReply"],
    "schema.stats": ["EngineStats"],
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
    "LogitsProcessor",
    "Placement",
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
