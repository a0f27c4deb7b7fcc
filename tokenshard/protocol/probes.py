"""A probe is code that the workers run on each tile of logits, for outputs of its own.

It is internal, and belongs to a whole engine. Its outputs join the records of traced rows.
"""

from typing import Any, Literal

import msgspec


class ProbeOutput(msgspec.Struct, frozen=True):
    name: str
    dtype: Literal["int32", "float32"]
    width: int | None = None  # None is one value a row


class ProbeSpec(msgspec.Struct, frozen=True):
    path: str  # `module:Class` of a `workers.readouts.Probe`
    outputs: tuple[ProbeOutput, ...]
    arguments: dict[str, Any] = {}
