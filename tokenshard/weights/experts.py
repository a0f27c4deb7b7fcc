"""Stacked expert tensors, seen as the separate matrices that the model names.

`experts.gate_up_proj` is [experts, 2 * width, hidden], gate first, and `experts.down_proj` is
[experts, hidden, width]. Expert 3's matrices are `experts.3.{gate,up,down}_proj.weight`.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from tokenshard.weights.formats import SUFFIXES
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
    """Each expert's share of a stack on disk, or of its scales, under the names of its matrices.

    Any other tensor stands for itself.
    """
    match = _STACK.match(name)
    suffix = re.sub(r"^[._]weight", "", name[match.end() :]) if match else None
    if not match or suffix not in SUFFIXES or (not suffix and len(stored.shape) != 3):
        return {name: stored}
    parts, experts = match[2].split("_"), stored.shape[0] if stored.shape else 1
    return {
        f"{match[1]}.{expert}.{part}_proj.weight{suffix}": _Share(stored, expert, index, len(parts))
        for expert in range(experts)
        for index, part in enumerate(parts)
    }


def place_in_stack(
    tensors: Collection[StoredTensor], shape: tuple[int, ...], part: tuple[slice, ...]
) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """The shape of the stored matrix that holds a weight, and where the weight's `part` is in it.

    An expert's gate and up matrices are one in a stack, and a block's scale may serve rows of both.
    """
    shares = [tensor for tensor in tensors if isinstance(tensor, _Share)]
    if not shares:
        return shape, part
    if len(shares) < len(tensors) or len({share.stack.shape[:1] for share in shares}) > 1:
        found = ", ".join(f"{share.name} {list(share.stack.shape)}" for share in shares)
        raise ValueError(f"is in a stack whose scales are not stacked by expert too: {found}")
    wanted, columns = (*part, slice(None), slice(None))[:2]
    height, share = shape[0], shares[0]
    rows = range(share.index * height, (share.index + 1) * height)[wanted]
    return (share.matrices * height, shape[1]), (slice(rows.start, rows.stop), columns)


class _Share(StoredTensor):
    """An expert's entry in a stack. It holds `matrices` weights, and `index` says which one."""

    def __init__(self, stack: StoredTensor, expert: int, index: int, matrices: int) -> None:
        self.stack, self._expert, self.index, self.matrices = stack, expert, index, matrices
        self.path, self.name, self.shape = stack.path, stack.name, stack.shape[1:]

    def __getitem__(self, part: tuple[slice, ...]) -> Tensor:
        return self.stack[slice(self._expert, self._expert + 1), *part][0]
