"""Makes a transformers model send each token to the experts that it had in the engine."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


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
    # A router's only matrix has a row for each expert.
    router: Any = next(iter(routers.values()))
    experts = len(next(weight for weight in router.parameters() if weight.ndim == 2))
    top_k = getattr(router, "top_k", None) or router.config.top_k_experts
    if routes.dim() < 3 or routes.shape[-2:] != (layers, top_k):
        raise ValueError(
            f"the model needs routes [..., tokens, {layers}, {top_k}], not {list(routes.shape)}"
        )
    if (routes >= experts).any():
        raise ValueError(f"the routes name expert {int(routes.max())}, but the model has {experts}")
    routes = routes.flatten(0, -3)
    with contextlib.ExitStack() as hooks:
        for layer, router in routers.items():
            choice = _GivenChoice(routes[:, layer], experts)
            hooks.enter_context(router.register_forward_pre_hook(choice.begin))
            hooks.enter_context(router.register_forward_hook(choice.end, always_call=True))
        yield


def _routers(model: nn.Module) -> tuple[dict[int, nn.Module], int]:
    """Returns the routers by the index of their layer, and the number of layers."""
    modules, routers, layers = dict(model.named_modules()), {}, 0
    for name, module in modules.items():
        # transformers names each such class so, and a wrapper such as FSDP's keeps that ending.
        is_router = type(module).__name__.endswith("Router")
        if is_router and (match := re.match(r"(.*\blayers)\.(\d+)\.", name)):
            routers[int(match[2])], layers = module, len(list(modules[match[1]].children()))
    if not routers:
        raise ValueError(f"{type(model).__name__} has no routers")
    return routers, layers


class _GivenChoice(TorchFunctionMode):
    """Answers a router's `topk` over its experts. The router's own code then weighs the choice."""

    def __init__(self, routes: Tensor, experts: int) -> None:
        super().__init__()
        self._routes, self._experts, self._has_chosen = routes, experts, False

    def begin(self, router: nn.Module, inputs: object) -> None:
        self._has_chosen = False
        self.__enter__()

    def end(self, router: nn.Module, inputs: object, output: object) -> None:
        """`output` is None if the router has raised."""
        self.__exit__(None, None, None)
        if output is not None and not self._has_chosen:
            raise ValueError(f"{type(router).__name__} does not choose its experts by torch.topk")

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        # Some routers also rank groups of experts, in tensors of other shapes.
        if function not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return result
        scores, routes = args[0], self._routes.to(args[0].device)
        if len(routes) != len(scores):
            raise ValueError(
                f"the routes are for {len(routes)} tokens, but the model ran {len(scores)}"
            )
        ids, self._has_chosen = torch.where(routes >= 0, routes, result.indices), True
        return torch.return_types.topk((scores.gather(1, ids), ids))
