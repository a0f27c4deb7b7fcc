"""Finds a model drafter's weights at start-up, and refuses one that cannot serve the model."""

import msgspec

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.speculation import Method, SpeculativeConfig
from tokenshard.driver.startup.kv_cache import cache_scheme
from tokenshard.driver.startup.model_files import ModelFiles
from tokenshard.models import FAMILIES, draft_layer_names
from tokenshard.protocol.setup import DraftSetup, WorkerSetup
from tokenshard.protocol.states import Paged
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.schemes import Schemes


def find_draft(
    speculation: SpeculativeConfig,
    setup: WorkerSetup,
    schemes: Schemes | None,
    tokenizer: Tokenizer | None,
) -> DraftSetup | None:
    if speculation.method is Method.MTP:
        return _own_layer(setup, schemes)
    return _other_model(speculation.model, setup, tokenizer) if speculation.model else None


def _own_layer(setup: WorkerSetup, schemes: Schemes | None) -> DraftSetup:
    assert setup.checkpoint is not None
    spec = setup.spec
    with open_checkpoint(setup.checkpoint, setup.revision, draft_layer_names(spec)) as checkpoint:
        if checkpoint.is_empty or not (spec.mtp_prefixes and FAMILIES[spec.family].build_mtp):
            raise ConfigError(
                f"speculative_config: method mtp needs draft weights, but {setup.config.model} has "
                "no MTP layer (transformers leaves it out when it saves); use ngram or "
                "draft_model"
            )
    paged = {name: state for name, state in spec.states.items() if isinstance(state, Paged)}
    spec = msgspec.structs.replace(spec, states=paged)
    source, dtype = (setup.checkpoint, setup.revision), setup.config.kv_cache_dtype
    kv_cache = cache_scheme(dtype, schemes, spec, source, draft_layer_names)
    return DraftSetup(Method.MTP, spec, *source, kv_cache)


def _other_model(name: str, setup: WorkerSetup, tokenizer: Tokenizer | None) -> DraftSetup:
    config = setup.config
    shared = EngineConfig(
        name,
        download_dir=config.download_dir,
        load_format=config.load_format,
        kv_cache_dtype=config.kv_cache_dtype,
        quantize_activations=config.quantize_activations,
    )
    files, subject = ModelFiles(name, shared), f"speculative_config: the draft model {name}"
    spec, vocab = files.spec, setup.spec.vocab_size
    if spec.vocab_size != vocab:
        sizes = f"{spec.vocab_size} ids against the model's {vocab}"
        raise ConfigError(f"{subject} has another vocabulary: {sizes}")
    own = files.load_tokenizer(None) if tokenizer and files.has_tokenizer else None
    if tokenizer and own and own.vocabulary() != tokenizer.vocabulary():
        raise ConfigError(f"{subject} has another vocabulary: its ids stand for other tokens")
    if setup.config.tensor_parallel_size > spec.max_tensor_parallel_size:
        most = spec.max_tensor_parallel_size
        raise ConfigError(f"{subject} has heads for a tensor_parallel_size of at most {most}")
    source = files.fetch_weights()
    kv_cache = cache_scheme(config.kv_cache_dtype, files.schemes, spec, source)
    return DraftSetup(Method.DRAFT_MODEL, spec, *source, kv_cache)
