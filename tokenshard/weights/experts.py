"""Stacked expert tensors, seen as the separate matrices that the model names.

`experts.gate_up_proj` is [experts, 2 * width, hidden], gate first, and `experts.down_proj` is
[experts, hidden, width]. Expert 3's matrices are `experts.3.{gate,up,down}_proj.weight`.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from tokenshard.weights.stored import StoredTensor

_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


class Member(NamedTuple):
    """A matrix in a stack."""

    name: str
    expert: int
    rows: slice


def members(name: str, shape: tuple[int, ...]) -> list[Member]:
    """The matrices in a tensor of this name and shape, or none if it is no stack."""
    if not (match := _STACK.fullmatch(name)) or len(shape) != 3:
        return []
    parts, height = match[2].split("_"), shape[1]
    return [
        Member(
            f"{match[1]}.{expert}.{part}_proj.weight",
            expert,
            slice(height * index // len(parts), height * (index + 1) // len(parts)),
        )
        for expert in range(shape[0])
        for index, part in enumerate(parts)
    ]


def stacked_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The shapes of the stacks that can replace these tensors, which are in expert order."""
    stacks: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.down_proj\.weight", name):
            count, (hidden, width) = int(match[2]) + 1, shape
            stacks[f"{match[1]}.gate_up_proj"] = count, 2 * width, hidden
            stacks[f"{match[1]}.down_proj"] = count, hidden, width
    return stacks


def unstack(name: str, stored: StoredTensor) -> dict[str, StoredTensor]:
    """The matrices of a stack on disk, by name. Any other tensor stands for itself."""
    found = members(name, stored.shape)
    return {member.name: _StoredMember(stored, member) for member in found} or {name: stored}


class _StoredMember(StoredTensor):
    def __init__(self, stack: StoredTensor, member: Member) -> None:
        self._stack, self._expert = stack, member.expert
        self._rows = range(stack.shape[1])[member.rows]
        self.path, self.name = stack.path, stack.name
        self.shape = len(self._rows), stack.shape[2]

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        wanted, columns = (*part, slice(None), slice(None))[:2]
        rows, expert = self._rows[wanted], slice(self._expert, self._expert + 1)
        return self._stack[expert, slice(rows.start, rows.stop), columns][0]
