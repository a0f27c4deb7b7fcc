"""What the driver and the workers exchange about weights."""

import enum
from typing import Annotated

import msgspec
import numpy as np

WEIGHT_DTYPES = "float32", "float16", "bfloat16"


class Memory(enum.StrEnum):
    """What a sleeping engine has released."""

    WEIGHTS = "weights"
    KV_CACHE = "kv_cache"


class HostTensor(msgspec.Struct, frozen=True):
    """A tensor as NumPy holds it, which Ray passes between processes without a copy."""

    name: str
    dtype: str
    data: np.ndarray  # int16 for a 16-bit dtype


class TransferInit(msgspec.Struct, frozen=True, kw_only=True):
    """Where a trainer's `WeightSender` waits. The trainer is rank 0 of `world_size`."""

    master_address: str
    master_port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    world_size: int
    rank_offset: int = 1  # vLLM's clients send it, but receivers are numbered as they come


class TransferContents(msgspec.Struct, frozen=True, kw_only=True):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class WeightBroadcast(msgspec.Struct, frozen=True, kw_only=True):
    """A broadcast under way: what `WeightSender.send` returns and `update_weights` takes."""

    init_info: TransferInit
    update_info: TransferContents
