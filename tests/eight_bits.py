"""Tiny checkpoints whose weights and inputs both have 8 bits, in compressed-tensors' layout."""

import json
from pathlib import Path

import torch

from tests.checkpoints import edit_weights, tiny_checkpoint


def tiny_w8a8(folder, kind="int", **config):
    """Each projection has a scale for each channel, and its inputs one for each token."""
    dtype, largest = (torch.int8, 127) if kind == "int" else (torch.float8_e4m3fn, 448)

    def edit(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scales = tensors[name].float().abs().amax(1, keepdim=True) / largest
            values = tensors[name] / scales
            tensors[name] = (values.round() if kind == "int" else values).to(dtype)
            tensors[f"{name}_scale"] = scales

    edit_weights(tiny_checkpoint(folder, **config), edit)
    bits = {"type": kind, "num_bits": 8}
    group = {
        "targets": ["re:.*_proj$"],
        "weights": bits | {"strategy": "channel"},
        "input_activations": bits | {"strategy": "token", "dynamic": True},
    }
    declared = {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"all": group},
    }
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": declared}))
    return str(folder)
