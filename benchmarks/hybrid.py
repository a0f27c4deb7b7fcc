"""Rollouts from random models with recurrent layers, beside transformers."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.experts import ROLLOUTS, short_rollouts
from benchmarks.figures import Figure, Options

MODEL = "random weights in the shape of Qwen3.5-0.8B"
SHAPE = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
MAMBA_MODEL = "random weights in a Granite 4.0 hybrid of 340M parameters"
MAMBA_SHAPE = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100_352,
    "hidden_size": 768,
    "shared_intermediate_size": 2048,
    "num_local_experts": 0,
    "num_hidden_layers": 32,
    "layer_types": [*["mamba"] * 7, "attention"] * 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "attention_multiplier": 1 / 64,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    # transformers pads a prompt to whole chunks, which would slow it down at the usual 256.
    "mamba_chunk_size": ROLLOUTS.prompt_tokens,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def write_checkpoint(folder: str, shape: dict[str, Any] = SHAPE) -> str:
    config = transformers.AutoConfig.for_model(**shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def rollouts(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        name = "Rollouts with Gated DeltaNet"
        yield short_rollouts(name, write_checkpoint(folder), options.repeats, target=3.0)


def mamba_rollouts(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(folder, MAMBA_SHAPE)
        yield short_rollouts("Rollouts with Mamba-2", model, options.repeats, target=4.0)
