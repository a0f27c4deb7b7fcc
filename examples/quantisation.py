"""Quantise a model in four ways, and compare what each costs and saves.

    python examples/quantisation.py FOLDER [--model NAME] [--characters N]

It needs compressed-tensors and matplotlib. The text is the start of the Python language reference,
as `pydoc` ships it, so the figures vary a little with the version of Python.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

NVFP4 = {
    "type": "float",
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": "float8_e4m3fn",
}
SCHEMES = {
    "int8": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "fp8": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "int4": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64},
    "nvfp4": NVFP4,
}
# How each scheme is usually served. int4 leaves its activations alone.
ACTIVATIONS = {
    "int8": {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True},
    "fp8": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
    "nvfp4": NVFP4 | {"dynamic": "local"},
}


def sample_text(characters: int) -> str:
    return "\n".join(topics[name] for name in sorted(topics))[:characters]


def quantise(
    source: str,
    folder: Path,
    weights: dict[str, Any],
    storage: str | None = None,
    activations: dict[str, Any] | None = None,
) -> None:
    """Round every linear layer but the head to nearest."""
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    groups = {"group_0": group}
    save(source, folder, QuantizationConfig(config_groups=groups, ignore=["lm_head"]), storage)


@torch.no_grad()
def save(source: str, folder: Path, config: QuantizationConfig, storage: str | None = None) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            _set_scales(layer)
    if layers := [layer for layer in model.modules() if hasattr(layer, "input_global_scale")]:
        _calibrate(model, layers, tokenizer(topics["types"][:4000]).input_ids[:512])
    compressor = ModelCompressor.from_pretrained_model(model, storage)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tokenizer.save_pretrained(folder)


def _calibrate(model: Any, layers: list[Any], tokens: list[int]) -> None:
    """NVFP4 needs the range of each layer's inputs. Each is set just before its layer uses it."""

    def set_scale(layer: Any, inputs: tuple[torch.Tensor]) -> None:
        layer.input_global_scale.copy_(generate_gparam(*inputs[0].float().aminmax()))

    hooks = [layer.register_forward_pre_hook(set_scale) for layer in layers]
    with torch.compiler.set_stance("force_eager"):
        model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()


def _set_scales(layer: Any) -> None:
    """From the range of each block of weights that shares a scale."""
    args, (rows, columns) = layer.quantization_scheme.weights, layer.weight.shape
    height = rows if args.strategy == "tensor" else 1
    block = args.block_structure or (height, args.group_size or columns)
    low, high = (
        sign * torch.max_pool2d(sign * layer.weight[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    global_scale = None
    if args.strategy == "tensor_group":  # NVFP4
        global_scale = layer.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
    scale, zero_point = calculate_qparams(low, high, args, global_scale)
    layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
    if not args.symmetric:
        layer.weight_zero_point.copy_(zero_point.view_as(layer.weight_zero_point))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--characters", type=int, default=20_000)
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model

    def tokenshard(*words: str) -> None:
        subprocess.run([sys.executable, "-m", "tokenshard", *words], cwd=args.folder, check=True)

    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "text.txt").write_text(sample_text(args.characters), encoding="utf-8")
    tokenshard("capture", model, "--text=text.txt", "--output=reference")
    for name, weights in SCHEMES.items():
        quantise(model, args.folder / name, weights, activations=ACTIVATIONS.get(name))
    against = "--reference=reference", "--breakdown", "--overwrite"
    tokenshard("kld", *SCHEMES, *against, "--json=all.json", "--plot=all.png")
    tokenshard("kld", "fp8", *against, "--kv-cache-dtype=fp8", "--plot=fp8.png")


if __name__ == "__main__":
    main()
