"""What each tensor of a checkpoint adds to a rank's start-up, whatever its size."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.figures import OURS, Figure, Options
from tokenshard.collectives.group import SoloGroup
from tokenshard.driver.startup.settings import prepare
from tokenshard.workers.worker import Worker

MODEL = "a mixture of tiny experts"
WIDTH, FEW, MANY = 32, 8, 1032
_FP8 = torch.float8_e4m3fn
FORMATS: dict[str, tuple[dict[str, Any] | None, dict[str, Tensor]]] = {
    "bfloat16": (None, {"weight": torch.ones(WIDTH, WIDTH, dtype=torch.bfloat16)}),
    "FP8": (
        {"quant_method": "fp8", "weight_block_size": [16, 16]},
        {"weight": torch.ones(WIDTH, WIDTH).to(_FP8), "weight_scale_inv": torch.ones(2, 2)},
    ),
    "NVFP4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        {
            "weight": torch.ones(WIDTH, WIDTH // 2, dtype=torch.uint8),
            "weight_scale": torch.ones(WIDTH, WIDTH // 16).to(_FP8),
            "weight_scale_2": torch.tensor(1.0),
            "input_scale": torch.tensor(1.0),
        },
    ),
}


def for_each_tensor(options: Options) -> Iterator[Figure]:
    for name in FORMATS:
        with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as many:
            added = write(Path(many), name, MANY) - write(Path(few), name, FEW)
            cpu_seconds(few)  # This loads the kernels.
            times = [cpu_seconds(many) - cpu_seconds(few) for _ in range(options.repeats)]
        each = {OURS: [1e3 * seconds / added for seconds in times]}
        yield Figure(f"Loading a tensor in {name}", "ms of CPU", each, at_most=0.08)


def cpu_seconds(folder: str) -> float:
    setup = prepare({"model": folder, "device": "cpu", "max_num_seqs": 1}).setup
    started = time.thread_time()
    Worker(setup, SoloGroup(), torch.device("cpu"))
    return time.thread_time() - started


def write(folder: Path, format_name: str, experts: int) -> int:
    """Writes a Qwen3-MoE of one layer, and returns how many tensors it has."""
    quantization, matrix = FORMATS[format_name]
    square, layer = (WIDTH, WIDTH), "model.layers.0"
    norms = "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"
    shapes = {"model.embed_tokens": square, "model.norm": (WIDTH,), "lm_head": square}
    shapes |= {f"{layer}.{norm}": (WIDTH,) for norm in norms}
    shapes |= {f"{layer}.self_attn.{part}_proj": square for part in "qkvo"}
    shapes[f"{layer}.mlp.gate"] = experts, WIDTH
    tensors = {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    tensors |= {
        f"{layer}.mlp.experts.{expert}.{part}_proj.{kind}": tensor.clone()
        for expert in range(experts)
        for part in ("gate", "up", "down")
        for kind, tensor in matrix.items()
    }
    save_file(tensors, folder / "model.safetensors")
    sizes = "vocab_size", "hidden_size", "head_dim", "moe_intermediate_size"
    ones = "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    config = {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": experts,
        "max_position_embeddings": 64,
        **dict.fromkeys(sizes, WIDTH),
        **dict.fromkeys(ones, 1),
        **({"quantization_config": quantization} if quantization else {}),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return len(tensors)
