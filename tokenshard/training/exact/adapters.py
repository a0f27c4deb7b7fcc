"""PEFT's live LoRA weights, which the engine's own operation applies. Nothing is merged."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenshard.kernels.interface import Kernels, Routes
from tokenshard.kernels.lora import Factors, LowRankShape, Product
from tokenshard.layers.adapters import Site, adaptable
from tokenshard.training.exact.autograd import replace_all, with_term
from tokenshard.training.exact.products import Products, without_weights
from tokenshard.training.exact.tensors import Place, TrainerTensors
from tokenshard.weights.peft import check_config, plain_config, read_adapter, tensors_by_weight


class ActiveAdapter(NamedTuple):
    config: Any  # PEFT's
    places: dict[str, Place]  # under the names that PEFT saves


def active_adapter(root: Any) -> ActiveAdapter | None:
    """The adapter that PEFT would apply to a transformers model now, if any."""
    places: dict[str, Place] = {}
    active: set[str] = set()
    for config in getattr(root, "peft_config", {}).values():
        if config.peft_type != "LORA":
            check_config(config)  # Its layers are not LoRA's, so the loop would pass them over.
    for path, layer in root.named_modules():
        if not hasattr(layer, "lora_A") or layer.disable_adapters:
            continue
        _check_layer(path, layer, root.peft_config)
        active.update(layer.active_adapters)
        for name, half in itertools.product(layer.active_adapters, "AB"):
            key = f"base_model.model.{path}.lora_"
            if name in (linears := getattr(layer, f"lora_{half}")):
                places[f"{key}{half}.weight"] = linears[name], "weight"
            if name in (tables := getattr(layer, f"lora_embedding_{half}")):
                places[f"{key}embedding_{half}"] = tables, name
    if len(active) > 1:
        raise ValueError(
            f"a request has one adapter, but {' and '.join(sorted(active))} are active"
        )
    return ActiveAdapter(root.peft_config[active.pop()], places) if active else None


def _check_layer(path: str, layer: Any, configs: Mapping[str, Any]) -> None:
    """Refuses what PEFT would apply from a layer's own state, which no engine is sent."""
    if layer.merged:
        raise ValueError(f"the adapter of {path} is merged; call unmerge_adapter() first")
    for name in layer.scaling.keys() & layer.active_adapters:
        rank = math.sqrt(layer.r[name]) if configs[name].use_rslora else layer.r[name]
        if not math.isclose(layer.scaling[name], layer.lora_alpha[name] / rank):
            raise ValueError(f"the adapter of {path} is rescaled, but only lora_alpha is applied")


def trained_beside_adapter(root: Any) -> str | None:
    """The name of a trainable parameter that belongs to no adapter, if there is one."""
    parameters = root.named_parameters()
    return next((n for n, p in parameters if p.requires_grad and ".lora_" not in n), None)


class LiveAdapters:
    """The `Adapters` of a trainer's layers, in which every row has the one active adapter."""

    def __init__(
        self,
        adapter: ActiveAdapter,
        tensors: TrainerTensors,
        plain: Kernels,
        dtype: torch.dtype,
        products: Products,
    ) -> None:
        self._adapter, self._tensors, self._products = adapter, tensors, products
        self._plain, self._dtype, self._config = plain, dtype, plain_config(adapter.config)
        self._sites: list[Site] = []
        self._names: dict[Site, list[str]] = {}  # of the tensors that each site reads

    def attach(self, site: Site) -> None:
        self._sites.append(site)

    def check(self) -> None:
        """Call this once the model is built. It refuses what an engine would not apply."""
        # FSDP holds the values in shards until their layer runs, so only shapes are read here.
        places, mapper = self._adapter.places, self._tensors.mapper
        blanks = {name: torch.zeros(()).expand(getattr(*at).shape) for name, at in places.items()}
        names = tensors_by_weight(self._config, blanks, mapper, adaptable(self._sites))
        for site in self._sites:
            self._names[site] = [name for weight in site.weights for name in names.get(weight, ())]

    def select(self, sequences: Tensor) -> None:
        pass

    def adapts(self, site: Site) -> bool:
        return bool(self._names[site])

    def add(self, site: Site, y: Tensor, x: Tensor, routes: Routes | None) -> Tensor:
        live = {name: self._tensors.read(self._adapter.places[name]) for name in self._names[site]}
        adapter = read_adapter(self._config, live, self._tensors.mapper, site.weights)
        shape, parts = site.shape, site.factors(adapter)
        if (outputs := self._products.outputs) is not None:
            shape = dataclasses.replace(shape, widths=(len(outputs),))
            parts = [part and part._replace(b=part.b[:, outputs]) for part in parts]

        rank = max(part.a.shape[1] for part in parts if part)
        low_rank = self._plain.prepare_low_rank(shape, 1, rank, self._dtype, y.device)
        low_rank.fill(0, replace_all(tuple(parts), Tensor, Tensor.detach))
        zeros = torch.zeros(len(x), dtype=torch.int64, device=y.device)
        chosen = routes and without_weights(routes)
        groups = self._plain.group_by_adapter(
            zeros, zeros.new_zeros(1).int(), 1, shape.matrices, chosen
        )
        value = low_rank(y.detach().clone(), x.detach().contiguous(), groups)
        return with_term(value, y, _term, shape, tuple(parts), x, routes)


def _term(
    shape: LowRankShape, parts: Sequence[Factors | None], x: Tensor, routes: Routes | None
) -> Tensor:
    """The formula of `kernels.lora.LowRank`."""
    rows, choices = len(x), routes.experts.shape[1] if routes else shape.matrices
    terms = []
    for part, width in zip(parts, shape.widths, strict=True):
        if part is None:
            terms.append(torch.zeros(rows, choices * width, device=x.device))
            continue
        a, b = part.a.float(), part.b.float() * part.scale
        if shape.product is Product.EMBEDDING:
            term = F.embedding(x, a[0].T) @ b[0].T
        elif routes is None:
            by_matrix = x.float().view(rows, choices, -1).transpose(0, 1)
            term = (by_matrix @ a.mT @ b.mT).transpose(0, 1)
        else:
            order, ends = routes.order.long(), routes.ends[:-1].tolist()
            inputs = (
                x[order // choices] if shape.choices_share_input else x.view(len(order), -1)[order]
            )
            by_expert = zip(inputs.float().tensor_split(ends), a.unbind(), b.unbind(), strict=True)
            term = torch.cat([own @ a.T @ b.T for own, a, b in by_expert])[order.argsort()]
            if shape.product is Product.EXPERTS_DOWN:
                term = (term.view(rows, choices, -1) * routes.weights[..., None]).sum(1)
        terms.append(term.reshape(rows, -1))
    return torch.cat(terms, dim=1) if len(terms) > 1 else terms[0]
