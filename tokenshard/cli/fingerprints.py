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

from tokenshard.api.config import EngineConfig, Numerics
from tokenshard.api.fields import Affects, doc_of
from tokenshard.capture import files
from tokenshard.cli.request_files import Entry
from tokenshard.formats.requests import GenerateRequest

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine

_NAMED_APART = "return_sampling_mask", "logprobs_mode"  # These settings have their own digest.
_NUMERICS = (
    "device, dtype, quantization, kv_cache_dtype, quantize_activations, numerics "
    "or the release's arithmetic"
)


class Fingerprints:
    def __init__(self, engine: "Engine", weights: str, defaults: Mapping[str, Any]) -> None:
        """`weights` is the checkpoint's own fingerprint, and `defaults` apply to every line."""
        from tokenshard.capture import identity  # This imports torch.

        model, config = engine.model, engine.config
        self._name, self._defaults = model.name, defaults
        self._reasoning = {"reasoning_parser": _digest(config.reasoning_parser, 6)}
        max_new_tokens = model.generation_config.get("max_new_tokens")
        self._has_max_tokens = bool(defaults.get("max_tokens") or max_new_tokens)
        # A cache that is smaller than the context fails some requests that have no `max_tokens`.
        # A cache that is sized from free memory differs between any two runs, and is not compared.
        self._max_length = self._cache_length = model.setup.max_model_len
        if config.num_kv_blocks:
            self._cache_length = min(self._max_length, config.num_kv_blocks * config.block_size + 1)

        arithmetic = identity.of_numerics(engine)
        device = engine.workers[0].device.partition(":")[0]
        # What is neither quantised nor revised adds nothing, so the files of earlier releases keep
        # their digests.
        self._is_revised = arithmetic.revision > 1
        revised = [f"revision {arithmetic.revision}"] if self._is_revised else []
        on_load = model.setup.quantization and f"{model.setup.quantization} weights"
        quantised = filter(None, [arithmetic.kv_cache, arithmetic.rounds_activations, on_load])
        numerics = device, arithmetic.dtype, arithmetic.mode, *quantised, *revised
        extensions = [*config.logits_processors, config.sampler]
        stopping = sorted(model.eos_token_ids), max_new_tokens
        loras = {name: lora.digest for name, lora in engine.loras.loaded.items()}
        # The name of the adapter that every request gets is only its path, and may change.
        loras = {"" if name == config.lora else name: digest for name, digest in loras.items()}
        parts = {
            "the weights, config.json or an adapter": [weights, loras] if loras else weights,
            "the tokenizer or chat template": model.tokenizer and model.tokenizer.fingerprint(),
            "the EOS ids or max_new_tokens": stopping,
            _NUMERICS: numerics,
            "logits_processors, sampler or their code": [e and _source(e) for e in extensions],
            " or ".join(_NAMED_APART): [getattr(config, name) for name in _NAMED_APART],
            "max_logprobs, max_output_bytes or another engine setting": _other_settings(config),
        }
        self._digests = {name: _digest(value, 6) for name, value in parts.items()}

    def of(self, entry: Entry[Any]) -> str:
        return "-".join(self._parts(entry).values())

    def changes(self, entry: Entry[Any], stored: str) -> list[str]:
        """What differs between this run and the one that wrote the fingerprint `stored`."""
        pairs = zip(self._parts(entry).items(), stored.split("-"), strict=False)
        changed = [name for (name, digest), old in pairs if digest != old]
        if self._is_revised and not self.covers_settings(stored):
            changed.append("the release's arithmetic")  # Such a file is of revision 1.
        return changed

    @staticmethod
    def covers_settings(stored: str | None) -> bool:
        return "-" in (stored or "")

    def _parts(self, entry: Entry[Any]) -> dict[str, str]:
        bounded = self._has_max_tokens or entry.has_max_tokens
        lengths = self._max_length, self._max_length if bounded else self._cache_length
        asked = self._name, self._defaults, entry.text
        return {
            f"{entry.place}, the sampling flags or defaults, or the model's name": _digest(
                asked, 16
            ),
            "max_model_len or num_kv_blocks": _digest(lengths, 6),
            **self._digests,
            # This comes last, and only where it matters, since release 0.1.0 did not write it.
            **(self._reasoning if self._has_reply_grammar(entry.request) else {}),
        }

    def _has_reply_grammar(self, request: object) -> bool:
        if not (isinstance(request, GenerateRequest) and request.messages):
            return False
        params = {**self._defaults, **(request.sampling_params or {})}
        return bool(request.tools or params.get("structured_outputs"))


def _other_settings(config: EngineConfig) -> dict[str, Any]:
    """Settings at their defaults are left out, so that a later release can add settings."""
    compared = {Affects.RESULTS}
    if config.numerics is not Numerics.EXACT:
        compared.add(Affects.FAST_RESULTS)
    return {
        field.name: msgspec.to_builtins(value)
        for field in msgspec.structs.fields(config)
        if doc_of(field).affects in compared
        and field.name not in _NAMED_APART
        and (value := getattr(config, field.name)) != field.default
    }


def _source(extension: str) -> tuple[str, str | None]:
    """An extension's name and the checksum of its module, which start-up has imported."""
    path = Path(getattr(sys.modules[extension.partition(":")[0]], "__file__", None) or "")
    return extension, files.sha256(path) if path.is_file() else None


def _digest(value: Any, digits: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]
