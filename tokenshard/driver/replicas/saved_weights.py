"""Where the weights being served can be found again, if the ranks lose them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class CheckpointFiles:
    """A folder, or a commit on the hub, as it was when the ranks read it."""

    checkpoint: str
    revision: str | None
    file_stats: list[tuple[Any, ...]]

    @classmethod
    def of(cls, checkpoint: str, revision: str | None = None) -> Self:
        stats = []
        for path in () if revision else sorted(Path(checkpoint).glob("*.safetensors*")):
            try:
                stat = path.stat()
            except OSError:  # a trainer may be replacing it right now
                continue
            stats.append((path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return cls(checkpoint, revision, stats)

    @property
    def unchanged(self) -> bool:
        return self == self.of(self.checkpoint, self.revision)


@dataclass(frozen=True)
class SavedAdapter:
    config: Mapping[str, Any]
    backups: Mapping[str, Any]


@dataclass(frozen=True)
class SavedWeights:
    """Two copies of the weights. Each has every tensor, and either may be absent or get lost."""

    files: CheckpointFiles | None = None
    # The backup that holds each tensor. Every update makes some, as a trainer deletes its folders.
    backups: Mapping[str, Any] = field(default_factory=dict)
    drafter: Mapping[str, Any] = field(default_factory=dict)  # the backups of a model drafter
    adapters: Mapping[str, SavedAdapter] = field(default_factory=dict)  # by digest

    def usable_files(self) -> CheckpointFiles | None:
        return self.files if self.files and self.files.unchanged else None
