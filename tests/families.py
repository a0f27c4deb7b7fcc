"""The table of families: a tiny checkpoint of each, in the layout that is published.

A row gets every check in tests/test_families.py, the composition fuzz, and any other test that
takes the `tiny_model` fixture. Slow rows repeat a family with other settings.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
import torch

from tests.checkpoints import oracle, tiny_checkpoint
from tests.diffusion.gemma import tiny_gemma
from tests.hybrids import tiny_hybrid
from tests.latents import tiny_latent
from tests.mixtures import tiny_mixture
from tokenshard.driver.startup.model_files import ModelFiles


class Row(NamedTuple):
    family: str  # the `model_type`
    write: Callable[..., str]  # takes a folder, and perhaps a `seed`
    slow: bool = False
    has_mtp: bool = False  # whether the checkpoint holds a draft layer


def row(family, write=tiny_checkpoint, *, slow=False, has_mtp=False, **config):
    return Row(family, partial(write, family=family, **config), slow, has_mtp)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8,
    "original_max_position_embeddings": 128,
}
TIED = {"tie_word_embeddings": True}
ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}

CAUSAL = {
    "deepseek_v3": row(
        "deepseek_v3",
        tiny_latent,
        has_mtp=True,
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        attention_bias=True,
    ),
    "deepseek_v3-moonlight": row(
        "deepseek_v3", tiny_latent, slow=True, has_mtp=True, q_lora_rank=None, norm_topk_prob=False
    ),
    "glm_moe_dsa": row("glm_moe_dsa", tiny_latent, has_mtp=True),
    "granitemoe": row("granitemoe", tiny_mixture),
    "llama": row("llama", rope_parameters=LLAMA3_ROPE),
    "llama-biased": row("llama", attention_bias=True, mlp_bias=True, **TIED),
    "llama-bfloat16-indexed": row("llama", slow=True, dtype=torch.bfloat16, shard="40KB"),
    "llama-float16-one-kv-head": row("llama", dtype=torch.float16, num_key_value_heads=1),
    "ministral": row("ministral", slow=True, **ALTERNATING),
    "mistral": row("mistral", sliding_window=21),
    "qwen2": row("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1, **TIED),
    "qwen3": row("qwen3", head_dim=24),
    "qwen3_5": row("qwen3_5", tiny_hybrid, has_mtp=True),
    "qwen3_5_moe": row("qwen3_5_moe", tiny_hybrid, has_mtp=True),
    "qwen3_moe": row("qwen3_moe", tiny_mixture),
    "qwen3_moe-unnormalised": row(
        "qwen3_moe",
        tiny_mixture,
        slow=True,
        norm_topk_prob=False,
        decoder_sparse_step=2,
        mlp_only_layers=[],
        use_sliding_window=True,
        sliding_window=21,
        dtype=torch.bfloat16,
    ),
}
# transformers has no causal pass to compare a diffusion model with, so tests/diffusion checks it.
TABLE = CAUSAL | {"diffusion_gemma": Row("diffusion_gemma", tiny_gemma)}


def names(table=CAUSAL):
    """The rows' names, for `parametrize`."""
    return [pytest.param(n, marks=pytest.mark.slow if table[n].slow else ()) for n in table]


@dataclass(frozen=True)
class TinyModel:
    """A row's checkpoint, which tests share and must not change."""

    name: str
    folder: str
    row: Row

    @functools.cached_property
    def spec(self):
        return ModelFiles(self.folder).spec

    def oracle(self):
        """A new transformers model with these weights, in float32."""
        return oracle(self.folder)
