"""Settles the KV cache's scheme, from `kv_cache_dtype` and from what a checkpoint holds."""

from collections.abc import Callable
from typing import Any

from tokenshard.api.config import KVCacheDType
from tokenshard.api.errors import ConfigError
from tokenshard.models import model_names
from tokenshard.protocol.kv_cache import CacheScheme, Scaling
from tokenshard.protocol.model import ModelSpec
from tokenshard.weights.cache_scales import BIASES, BOTH, KEY, SCALES, VALUE, is_one_of
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.dummy import DUMMY
from tokenshard.weights.mapper import WeightsMapper
from tokenshard.weights.schemes import Schemes

_PER_TOKEN = CacheScheme(KVCacheDType.FP8, Scaling.PER_TOKEN)
# What compressed-tensors takes a missing key to mean. ModelOpt writes the same keys.
_DEFAULTS = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": None}
_REMEDY = "set kv_cache_dtype to unquantized, or to fp8 for a scale for each token and head"


def check_declared(setting: KVCacheDType, schemes: Schemes | None, model: str) -> None:
    """Refuses to follow a config that asks for a cache which the engine does not have."""
    declared = schemes and schemes.kv_cache
    if (
        setting is KVCacheDType.AUTO
        and declared
        and not (_is_static(declared) or _by_token(declared))
    ):
        if isinstance(declared, dict):
            declared = {key: declared[key] for key in _DEFAULTS if key in declared}
        raise ConfigError(
            f"the kv_cache_scheme of {model} is {declared}, but a quantised cache must be "
            f"symmetric FP8, with scales by tensor, head or token; {_REMEDY}"
        )


def cache_scheme(
    setting: KVCacheDType,
    schemes: Schemes | None,
    spec: ModelSpec,
    source: tuple[str, str | None],
    names: Callable[[ModelSpec, tuple[str, ...]], WeightsMapper] = model_names,
) -> CacheScheme:
    """`source` is a checkpoint and its revision, and `names` picks the tensors that will run."""
    check_declared(setting, schemes, source[0])
    declared, follows = schemes and schemes.kv_cache, setting is KVCacheDType.AUTO
    if follows and not declared:
        return CacheScheme()
    if not follows and setting not in (KVCacheDType.FP8, KVCacheDType.FP8_E4M3):
        return CacheScheme(setting)
    if declared and not _is_static(declared):
        return _PER_TOKEN  # Any scales in the checkpoint were found for another format.

    if source[0] == DUMMY:  # The update that brings the real weights will bring their scales.
        stored = {KEY: KEY, VALUE: VALUE} if declared else {}
    else:
        with open_checkpoint(*source, names(spec, SCALES + BIASES)) as checkpoint:
            stored = {
                name.rpartition(".")[2]: given
                for name, given in checkpoint.stored_names().items()
                if is_one_of(name, SCALES + BIASES)
            }
    if biases := [stored[kind] for kind in BIASES if kind in stored]:
        if not follows:
            return _PER_TOKEN
        raise ConfigError(
            f"{source[0]} shifts its KV cache before rounding it, by {' and '.join(biases)} among "
            f"others, which is not supported; {_REMEDY}"
        )

    method = schemes.method if schemes else ""
    if not stored:
        # ModelOpt stores no scales for a plain cast to FP8, which is its default.
        is_cast = declared and method == "modelopt"
        return CacheScheme(KVCacheDType.FP8, Scaling.UNIT, SCALES) if is_cast else _PER_TOKEN
    key, value = (BOTH, BOTH) if stored.keys() == {BOTH} else (KEY, VALUE)
    # As in vLLM, a latent and its rotary part share the key's scale. Most exports calibrated the
    # value's scale on the expanded values, where it may be far too small for either.
    if spec.has_latent_cache:
        value = key
    return CacheScheme(KVCacheDType.FP8, Scaling.STORED, (key, value))


def _is_static(declared: Any) -> bool:
    if isinstance(declared, str):  # ModelOpt's algorithm, or AutoFP8's word
        return declared.lower() in ("fp8", "static")
    return _is_fp8(declared, False, (None, "tensor", "attn_head"))


def _by_token(declared: Any) -> bool:
    """A dynamic scale for a whole tensor would depend on the batch, so each token gets its own."""
    return _is_fp8(declared, True, (None, "tensor", "token"))


def _is_fp8(declared: Any, dynamic: bool, strategies: tuple[str | None, ...]) -> bool:
    if not isinstance(declared, dict) or declared.get("group_size"):
        return False
    *kind, strategy = (declared.get(key, default) for key, default in _DEFAULTS.items())
    return kind == ["float", 8, True, dynamic] and strategy in strategies
