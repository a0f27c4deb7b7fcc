"""What the driver and a worker tell each other at start-up."""

import msgspec

from tokenshard.schema.config import EngineConfig
from tokenshard.schema.model import ModelSpec
from tokenshard.schema.probes import ReferenceHead


class WorkerSetup(msgspec.Struct, frozen=True, kw_only=True):
    config: EngineConfig
    spec: ModelSpec
    checkpoint: (
        str | None
    )  # an absolute folder; a hub name, with `revision`; or None for no weights
    revision: str | None  # the hub commit that the driver saw, so that every node loads the same
    max_model_len: int
    undrawable_ids: list[int]  # the head has them and the tokenizer does not
    reference: ReferenceHead | None = None


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    node: str
    pid: int
    device: str  # "cpu" or "cuda:N"
    platform: str  # GPU architecture or CPU instruction set: bits are the same within one
    max_kv_blocks: int  # as many as this rank has memory for
