"""Identifies a model, a tokenizer and the arithmetic, so that stored results can be matched."""

import hashlib
import json
from typing import Any

import msgspec
import torch

from tokenshard import __version__
from tokenshard.api.config import DType, KVCacheDType
from tokenshard.capture import files
from tokenshard.capture.manifest import ARITHMETIC_REVISIONS, Arithmetic, Model, Vocabulary
from tokenshard.driver.engine import Engine
from tokenshard.driver.startup.loras import read_files
from tokenshard.driver.startup.settings import ServedModel
from tokenshard.protocol.model import ModelSpec
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.workers.devices import resolve_dtype

# A fingerprint hashes these settings in this order, and then any others that the family has. Stored
# captures hold fingerprints, so neither the order nor the settings of a model may ever change.
_SHAPE_ORDER = (
    *("vocab_size", "hidden_size", "intermediate_size", "query_heads", "kv_heads", "head_dim"),
    *("windows", "max_positions", "norm_eps", "rope_theta", "rope_scaling", "qkv_bias"),
    *("output_bias", "mlp_bias", "head_norm", "tied_embeddings", "dtype"),
)


def of_model(model: ServedModel) -> Model:
    setup = model.setup
    assert setup.checkpoint is not None
    if not (fingerprint := setup.revision):
        with open_checkpoint(setup.checkpoint, None) as checkpoint:
            parts = [_shape(setup.spec), *map(files.sha256, checkpoint.paths)]
        fingerprint = hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
    elif setup.config.hf_overrides:
        parts = [_shape(setup.spec), fingerprint]
        fingerprint = hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
    return Model(
        name=model.name,
        fingerprint=fingerprint,
        vocab_size=setup.spec.vocab_size,
        hidden_size=setup.spec.hidden_size,
        quantization=setup.quantization,
        logit_cap=setup.spec.logit_cap,
        lora=read_files(lora, setup.config).digest if (lora := setup.config.lora) else None,
    )


def of_tokenizer(tokenizer: Tokenizer) -> Vocabulary:
    pairs = sorted((token, piece) for piece, token in tokenizer.vocabulary().items())
    digest = hashlib.sha256(json.dumps(pairs).encode())
    return Vocabulary(fingerprint=digest.hexdigest(), size=pairs[-1][0] + 1)


def of_numerics(engine: Engine) -> Arithmetic:
    worker, setup = engine.workers[0], engine.model.setup
    device = torch.device(worker.device)
    dtype = resolve_dtype(setup.config, setup.spec, device)
    name = str(dtype).removeprefix("torch.")
    is_plain = setup.kv_cache.dtype in (KVCacheDType.UNQUANTIZED, name)
    return Arithmetic(
        mode=setup.config.numerics.value,
        dtype=DType(name),
        platform=worker.platform,
        kv_cache=None if is_plain else str(setup.kv_cache),
        rounds_activations=engine.model.rounds_activations,
        revision=ARITHMETIC_REVISIONS[device.type],
        release=__version__,
    )


def _shape(spec: ModelSpec) -> dict[str, Any]:
    common = "vocab_size", "hidden_size", "max_positions", "dtype"
    settings = {name: getattr(spec, name) for name in common} | spec.details
    if spec.routing:
        settings["routing"] = spec.routing
    return {name: settings[name] for name in _SHAPE_ORDER if name in settings} | settings
