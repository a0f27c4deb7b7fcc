"""The Qwen-VL models, text only: Qwen2, Qwen3 or Qwen3-MoE in a wrapper.

On text, the three axes of their rotary embedding all hold the position, so it is the ordinary one.
"""

from dataclasses import replace
from typing import Any

from tokenshard.models import qwen2, qwen3, qwen3_moe
from tokenshard.models.config import same_window
from tokenshard.models.family import with_wrapper
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.mapper import STACKS


def _parse(config: Any) -> ModelSpec:
    return qwen3.parse_variant(config, same_window(config, None))


def _parse_moe(config: Any) -> ModelSpec:
    return qwen3_moe.with_experts(_parse(config), config, renormalise=True)


def _standardise_moe(raw: dict[str, Any]) -> dict[str, Any]:
    """Newer releases of transformers save the count of experts by a name that older ones ignore."""
    return {"num_experts" if key == "num_local_experts" else key: raw[key] for key in raw}


# The published files hold each expert as [inputs, outputs], and transformers turns it as it loads.
# Only its shape tells which way a stack lies.
_STACKS = *STACKS, *(view._replace(transposed=True) for view in STACKS)

QWEN2 = with_wrapper(qwen2.FAMILY, "Qwen2VLForConditionalGeneration")
QWEN2_5 = with_wrapper(qwen2.FAMILY, "Qwen2_5_VLForConditionalGeneration")
QWEN3 = with_wrapper(replace(qwen3.FAMILY, parse=_parse), "Qwen3VLForConditionalGeneration")
QWEN3_MOE = with_wrapper(
    replace(
        qwen3_moe.FAMILY, parse=_parse_moe, standardise=_standardise_moe, views=lambda spec: _STACKS
    ),
    "Qwen3VLMoeForConditionalGeneration",
)
