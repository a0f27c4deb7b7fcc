"""A stored reply's fingerprint: digests of everything that decided it, for `--resume` to compare.

The digests are joined by dashes, so that a refusal can say which of them differs. Release 0.1.0
wrote only the first, which must therefore stay as it is.
"""

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tokenshard.api.config import Numerics
from tokenshard.capture import files
from tokenshard.cli.request_files import Entry
from tokenshard.formats.requests import GenerateRequest

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine

# Every setting that is not listed below counts as changing the replies, so a new one is safe.
_NEUTRAL = {
    *("executor", "trust_remote_code", "gpu_memory_utilization", "profile", "max_restarts"),
    *("enable_auto_tool_choice", "reasoning_parser"),
    *("startup_timeout", "placement_timeout", "step_timeout", "download_dir", "quantization"),
}
_NEUTRAL_IF_EXACT = {
    *("tensor_parallel_size", "enforce_eager", "enable_batch_sharded_sampling", "block_size"),
    *("max_num_seqs", "max_num_batched_tokens", "async_scheduling", "enable_prefix_caching"),
    *("num_speculative_tokens", "speculative_config", "data_parallel_size"),
    "decode_context_parallel_size",
}
# What these resolve to is compared, since a moved folder or a spelled-out default changes nothing.
_RESOLVED = {
    *("model", "served_model_name", "tokenizer", "device", "dtype", "numerics"),
    *("logits_processors", "sampler", "max_model_len", "num_kv_blocks"),
    *("revision", "load_format", "hf_overrides", "chat_template"),
}


class Fingerprints:
    def __init__(self, engine: "Engine", weights: str, defaults: Mapping[str, Any]) -> None:
        """`weights` is the checkpoint's own fingerprint, and `defaults` are the sampling flags."""
        from tokenshard.capture import identity  # This imports torch.

        model, config = engine.model, engine.config
        self._name, self._defaults = model.name, defaults
        max_new_tokens = model.generation_config.get("max_new_tokens")
        self._has_max_tokens = bool(defaults.get("max_tokens") or max_new_tokens)
        # A cache that is smaller than the context ends the requests that have no `max_tokens`.
        # One that is sized from free memory differs between any two runs, and is not compared.
        self._max_length = self._cache_length = model.setup.max_model_len
        if config.num_kv_blocks:
            self._cache_length = min(self._max_length, config.num_kv_blocks * config.block_size + 1)

        arithmetic = identity.of_numerics(engine)
        device = engine.workers[0].device.partition(":")[0]
        extensions = [*config.logits_processors, config.sampler]
        stopping = sorted(model.eos_token_ids), max_new_tokens
        parts = {
            "the weights or config.json": weights,
            "the tokenizer or chat template": model.tokenizer and model.tokenizer.fingerprint(),
            "the EOS ids or max_new_tokens": stopping,
            "device, dtype or numerics": (device, arithmetic.dtype, arithmetic.mode),
            "logits_processors, sampler or their code": [e and _source(e) for e in extensions],
            "return_sampling_mask or logprobs_mode": (
                config.return_sampling_mask,
                config.logprobs_mode,
            ),
            "max_logprobs, max_output_bytes or another engine setting": _other_settings(engine),
        }
        self._digests = {name: _digest(value, 6) for name, value in parts.items()}

    def of(self, entry: Entry) -> str:
        return "-".join(self._parts(entry).values())

    def changes(self, entry: Entry, stored: str) -> list[str]:
        """What differs between this run and the one that wrote `stored`, as far as that tells."""
        pairs = zip(self._parts(entry).items(), stored.split("-"), strict=False)
        return [name for (name, digest), old in pairs if digest != old]

    @staticmethod
    def covers_settings(stored: str | None) -> bool:
        return "-" in (stored or "")

    def _parts(self, entry: Entry) -> dict[str, str]:
        own = entry.request.sampling_params if isinstance(entry.request, GenerateRequest) else None
        bounded = self._has_max_tokens or (own or {}).get("max_tokens")
        lengths = self._max_length, self._max_length if bounded else self._cache_length
        asked = self._name, self._defaults, entry.text
        return {
            f"{entry.place}, the sampling flags or the model's name": _digest(asked, 16),
            "max_model_len or num_kv_blocks": _digest(lengths, 6),
            **self._digests,
        }


def _other_settings(engine: "Engine") -> dict[str, Any]:
    """Those at their defaults are left out, so that a later release can add settings."""
    config = engine.config
    skipped = _NEUTRAL | _RESOLVED | {"return_sampling_mask", "logprobs_mode"}
    if config.numerics is Numerics.EXACT:
        skipped |= _NEUTRAL_IF_EXACT
    return {
        field.name: msgspec.to_builtins(value)
        for field in msgspec.structs.fields(config)
        if field.name not in skipped and (value := getattr(config, field.name)) != field.default
    }


def _source(extension: str) -> tuple[str, str | None]:
    """An extension's name and the checksum of its module, which start-up has imported."""
    path = Path(getattr(sys.modules[extension.partition(":")[0]], "__file__", None) or "")
    return extension, files.sha256(path) if path.is_file() else None


def _digest(value: Any, digits: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]
