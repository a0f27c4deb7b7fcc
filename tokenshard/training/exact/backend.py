"""The engine's `Kernels` under autograd."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenshard.kernels.interface import (
    Batch,
    HeadNorm,
    Heads,
    Kernels,
    KVCache,
    Routes,
    SigmoidRouter,
)
from tokenshard.kernels.latent import LatentCache
from tokenshard.training.exact import formulas
from tokenshard.training.exact.autograd import as_sum, replace_all, with_formula
from tokenshard.training.exact.products import Products

# These operations change no argument, and have a formula of the same name and arguments.
_BY_FORMULA = (
    formulas.activate,
    formulas.add_gated,
    formulas.causal_conv,
    formulas.gated_delta,
    formulas.head_squares,
    formulas.mamba2,
    formulas.mix_rows,
    formulas.multiply_heads,
    formulas.norm_and_rotate,
    formulas.rms_norm,
)


class _Unfinished(NamedTuple):
    """Stands for the partial softmaxes of `attend_latents`, until they are merged."""

    queries: Tensor
    scale: float
    selected: Tensor | None
    batch: Batch
    cache: LatentCache


class Differentiable(Products):
    """Serves one batch. An operation that is missing here fails, and never runs without autograd.

    Layers keep the empty tensor of each `Vector`, and `live` gives its present value.
    """

    def __init__(
        self, plain: Kernels, dtype: torch.dtype, live: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(plain, dtype, live)
        self.block_shapes, self.run_torch = plain.block_shapes, plain.run_torch
        self._router_logits: list[Tensor] = []
        # Gradients cannot pass through a cache, so attention gets a layer's keys from here too.
        self._cached: dict[int, Any] = {}
        for formula in _BY_FORMULA:
            kernel = getattr(plain, formula.__name__)
            setattr(self, formula.__name__, functools.partial(self._run, kernel, formula))

    def _run(self, kernel: Callable, formula: Callable, *args: Any, **options: Any) -> Tensor:
        args, options = replace_all((args, options), Tensor, self._live)
        return with_formula(kernel, formula, *args, **options)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return as_sum(self._plain.add(x.detach(), y.detach()), (1, x), (1, y))

    def add_rms_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        weight, bias = replace_all((weight, bias), Tensor, self._live)
        given = x, residual.clone(), weight, eps, scale, bias
        normed, total = self._plain.add_rms_norm(*replace_all(given, Tensor, Tensor.detach))
        total = as_sum(total, (1, residual), (scale, x))
        return with_formula(lambda *_: normed, formulas.rms_norm, total, weight, eps, bias), total

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        plain = self._plain
        return with_formula(
            lambda x, _: plain.soft_cap(x.clone(), cap), formulas.soft_cap, logits, cap
        )

    def route(
        self,
        logits: Tensor,
        k: int,
        renormalise: bool,
        log: Tensor | None,
        sigmoid: SigmoidRouter | None = None,
    ) -> Routes:
        self._router_logits.append(logits)
        sigmoid = replace_all(sigmoid, Tensor, lambda bias: self._live(bias).detach())
        routes = self._plain.route(logits.detach(), k, renormalise, log, sigmoid)
        chosen = logits, routes.experts.long(), renormalise, sigmoid
        weights = with_formula(lambda *_: routes.weights, formulas.route_weights, *chosen)
        return dataclasses.replace(routes, weights=weights)

    def take_router_logits(self) -> list[Tensor]:
        """Those of each `route` since the last call."""
        taken, self._router_logits = self._router_logits, []
        return taken

    def scale_routes(self, routes: Routes, scales: Tensor) -> Routes:
        def kernel(routes: Routes, scales: Tensor) -> Tensor:
            own = dataclasses.replace(routes, weights=routes.weights.clone())
            return self._plain.scale_routes(own, scales).weights

        def formula(routes: Routes, scales: Tensor) -> Tensor:
            return routes.weights * scales[routes.experts]

        return dataclasses.replace(routes, weights=self._run(kernel, formula, routes, scales))

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        norm: HeadNorm | None,
        heads: Heads,
        batch: Batch,
        cache: KVCache,
        *more: Tensor | None,
    ) -> Tensor:
        inputs = qkv, rotary, replace_all(norm, Tensor, self._live), heads, batch
        detached = replace_all((*inputs, cache, *more), Tensor, _without_gradient)
        queries = self._plain.rope_and_cache(*detached)
        # Queries without KV heads join the keys and values that were stored last.
        place = cache.block_tables.data_ptr()
        earlier = () if heads.kv else self._cached[place][1]
        self._cached[place] = queries, (*earlier, (*inputs, *more))
        return queries

    def attention(
        self,
        queries: Tensor,
        heads: Heads,
        scale: float,
        batch: Batch,
        cache: KVCache,
        window: int | None,
        canvases: None = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """Differentiates `rope_and_cache` too, so that only that operation's input is saved."""
        rotated, inputs = self._cached.pop(cache.block_tables.data_ptr())
        assert queries is rotated, "a layer has changed its queries without a derivative"
        dtype = queries.dtype

        def kernel(inputs: Any, sinks: Tensor | None) -> Tensor:
            settings = heads, scale, batch, cache, window, None, sinks, soft_cap
            return self._plain.attention(queries, *settings)

        def formula(inputs: Any, sinks: Tensor | None) -> Tensor:
            def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                is_cut = window is not None and window < len(q)
                seen = formulas.within(len(q), window, q.device) if is_cut else None
                return formulas.attention(q, k, v, scale, seen, sinks, soft_cap)

            stored = [formulas.attention_inputs(*each) for each in inputs]
            qkv = (x.to(dtype) for x in (stored[-1][0], *stored[0][1:]))
            return formulas.each_sequence(attend, batch, *qkv).flatten(1)

        return with_formula(kernel, formula, inputs, replace_all(sinks, Tensor, self._live))

    def cache_keys(self, keys: Tensor, batch: Batch, cache: LatentCache) -> None:
        self._plain.cache_keys(keys.detach(), batch, cache)
        self._cached[cache.keys.data_ptr()] = keys

    def index_candidates(
        self, queries: Tensor, weights: Tensor, k: int, batch: Batch, cache: LatentCache
    ) -> Tensor:
        """A choice has no derivative, so an indexer gets no gradient, as in transformers."""
        del self._cached[cache.keys.data_ptr()]
        return self._plain.index_candidates(queries.detach(), weights.detach(), k, batch, cache)

    def attend_latents(self, queries: Tensor, value_dim: int, *rest: Any) -> _Unfinished:
        return _Unfinished(queries, *rest)

    def finish_partials(
        self, partials: _Unfinished, heads: int, value_dim: int, dtype: torch.dtype
    ) -> Tensor:
        queries, scale, selected, batch, cache = partials

        def kernel(queries: Tensor, keys: Tensor) -> Tensor:
            merged = self._plain.attend_latents(queries, value_dim, scale, selected, batch, cache)
            return self._plain.finish_partials(merged, heads, value_dim, dtype)

        def attend(queries: Tensor, keys: Tensor, *chosen: Tensor) -> Tensor:
            q, k = queries.to(dtype).unflatten(1, (heads, -1)), keys.to(dtype)[:, None]
            seen = formulas.among(*chosen) if chosen else None
            # torch's fast kernels need values as wide as the keys, which begin with the values.
            return formulas.attention(q, k, k, scale, seen)[..., :value_dim].flatten(1)

        def formula(queries: Tensor, keys: Tensor) -> Tensor:
            chosen = [] if selected is None else [selected]
            return formulas.each_sequence(attend, batch, queries, keys, *chosen)

        return with_formula(kernel, formula, queries, self._cached.pop(cache.keys.data_ptr()))


def _without_gradient(tensor: Tensor) -> Tensor:
    """Leaves other tensors as they are, so that a `Batch` keeps what a backend has cached in it."""
    return tensor.detach() if tensor.requires_grad else tensor
