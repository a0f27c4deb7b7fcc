"""Start-up: checks the settings against each other and the model, before any worker starts."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import torch

from tokenshard.api.config import Device, DType, EngineConfig, ExecutorKind
from tokenshard.api.errors import ConfigError
from tokenshard.api.speculation import SpeculativeConfig
from tokenshard.api.validation import check_fields
from tokenshard.driver.startup import loras, overrides
from tokenshard.driver.startup.drafts import find_draft
from tokenshard.driver.startup.generation import given_eos_ids, given_generation_config
from tokenshard.driver.startup.kv_cache import cache_scheme
from tokenshard.driver.startup.model_files import ModelFiles
from tokenshard.models import FAMILIES
from tokenshard.protocol.diffusion import DiffusionConfig
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.protocol.states import STRIPES
from tokenshard.sampling import extensions
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.text.tools.formats import unknown_parsers
from tokenshard.workers.devices import resolve_dtype

logger = logging.getLogger(__name__)
T = TypeVar("T")

_ONLY_FOR_GENERATING = (
    *("num_speculative_tokens", "logits_processors", "sampler"),
    *("return_sampling_mask", "enable_return_routed_experts"),
)


@dataclass(frozen=True)
class ServedModel:
    setup: WorkerSetup
    tokenizer: Tokenizer | None
    eos_token_ids: frozenset[int]
    generation_config: dict[str, Any]
    given_generation_config: dict[str, Any]  # the part of it that the operator's settings gave
    rounds_activations: bool = False
    # What the checkpoint quantises and the settings have turned off, in words.
    left_out: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def names(self) -> tuple[str, ...]:
        given = self.setup.config.served_model_name or self.setup.config.model
        return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))

    @functools.cached_property
    def drawable_spans(self) -> tuple[tuple[int, int], ...]:
        """The (start, stop) of each run of ids that the tokenizer has."""
        gaps = itertools.pairwise([-1, *self.setup.undrawable_ids, self.setup.spec.vocab_size])
        return tuple((before + 1, stop) for before, stop in gaps if before + 1 < stop)


def prepare(settings: EngineConfig | Mapping[str, Any]) -> ServedModel:
    """Finds the model and checks the settings. Raises one ConfigError with every problem."""
    values = msgspec.structs.asdict(settings) if isinstance(settings, EngineConfig) else settings
    if not isinstance(values, Mapping):
        raise ConfigError(f"expected an EngineConfig, got a {type(settings).__name__}")
    good, bad = check_fields(EngineConfig, values, "setting")
    problems = [problem.message for problem in bad]

    def attempt(step: Callable[..., T], *args: Any) -> T | None:
        try:
            return step(*args)
        except ConfigError as error:
            problems.append(str(error))
            return None

    if "model" not in good:
        raise ConfigError.listing(problems or ["no model is given"])
    # A bad setting takes its default here, so that the other settings still get checked.
    config = EngineConfig(**good)
    if config.executor is ExecutorKind.INLINE and config.tensor_parallel_size > 1:
        problems.append(
            "the inline executor runs one rank; tensor_parallel_size needs executor ray"
        )
    if config.executor is ExecutorKind.INLINE and config.data_parallel_size > 1:
        problems.append("the inline executor runs one rank; data_parallel_size needs executor ray")
    problems += unknown_parsers(config)
    for path in filter(None, [*config.logits_processors, config.sampler]):
        attempt(extensions.load, path)
    speculation = attempt(
        SpeculativeConfig.parse, config.speculative_config, config.num_speculative_tokens
    )
    if speculation:
        drafts = speculation.num_speculative_tokens
        config = msgspec.structs.replace(config, num_speculative_tokens=drafts)
    files = attempt(ModelFiles, config.model, config)
    if files:
        problems += _conflicts(config, files.spec)
        config = attempt(loras.settled, config, files.spec) or config
        if config.device is Device.CPU:
            attempt(resolve_dtype, config, files.spec, torch.device("cpu"))
        tokenizer = attempt(files.load_tokenizer, config.tokenizer)
        template = config.chat_template, config.default_chat_template_kwargs
        tokenizer = attempt(overrides.with_chat_template, tokenizer, *template)
        own, vocab = files.generation_config, files.spec.vocab_size
        given = attempt(given_generation_config, config, own, vocab) or {}
        generation = (own if config.generation_config == "auto" else {}) | given
        eos = {*files.eos_token_ids, *(attempt(given_eos_ids, config, given, vocab) or ())}
        diffusion = attempt(DiffusionConfig.parse, config, files.spec, generation)
    if problems or not files or not speculation:
        raise ConfigError.listing(problems)

    if config.trust_remote_code:
        logger.warning("trust_remote_code changes nothing: code in a checkpoint is never run")
    checkpoint, revision = files.fetch_weights()
    kv_cache = cache_scheme(
        config.kv_cache_dtype, files.schemes, files.spec, (checkpoint, revision)
    )
    setup = WorkerSetup(
        config=config,
        spec=files.spec,
        checkpoint=checkpoint,
        revision=revision,
        max_model_len=config.max_model_len or files.spec.max_positions,
        undrawable_ids=tokenizer.missing_ids(files.spec.vocab_size) if tokenizer else [],
        kv_cache=kv_cache,
        quantization=files.quantization,
        diffusion=diffusion,
    )
    draft = find_draft(speculation, setup, files.schemes, tokenizer)
    setup = msgspec.structs.replace(setup, draft=draft)
    eos.update(tokenizer.eos_token_ids if tokenizer else ())
    eos = {token for token in eos if 0 <= token < vocab}
    schemes = files.schemes
    asks_for_activations = bool(files.quantization or (schemes and schemes.quantises_activations))
    rounds = asks_for_activations and config.quantize_activations
    turned_off = {
        "activations": asks_for_activations and not rounds,
        "the KV cache": schemes and schemes.kv_cache and not kv_cache.scaling,
    }
    left_out = tuple(part for part in turned_off if turned_off[part])
    return ServedModel(setup, tokenizer, frozenset(eos), generation, given, rounds, left_out)


def _conflicts(config: EngineConfig, spec: ModelSpec) -> list[str]:
    problems = []
    if config.tensor_parallel_size > spec.max_tensor_parallel_size:
        problems.append(
            f"tensor_parallel_size={config.tensor_parallel_size}: the model has only "
            f"{spec.max_tensor_parallel_size} query heads to split"
        )
    if (config.max_model_len or 0) > spec.max_positions:
        problems.append(
            f"max_model_len={config.max_model_len}: the model allows {spec.max_positions}"
        )
    if config.dtype is DType.FLOAT16 and FAMILIES[spec.family].overflows_float16:
        problems.append(f"dtype=float16: {spec.family} models overflow it, so use bfloat16")
    if config.enable_return_routed_experts and spec.routing is None:
        problems.append(f"enable_return_routed_experts: this {spec.family} model has no experts")
    for name in _ONLY_FOR_GENERATING if spec.score_head else ():
        if getattr(config, name):
            problems.append(f"{name}: this checkpoint has a score head, and draws no tokens")
    if reason := _why_no_context_parallelism(config, spec):
        size = config.decode_context_parallel_size
        problems.append(f"decode_context_parallel_size={size}: {reason}")
    return problems


def _why_no_context_parallelism(config: EngineConfig, spec: ModelSpec) -> str | None:
    size, ranks = config.decode_context_parallel_size, config.tensor_parallel_size
    if size > 1 and not spec.has_latent_cache:
        return (
            f"it splits the cache of latent attention, which {spec.family} models do not have; "
            "tensor_parallel_size splits their cache by heads"
        )
    if STRIPES % size:
        return f"it must divide {STRIPES}, the parts that attention is summed in, to keep the bits"
    if ranks % size:
        return f"it uses the tensor-parallel ranks, so it must divide tensor_parallel_size={ranks}"
    return None
