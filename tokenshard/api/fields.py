"""What a setting or a sampling parameter declares about itself, beside its type and default."""

import enum
import typing
from dataclasses import dataclass
from typing import Any

import msgspec


class Heading(enum.StrEnum):
    """The sections of `--help`, in order. A command takes its flags by these sections."""

    SERVER = "Server"
    SAMPLING = "Sampling"
    CONSTRAINTS = "Penalties and constraints"
    LENGTH = "Length and stopping"
    OUTPUTS = "Outputs"
    TRACES = "Forced outputs"
    MODEL = "Model"
    DEVICES = "Devices and parallelism"
    SCHEDULING = "Scheduling and memory"
    SPECULATION = "Speculation"
    LORA = "LoRA adapters"
    CHAT = "Chat"
    EXTENSIONS = "Extensions"
    LIMITS = "Limits"
    FAILURES = "Failures"
    LOGS = "Logs"


class Affects(enum.Enum):
    """Whether an engine setting can change a result, so that `--resume` must compare it."""

    RESULTS = enum.auto()
    FAST_RESULTS = enum.auto()  # It can change a result only if numerics are not exact.
    # It can change a result through what it resolves to, such as the weights in a folder.
    # `Fingerprints` must compare that, so that a moved folder or a spelled-out default is allowed.
    RESOLVED = enum.auto()
    NOTHING = enum.auto()


@dataclass(frozen=True)
class FieldDoc:
    summary: str
    heading: Heading | None  # None keeps a field that has no effect out of `--help`.
    affects: Affects


def doc(
    summary: str, heading: Heading | None, affects: Affects = Affects.RESULTS, **limits: Any
) -> msgspec.Meta:
    """The annotation of a field. `limits` are its range, in msgspec's words."""
    return msgspec.Meta(extra={"doc": FieldDoc(summary, heading, affects)}, **limits)


def doc_of(field: msgspec.structs.FieldInfo) -> FieldDoc:
    return typing.get_args(field.type)[-1].extra["doc"]
