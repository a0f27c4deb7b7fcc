"""What a rank's actor and the driver tell each other, apart from steps."""

import enum

import msgspec

from tokenshard.protocol.setup import WorkerInfo


class Location(msgspec.Struct, frozen=True, kw_only=True):
    node_id: str
    host: str
    pid: int
    device: str  # "cpu" or "cuda:N"
    cores: int  # that the node has for all of its ranks


class CoreShare(msgspec.Struct, frozen=True, kw_only=True):
    threads: int
    index: int  # among the ranks that its replica has on the node
    ranks: int


class Ready(msgspec.Struct, frozen=True, kw_only=True):
    info: WorkerInfo
    runs_ahead: bool


class FaultKind(enum.Enum):
    CONFIG = "config"  # the user's mistake, to be passed on as it is
    OWN = "own"
    COLLECTIVE = "collective"  # most likely the effect of another rank's failure


class Fault(msgspec.Struct, frozen=True, kw_only=True):
    kind: FaultKind
    message: str
    traceback: str


class RankStatus(msgspec.Struct, frozen=True, kw_only=True):
    """A rank's progress, read from outside its step thread."""

    collectives: int  # entered so far
    stack: list[str]  # of its busy thread, innermost frame last; empty when it is idle
    fault: Fault | None
