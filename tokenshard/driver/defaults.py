"""What each front takes from the checkpoint's generation_config.json. The choices are vLLM's."""

import enum
from collections.abc import Mapping
from typing import Any

SAMPLING_DEFAULTS = (
    *("temperature", "top_k", "top_p", "min_p", "skip_special_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Defaults(enum.Enum):
    """The parameters of a request that leaves them out, on top of those of `SamplingParams`.

    The comments say what comes from the checkpoint. Sampling parameters that the operator has
    given apply on every front.
    """

    DRIVER = enum.auto()  # Nothing comes from the checkpoint.
    GENERATE = enum.auto()  # Only its max_new_tokens. Without that, output may fill the context.
    FILE = enum.auto()  # The same. The command passes the operator's parameters as its flags.
    COMPLETIONS = enum.auto()  # Only its sampling parameters.
    CHAT = enum.auto()  # Both. Without max_new_tokens, output may fill the context.
    LLM = enum.auto()  # Both. Without max_new_tokens, `SamplingParams` decides.

    def read(
        self, generation_config: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`given` is the part of `generation_config` that the operator's settings gave."""
        sampling = sampling_defaults(generation_config)
        length = {"max_tokens": generation_config.get("max_new_tokens")}
        match self:
            case Defaults.DRIVER:
                return sampling_defaults(given)
            case Defaults.GENERATE:
                return sampling_defaults(given) | length
            case Defaults.FILE:
                return length
            case Defaults.COMPLETIONS:
                return sampling
            case Defaults.CHAT:
                return sampling | length
            case Defaults.LLM:
                return sampling | length if length["max_tokens"] else sampling


def sampling_defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    return {key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None}
