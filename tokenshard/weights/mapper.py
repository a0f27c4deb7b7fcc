"""Where each of a model's weights lies in the tensors of a checkpoint or of a trainer.

Layers ask for plain matrices [outputs, inputs], one for each projection and each expert. Outside,
these may be fused, reordered, stacked by expert or transposed. A family declares that as `View`s,
and loading, updates, adapters and exact training all follow them through `WeightsMapper`.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from tokenshard.weights.names import FIRST_EXPERT, Rename, as_first_expert, model_name
from tokenshard.weights.parameters import TensorSlice

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_STACK = re.compile(r".*\.experts\.[a-z_]+_proj")


class View(NamedTuple):
    """The layers whose names end in `layer` take their outputs from those that end in `source`.

    The source's outputs form `blocks` equal blocks, and the layer has those in `order`. That holds
    for its weight and its bias alike. A `layer` such as `experts.up_proj` stands for each expert's,
    and its source is a stack [experts, ...] with its biases in `{source}_bias`.
    """

    layer: str
    source: str
    order: Sequence[int] = range(1)
    blocks: int = 1
    transposed: bool = False  # The source's weight is [inputs, outputs].

    def rows(self, height: int) -> Sequence[int]:
        """The source's outputs, in the order of the layer's `height` outputs."""
        order, size = self.order, height // len(self.order)
        if size == 1:
            return order
        if isinstance(order, range) and order.step == 1:
            return range(order.start * size, order.stop * size)
        return tuple(block * size + row for block in order for row in range(size))


def fused(
    source: str, *parts: tuple[str, int], groups: int = 1, transposed: bool = False
) -> list[View]:
    """The views of a layer that holds several side by side, `groups` times over.

    A part is the name of a layer beside `source`, and its share of a group's outputs. Parts with
    one name are joined in order.
    """
    parent, width = source[: source.rfind(".") + 1], sum(share for _, share in parts)
    orders: dict[str, list[int]] = {}
    starts = itertools.accumulate((share for _, share in parts), initial=0)
    for (name, share), start in zip(parts, starts, strict=False):
        firsts = range(start, groups * width, width)
        orders.setdefault(name, []).extend(first + i for first in firsts for i in range(share))
    return [
        View(parent + name, source, _as_range(order), groups * width, transposed)
        for name, order in orders.items()
    ]


def reordered(layer: str, order: Sequence[int], heads: int = 1) -> View:
    """The view of a layer that has the outputs of each head in another order."""
    rows = tuple(head * len(order) + row for head in range(heads) for row in order)
    return View(layer, layer, rows, len(rows))


def _as_range(numbers: Sequence[int]) -> Sequence[int]:
    """Evenly spaced rows are a view of a tensor, and others are a copy."""
    step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
    evenly = range(numbers[0], numbers[-1] + 1, step)
    return evenly if list(evenly) == numbers else tuple(numbers)


STACKS = (
    *fused("experts.gate_up_proj", ("gate_proj", 1), ("up_proj", 1)),
    View("experts.down_proj", "experts.down_proj"),
)
"""How transformers holds experts in memory, unless a family declares views of its own for them."""


@dataclass(frozen=True)
class Location:
    """Where a `TensorSlice` lies in a tensor."""

    name: str
    shape: tuple[int, ...]  # of the tensor, or of each expert's entry in it, with outputs first
    rows: Sequence[int]  # the outputs that the slice has, in its order
    columns: tuple[slice, ...]  # of the axes after the outputs
    transposed: bool = False  # The tensor has its last two axes the other way round.
    expert: int | None = None  # the entry, if the tensor is a stack

    def of(self, tensor: Tensor) -> Tensor:
        """The slice, by views and indexing alone, so that gradients flow back to `tensor`."""
        tensor = tensor if self.expert is None else tensor[self.expert]
        return (tensor.mT if self.transposed else tensor)[:, *self.columns][_index(self.rows)]

    def rows_of(self, tensor: Tensor) -> Tensor:
        """The slice's rows of any tensor with a row for each output, such as an adapter's B."""
        return tensor[_index(self.rows)]


@dataclass(frozen=True)
class WeightsMapper:
    rename: Rename = model_name
    views: Sequence[View] = ()
    experts: int = 0  # in each stack
    _renamed: dict[str, str | None] = field(default_factory=dict, init=False, compare=False)

    def __call__(self, given: str) -> str | None:
        """A tensor's name as a `Location` has it, or None if it cannot change the result."""
        first, level = as_first_expert(given)
        if level != FIRST_EXPERT:
            with contextlib.suppress(ValueError):  # The refusal should name the tensor itself.
                if first not in self._renamed:
                    self._renamed[first] = self.rename(first)
                if (name := self._renamed[first]) is None or FIRST_EXPERT in name:
                    return name and name.replace(FIRST_EXPERT, level, 1)
        return self.rename(given)

    def locations(self, part: TensorSlice) -> Iterator[Location]:
        """Each place where the slice may be given. The first whose name and shape fit counts."""
        layer, _, kind = part.name.rpartition(".")
        height, *inputs = part.shape
        own, *columns = part.slices
        plain = Location(part.name, part.shape, part.ranges[0], tuple(columns))
        match = _EXPERT.fullmatch(layer)
        if match or kind not in ("weight", "bias"):
            yield plain
        if kind not in ("weight", "bias"):
            return

        def location(view: View, name: str, expert: int | None = None) -> Location:
            shape = height // len(view.order) * view.blocks, *inputs
            transposed = view.transposed and len(shape) == 2
            return Location(name, shape, view.rows(height)[own], plain.columns, transposed, expert)

        if not match:
            found = _sources(self.views, layer)
            yield from [location(view, f"{source}.{kind}") for view, source in found] or [plain]
            return
        stacked, suffix = f"{match[1]}.{match[3]}", "_bias" if kind == "bias" else ""
        found = _sources(self.views, stacked) or _sources(STACKS, stacked)
        yield from (location(view, stack + suffix, int(match[2])) for view, stack in found)

    def stored_shape(self, location: Location) -> tuple[int, ...]:
        """The shape of the whole tensor that a location lies in."""
        shape = location.shape[::-1] if location.transposed else location.shape
        return shape if location.expert is None else (self.experts, *shape)

    def locate(
        self, parts: Iterable[TensorSlice], shapes: Mapping[str, Sequence[int]]
    ) -> dict[TensorSlice, Location]:
        """Where each slice lies among tensors of these shapes, under the names that they have here.

        With the tensors of a transformers model, a slice is `location.of(tensors[location.name])`.
        Raises ValueError for a slice that none of them holds.
        """
        given = {(self.rename(name), tuple(shape)): name for name, shape in shapes.items()}
        located = {}
        for part in parts:
            options = list(self.locations(part))
            for location in options:
                if name := given.get((location.name, self.stored_shape(location))):
                    located[part] = replace(location, name=name)
                    break
            else:
                wanted = " or ".join(f"{o.name} {list(self.stored_shape(o))}" for o in options)
                raise ValueError(f"there is no tensor {wanted}")
        return located


PLAIN = WeightsMapper()
"""For a model whose tensors have the usual names."""


def is_stack(name: str) -> bool:
    """Whether this names a stack of all experts' matrices."""
    return bool(_STACK.fullmatch(name))


def _sources(views: Sequence[View], layer: str) -> list[tuple[View, str]]:
    matching = [view for view in views if layer.endswith(f".{view.layer}")]
    return [(view, layer.removesuffix(view.layer) + view.source) for view in matching]


def _index(rows: Sequence[int]) -> slice | list[int]:
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)
