"""Kimi K2.5 to K2.7, text only: DeepSeek-V3 in a wrapper. Kimi K2 names DeepSeek's own class."""

import dataclasses

from tokenshard.models import deepseek_v3
from tokenshard.models.family import with_wrapper

_PUBLISHED = "KimiK25ForConditionalGeneration"  # transformers spells its own class otherwise.

FAMILY = dataclasses.replace(
    with_wrapper(deepseek_v3.FAMILY, _PUBLISHED, "Kimi_K25ForConditionalGeneration"),
    published_code=(
        *deepseek_v3.FAMILY.published_code,
        "configuration_kimi_k25.KimiK25Config",
        f"modeling_kimi_k25.{_PUBLISHED}",
    ),
    # transformers gives the decoder's layers this name when it saves, though it is the tower's.
    renames=[(r"^language_model\.model\.blocks\.", "model.layers.")],
    oldest_transformers=(5, 15),
)
