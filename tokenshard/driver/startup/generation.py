"""What the operator's settings add to a checkpoint's generation config and to its EOS ids."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import check_fields
from tokenshard.driver.defaults import SAMPLING_DEFAULTS, sampling_defaults
from tokenshard.protocol.diffusion import DenoisingOptions
from tokenshard.utils import shown
from tokenshard.weights.folder import read_json

_KEYS = *SAMPLING_DEFAULTS, "max_new_tokens", "eos_token_id", "do_sample"
# A folder's file may hold these too: a diffusion model's keys, and those that change no token.
_OTHER_FILE_KEYS = (
    *("max_denoising_steps", "sampler_config", *DenoisingOptions.__struct_fields__),
    *("_from_model_config", "transformers_version", "bos_token_id", "pad_token_id"),
    *("use_cache", "cache_implementation", "return_dict_in_generate"),
)
# transformers writes these as 1 when they ask for nothing, and its other keys as 0 or false.
_OFF_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p"),
    *("encoder_repetition_penalty", "guidance_scale"),
)


def given_generation_config(
    config: EngineConfig, own: Mapping[str, Any], vocab_size: int
) -> dict[str, Any]:
    """The keys of `generation_config`'s folder, under those of `override_generation_config`.

    `own` is the checkpoint's generation_config.json, which the folder's may be a copy of.
    """
    stored: dict[str, Any] = {}
    if config.generation_config not in ("auto", "vllm"):
        path = Path(config.generation_config).expanduser() / "generation_config.json"
        stored = read_json(path)
        unknown = [
            key
            for key, value in stored.items()
            if key not in (*_KEYS, *_OTHER_FILE_KEYS)
            and value not in (None, [], own.get(key), 1 if key in _OFF_AT_ONE else 0)
        ]
        stored = _checked(stored, unknown, vocab_size, f"generation_config: in {path}")
    given = config.override_generation_config or {}
    unknown = [key for key in given if key not in _KEYS]
    return stored | _checked(given, unknown, vocab_size, "override_generation_config")


def given_eos_ids(config: EngineConfig, given: Mapping[str, Any], vocab_size: int) -> list[int]:
    """The ids in `given_generation_config` and in `hf_overrides`, which add to the checkpoint's."""
    overrides = config.hf_overrides or {}
    inner = overrides.get("text_config")
    sources = given, overrides, inner if isinstance(inner, Mapping) else {}
    if problems := [problem for keys in sources for problem in _bad_eos_ids(keys, vocab_size)]:
        raise ConfigError(f"hf_overrides: {problems[0]}")
    return [token for keys in sources for token in _eos_ids(keys)]


def _checked(
    keys: Mapping[str, Any], unknown: list[str], vocab_size: int, source: str
) -> dict[str, Any]:
    problems = [f"{key!r} is not one of {', '.join(_KEYS)}" for key in unknown]
    params = sampling_defaults(keys) | {"max_tokens": keys.get("max_new_tokens")}
    problems += [bad.message for bad in check_fields(SamplingParams, params, "key")[1]]
    if problems := problems + _bad_eos_ids(keys, vocab_size):
        raise ConfigError(f"{source}: {'; '.join(problems)}")
    return {**keys, "temperature": 0.0} if keys.get("do_sample") is False else dict(keys)


def _eos_ids(keys: Mapping[str, Any]) -> list[Any]:
    if (value := keys.get("eos_token_id")) is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _bad_eos_ids(keys: Mapping[str, Any], vocab_size: int) -> list[str]:
    return [
        f"eos_token_id holds {shown(token)}, which is not an id from 0 to {vocab_size - 1}"
        for token in _eos_ids(keys)
        if type(token) is not int or not 0 <= token < vocab_size
    ]
