"""What an engine has done since it started, and what it holds now."""

from collections.abc import Iterable

import msgspec


class EngineStats(msgspec.Struct, kw_only=True):
    steps: int = 0
    prefill_tokens: int = 0  # run through the model, including again after a preemption
    cached_tokens: int = 0  # found in the prefix cache, or shared with an identical prompt
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0

    running: int = 0  # sequences
    waiting: int = 0
    kv_blocks: int = 0
    kv_blocks_in_use: int = 0

    @property
    def acceptance_rate(self) -> float | None:
        """The share of drafted tokens that were kept; None before any was drafted."""
        return self.accepted_draft_tokens / self.draft_tokens if self.draft_tokens else None


class ReplicaStatus(msgspec.Struct, kw_only=True):
    replica: int
    problem: str | None  # why it takes no requests
    stats: EngineStats


def total(parts: Iterable[EngineStats]) -> EngineStats:
    listed, names = list(parts), EngineStats.__struct_fields__
    return EngineStats(**{name: sum(getattr(part, name) for part in listed) for name in names})


def counters(stats: EngineStats) -> EngineStats:
    """What has been done, without what is held now."""
    return msgspec.structs.replace(stats, running=0, waiting=0, kv_blocks=0, kv_blocks_in_use=0)
