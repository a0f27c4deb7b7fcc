"""Tiny checkpoints that ask for an FP8 KV cache."""

import json
from pathlib import Path

import torch

from tests.checkpoints import edit_weights

FP8 = {"type": "float", "num_bits": 8}
COMPRESSED = {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8 | {"strategy": "tensor"}}
MODELOPT = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}


def with_cache_scales(folder, config=COMPRESSED, names=("k_scale", "v_scale"), shape=(1,), seed=0):
    """Declare `config`, and give each attention layer these tensors. Some scales clip."""
    generator = torch.Generator().manual_seed(seed)

    def add(tensors):
        for name in sorted(tensors):
            layer, found, _ = name.partition(".self_attn.o_proj.weight")
            for kind in names if found else ():
                scale = 0.004 + 0.03 * torch.rand(shape, generator=generator)
                tensors[f"{layer}.self_attn.{kind}"] = scale

    path = Path(folder, "config.json")
    settings = json.loads(path.read_text())
    declared = config and settings.get("quantization_config", {}) | config
    path.write_text(json.dumps(settings | {"quantization_config": declared}))
    return edit_weights(folder, add)
