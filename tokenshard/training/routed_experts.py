"""Makes a transformers model send each token to the experts that it had in the engine."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Each of these transformers classes returns the router's logits, the weights and the expert ids.
_ROUTERS = (
    *("GraniteMoeTopKRouter", "Qwen3MoeTopKRouter", "Qwen3_5MoeTopKRouter"),  # weigh by a softmax
    *("DeepseekV3TopkRouter", "GlmMoeDsaTopkRouter"),  # weigh by sigmoids and a scaling factor
)


@contextlib.contextmanager
def follow_routes(model: nn.Module, routed_experts: Tensor | np.ndarray | None) -> Iterator[None]:
    """In this context, the model's routers choose `routed_experts` and compute only the weights.

    `routed_experts` is [*input_ids.shape, layers, k]. At an id of -1 the router chooses itself.
    Gradients reach the routers through the weights. With gradient checkpointing, `backward` runs
    the routers again, so call `backward` inside the context too.
    """
    if routed_experts is None:
        raise ValueError("there are no routes to follow: set return_routed_experts")
    routes = torch.as_tensor(routed_experts).long()
    routers, layers = _routers(model)
    router: Any = next(iter(routers.values()))
    if routes.dim() < 3 or routes.shape[-2:] != (layers, router.top_k):
        raise ValueError(
            f"the model needs routes [..., tokens, {layers}, {router.top_k}], "
            f"not {list(routes.shape)}"
        )
    if (routes >= router.num_experts).any():
        raise ValueError(
            f"the routes name expert {int(routes.max())}, but the model has {router.num_experts}"
        )
    routes = routes.flatten(0, -3)
    with contextlib.ExitStack() as hooks:
        for layer, router in routers.items():
            hook = functools.partial(_reroute, routes[:, layer])
            hooks.enter_context(router.register_forward_hook(hook))
        yield


def _routers(model: nn.Module) -> tuple[dict[int, nn.Module], int]:
    """Returns the routers by the index of their layer, and the number of layers."""
    modules, routers, layers = dict(model.named_modules()), {}, 0
    for name, module in modules.items():
        # A wrapper such as FSDP may give a module a new class, derived from the original.
        is_router = any(kind.__name__ in _ROUTERS for kind in type(module).__mro__)
        if is_router and (match := re.match(r"(.*\blayers)\.(\d+)\.", name)):
            routers[int(match[2])], layers = module, len(list(modules[match[1]].children()))
    if not routers:
        raise ValueError(f"{type(model).__name__} has none of the routers {', '.join(_ROUTERS)}")
    return routers, layers


def _reroute(
    routes: Tensor, router: nn.Module, inputs: object, output: tuple[Tensor, Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    logits, own_weights, own_ids = output
    if len(routes) != len(logits):
        raise ValueError(
            f"the routes are for {len(routes)} tokens, but the model ran {len(logits)}"
        )
    routes = routes.to(logits.device)
    ids = torch.where(routes >= 0, routes, own_ids)
    renormalise = getattr(router, "norm_topk_prob", True)
    if (scale := getattr(router, "routed_scaling_factor", None)) is not None:
        weights = logits.gather(1, ids).sigmoid()
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if renormalise else weights
        weights = weights * scale
    elif renormalise:
        weights = logits.gather(1, ids).softmax(1, dtype=torch.float32)
    else:
        weights = logits.softmax(1, dtype=torch.float32).gather(1, ids)
    return logits, weights.to(own_weights.dtype), ids
