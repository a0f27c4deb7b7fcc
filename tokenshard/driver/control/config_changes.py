"""Compares the config.json that comes with new weights to that of the model being served.

Both are compared as the engine reads them, so a key that changes no maths never counts, and
neither does another spelling of one that does.
"""

import reprlib
from pathlib import Path
from typing import Any

from tokenshard.api.errors import ConfigError
from tokenshard.driver.startup.architectures import spec_of
from tokenshard.driver.startup.hf_overrides import overridden
from tokenshard.driver.startup.kv_cache import cache_scheme
from tokenshard.driver.startup.quantization import rounding_on_load
from tokenshard.models import FAMILIES
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.weights.folder import read_json, read_schemes


def check_same_model(folder: Path, setup: WorkerSetup) -> None:
    """Raises ConfigError if the folder's weights were made for other maths than `setup` has."""
    config = read_json(path) if (path := folder / "config.json").exists() else {}
    schemes = read_schemes(folder, config)
    rounding_on_load(setup.quantization, schemes, folder)  # This refuses another kind of weights.
    if not path.exists():
        return
    if overrides := setup.config.hf_overrides:
        config = overridden(config, overrides)
    # The class that a trainer saved does not matter here, since every tensor is checked by name.
    if str(config.get("model_type")) in FAMILIES:
        config |= {"architectures": None}
    specs = setup.spec, spec_of(config, path, setup.config.max_model_len)
    served, given = (_maths(spec, setup.max_model_len) for spec in specs)
    keys = {name: key for spec in specs for name, key in FAMILIES[spec.family].config_keys.items()}
    changes = [
        f"{keys.get(name, name)} gives {reprlib.repr(given.get(name))}, "
        f"not {reprlib.repr(served.get(name))}"
        for name in served | given
        if given.get(name) != served.get(name)
    ]
    if changes:
        raise ConfigError(
            f"{path} describes another model than the one being served: {'; '.join(changes)}. "
            "An update replaces only weights, so start a new engine for this one"
        )
    cache = cache_scheme(setup.config.kv_cache_dtype, schemes, setup.spec, (str(folder), None))
    if cache != setup.kv_cache:
        raise ConfigError(
            f"the KV cache of {folder} is {cache}, but the engine's is {setup.kv_cache}. An update "
            "cannot change that, so start a new engine; one with kv_cache_dtype set to unquantized "
            "takes both"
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
