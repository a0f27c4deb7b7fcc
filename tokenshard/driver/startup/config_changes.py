"""Compares the config.json that comes with new weights to that of the model being served.

Both are compared as the engine reads them, so a key that changes no maths never counts, and
neither does another spelling of one that does.
"""

import reprlib
from pathlib import Path
from typing import Any

from tokenshard.api.errors import ConfigError
from tokenshard.driver.startup.model_files import spec_of
from tokenshard.driver.startup.overrides import overridden
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.weights.folder import read_json

# The keys of config.json behind those of a family's settings that have another name.
_KEYS = {
    "query_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "windows": "each layer's sliding_window",
    "rotary_dim": "head_dim times partial_rotary_factor",
    "interpolated_rope": "rope_scaling (or rope_parameters)",
    "qkv_bias": "attention_bias",
    "output_bias": "attention_bias",
    "head_norm": "the query and key norm of model_type",
    "renormalise": "norm_topk_prob",
    "expert_layers": "the expert layers of mlp_only_layers and decoder_sparse_step",
    "expert_width": "moe_intermediate_size",
    "mlp_width": "intermediate_size (or moe_intermediate_size)",
    "shared_expert_width": "shared_expert_intermediate_size",
    "delta": "the linear_* sizes",
}


def check_same_model(folder: Path, setup: WorkerSetup) -> None:
    """Raises ConfigError if the folder's weights were made for other maths than `setup` has."""
    if not (path := folder / "config.json").exists():
        return
    config = read_json(path)
    if overrides := setup.config.hf_overrides:
        config = overridden(config, overrides)
    # The class that a trainer saved does not matter here, since every tensor is checked by name.
    config |= {"architectures": None}
    served, given = (
        _maths(spec, setup.max_model_len) for spec in (setup.spec, spec_of(config, path))
    )
    changes = [
        f"{_KEYS.get(name, name)} gives {reprlib.repr(given.get(name))}, "
        f"not {reprlib.repr(served.get(name))}"
        for name in served | given
        if given.get(name) != served.get(name)
    ]
    if changes:
        raise ConfigError(
            f"{path} describes another model than the one being served: {'; '.join(changes)}. "
            "An update replaces only weights, so start a new engine for this one"
        )


def _maths(spec: ModelSpec, max_model_len: int) -> dict[str, Any]:
    values = spec.details.copy()
    values |= {"vocab_size": spec.vocab_size, "hidden_size": spec.hidden_size}
    values.pop("tied_embeddings", None)  # The ranks check a tie against the tensors themselves.
    if windows := values.get("windows"):  # A window that no sequence outgrows hides nothing.
        values["windows"] = [w if w and w < max_model_len else None for w in windows]
    values["num_hidden_layers"] = len(windows or values.get("layer_types", ()))
    if spec.routing:
        values |= {"num_experts": spec.routing.experts, "num_experts_per_tok": spec.routing.top_k}
    return values
