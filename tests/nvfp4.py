"""NVFP4 copies of tiny checkpoints, of any family, in either library's layout."""

import json
import re
import shutil
import tempfile
import zlib
from pathlib import Path

import torch

from tests.checkpoints import edit_weights, tiny_checkpoint

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
CONFIGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
    },
}
# Changes to a tiny mixture, after which every projection's rows are whole groups.
NVFP4_MIXTURE = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "moe_intermediate_size": 32,
    "num_attention_heads": 6,
}


def tiny_nvfp4(folder, activations=False, **config):
    with tempfile.TemporaryDirectory() as source:
        nvfp4_copy(tiny_checkpoint(source, **config), folder, activations=activations)
    return str(folder)


def nvfp4_copy(source, folder, layout="modelopt", activations=False):
    """Quantise each projection whose rows are whole groups of 16. Experts must be separate.

    In ModelOpt's layout, `activations` has their inputs rounded too.
    Returns the float32 matrices that the quantised ones stand for, by name.
    """
    shutil.copytree(source, folder, dirs_exist_ok=True)
    dequantised = {}

    def edit(tensors):
        for name in list(tensors):
            weight = tensors[name]
            if "proj" not in name or weight.dim() != 2 or weight.shape[1] % 16:
                continue
            groups = tensors.pop(name).float().unflatten(1, (-1, 16))
            largest = groups.abs().amax(2, keepdim=True)
            unit = largest.max() / (6 * 448)
            stored_scales = (largest / (6 * unit)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
            if layout == "modelopt":
                scales, packed_name = stored_scales.float() * unit, name
                tensors[f"{name}_scale_2"] = unit
            else:
                scales, packed_name = stored_scales.float() / (1 / unit), f"{name}_packed"
                tensors[f"{name}_global_scale"] = (1 / unit).reshape(1)
            nearest = torch.bucketize(
                (groups / scales).abs(), MAGNITUDES[1:] - MAGNITUDES.diff() / 2
            )
            codes = (nearest + 8 * (groups < 0)).flatten(1).to(torch.uint8)
            tensors[packed_name] = codes[:, 0::2] + 16 * codes[:, 1::2]
            if activations:
                # Each expert has its own scale. Projections of one input share theirs.
                layer = name.removesuffix(".weight")
                place = re.sub(r"\.(q|k|v|gate|up)_proj$", "", layer)
                largest_input = 4 + zlib.crc32(place.encode()) % 29
                tensors[f"{layer}.input_scale"] = torch.tensor(largest_input / (6 * 448))
            tensors[f"{name}_scale"] = stored_scales[..., 0]
            dequantised[name] = (MAGNITUDES[nearest] * groups.sign() * scales).flatten(1)

    edit_weights(folder, edit)
    path = Path(folder, "config.json")
    declared = CONFIGS[layout] | ({"quant_algo": "NVFP4"} if activations else {})
    config = json.loads(path.read_text()) | {"quantization_config": declared}
    path.write_text(json.dumps(config))
    return dequantised
