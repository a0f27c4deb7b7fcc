"""How a model's keys and values are stored, as start-up settles it for the life of the engine."""

import enum

import msgspec

from tokenshard.api.config import KVCacheDType


class Scaling(enum.StrEnum):
    """Where the scales of an FP8 cache come from. Captures and fingerprints hold these words."""

    PER_TOKEN = "scaled per token"
    STORED = "with the checkpoint's scales"
    UNIT = "with scales of 1"


class CacheScheme(msgspec.Struct, frozen=True):
    dtype: KVCacheDType = KVCacheDType.UNQUANTIZED  # never AUTO or FP8_E4M3
    scaling: Scaling | None = None  # None unless the cache is FP8
    # For static scales, each attention layer's tensors that hold those of keys and of values.
    scale_names: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype} {self.scaling}" if self.scaling else self.dtype.value
