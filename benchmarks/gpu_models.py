"""The shapes of real models, and checkpoints of them with random weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Config = dict[str, Any]  # as in config.json


def _config(hidden: int, inner: int, layers: int, heads: int, dim: int, vocab: int) -> Config:
    return {
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": dim,
        "vocab_size": vocab,
        "max_position_embeddings": 8192,
    }


MODELS = {
    "Llama-3-8B": _config(4096, 14336, 32, 32, 128, 128_256),
    "Qwen3-32B": _config(5120, 25600, 64, 64, 128, 151_936),
    "tiny": _config(64, 96, 2, 16, 8, 512),
}


def write_config(config: Config, folder: Path) -> None:
    """A checkpoint that an engine's settings can be worked out from, without its weights."""
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"model.norm.weight": torch.ones(1)}, folder / "model.safetensors")


def write_checkpoint(config: Config, folder: Path, device: torch.device) -> int:
    """One file for each tensor, made on `device`. Returns the bytes that a decode step reads."""
    files, read = {}, 0
    for name, shape in _shapes(config).items():
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        tensor = tensor.fill_(1) if len(shape) == 1 else tensor.normal_(std=0.02)
        files[name] = f"model-{len(files)}.safetensors"
        save_file({name: tensor.cpu()}, folder / files[name])
        read += 0 if "embed_tokens" in name else tensor.nbytes
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return read


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    kv = config["num_key_value_heads"] * config["head_dim"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    table = config["vocab_size"], hidden
    shapes = {"model.embed_tokens": table, "model.norm": (hidden,), "lm_head": table}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}
