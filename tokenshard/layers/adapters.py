"""Where LoRA adapters add to a layer's products, and which of an adapter's weights they add."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenshard.kernels.interface import Routes
from tokenshard.kernels.lora import Factors, LowRankShape, Product
from tokenshard.weights.parameters import TensorSlice
from tokenshard.weights.peft import Adapter, Shapes, stack_name


@dataclass(frozen=True, eq=False)
class Site:
    """A product on this rank that an adapter may add to."""

    shape: LowRankShape
    weights: Shapes  # those that it reads of an adapter, whole
    factors: Callable[[Adapter], list[Factors | None]]  # for `LowRank.fill`, differentiably


class Adapters(Protocol):
    """Holds adapters' weights: an engine's slots, or the parameters of a trainer's model."""

    def attach(self, site: Site) -> None:
        """Called once for each site, as the model is built."""

    def select(self, sequences: Tensor) -> None:
        """The products that follow have a row for each of these `Batch.slots`."""

    def adapts(self, site: Site) -> bool:
        """Whether a row may have a term here. If not, the layer runs as it would without any."""

    def add(self, site: Site, y: Tensor, x: Tensor, routes: Routes | None) -> Tensor:
        """What `kernels.lora.LowRank` returns for the rows' adapters."""


class Term:
    """What the rows' adapters add to one product."""

    def __init__(self, adapters: Adapters | None, site: Site) -> None:
        self._adapters, self.site = adapters, site
        if adapters:
            adapters.attach(site)

    @property
    def is_active(self) -> bool:
        return self._adapters is not None and self._adapters.adapts(self.site)

    def add_to(self, y: Tensor, x: Tensor, routes: Routes | None = None) -> Tensor:
        """`y` is the product of `x`, and is consumed."""
        if self._adapters and self.is_active:
            return self._adapters.add(self.site, y, x, routes)
        return y


def adaptable(sites: Iterable[Site]) -> Shapes:
    """The weights that an adapter of a model with these sites may have."""
    return {name: shape for site in sites for name, shape in site.weights.items()}


def sliced_site(
    slices: Sequence[TensorSlice], product: Product = Product.LINEAR, matrices: int = 1
) -> Site:
    """The site of a product whose weight is these slices, joined by rows.

    Adjacent slices of one tensor make one part, since they share its A.
    """
    parts = [list(run) for _, run in itertools.groupby(slices, lambda each: each.name)]
    inputs = slices[0].slices[1]

    def cut(part: list[TensorSlice], whole: Factors | None) -> Factors | None:
        if whole is None:
            return None
        rows = [whole.b[:, each.slices[0]] for each in part]
        b = torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]
        return Factors(whole.a[:, :, inputs], b, whole.scale)

    widths = tuple(sum(len(each.ranges[0]) for each in part) for part in parts)
    return Site(
        LowRankShape(product, len(slices[0].ranges[1]), widths, matrices),
        {each.name: (matrices, each.shape[0], each.shape[1]) for each in slices},
        lambda adapter: [cut(part, adapter.get(part[0].name)) for part in parts],
    )


def experts_site(slices: Sequence[TensorSlice], product: Product, experts: int) -> Site:
    """The site of a stack, which has the same slices of one expert after another."""
    first = slices[: len(slices) // experts]
    return sliced_site([s._replace(name=stack_name(s.name)) for s in first], product, experts)


def absorbed_sites(
    part: TensorSlice, key_dim: int, value_dim: int, rotary_dim: int
) -> tuple[Site, Site]:
    """The sites of `kv_b_proj` in absorbed attention: its products with queries and with latents.

    Queries meet the key half transposed, so there A and B swap roles. Their rotated columns pass
    through that product, which rows and columns of zeros leave alone.
    """
    heads, latent = len(part.ranges[0]) // (key_dim + value_dim), part.shape[1]

    def halves(adapter: Adapter) -> tuple[Factors | None, Factors | None]:
        if (whole := adapter.get(part.name)) is None:
            return None, None
        by_head = whole.b[0, part.slices[0]].unflatten(0, (heads, key_dim + value_dim))
        (keys, values), a = (
            by_head.split([key_dim, value_dim], dim=1),
            whole.a.expand(heads, -1, -1),
        )
        transposed = pad(keys.mT, (0, rotary_dim)), pad(a, (0, rotary_dim)).mT
        return Factors(*transposed, whole.scale), Factors(a, values, whole.scale)

    weights = {part.name: (1, part.shape[0], latent)}
    queries = LowRankShape(Product.HEADS, key_dim + rotary_dim, (latent + rotary_dim,), heads)
    latents = LowRankShape(Product.HEADS, latent, (value_dim,), heads)
    return (
        Site(queries, weights, lambda adapter: [halves(adapter)[0]]),
        Site(latents, weights, lambda adapter: [halves(adapter)[1]]),
    )
