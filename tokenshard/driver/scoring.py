"""Requests to a model that ends in a score head, such as a reward model.

Such a request is one step of generation. Its prompt runs like any other, and the head's logits at
the last token come back as `sample_logits`. So batching, caching and recovery need nothing new.
"""

from collections.abc import Mapping
from typing import Any

import torch

from tokenshard.api.outputs import CompletionOutput
from tokenshard.api.params import TruncationSide
from tokenshard.protocol.model import ScoreHead

# The sampling parameters that a caller may give, since they concern the prompt alone.
OPTIONS = "truncate_prompt_tokens", "truncation_side", "priority"

_ONE_ROW = {
    "max_tokens": 1,
    "seed": 0,
    "ignore_eos": True,
    "detokenize": False,
    "return_sample_logits": True,
    "return_sampling_mask": False,
    "return_routed_experts": False,
    "truncation_side": TruncationSide.RIGHT,  # vLLM and transformers cut a text to score there.
}


def params(options: Mapping[str, Any]) -> dict[str, Any]:
    return _ONE_ROW | {name: options[name] for name in OPTIONS if options.get(name) is not None}


def as_read(prompt: Any) -> Any:
    """A chat is scored as it stands, with no new turn opened unless it asks for one."""
    match prompt:
        case [{"role": _}, *_]:
            return {"messages": prompt, "add_generation_prompt": False}
        case {"messages": [*_]} if prompt.get("add_generation_prompt") is None:
            return {**prompt, "add_generation_prompt": False}
    return prompt


def scores(choice: CompletionOutput, head: ScoreHead, use_activation: bool) -> torch.Tensor:
    """float32 [labels]. They are NaN if the request failed or was aborted."""
    assert choice.sample_logits is not None
    if not len(choice.sample_logits):
        return torch.full((len(head.labels),), torch.nan)
    logits = torch.tensor(choice.sample_logits[0])
    if not use_activation or head.problem_type == "regression":
        return logits
    are_exclusive = len(logits) > 1 and head.problem_type != "multi_label_classification"
    return logits.softmax(0) if are_exclusive else logits.sigmoid()
