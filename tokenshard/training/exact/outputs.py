"""What an exact forward pass returns. Importing this takes transformers, and so some seconds."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tokenshard.protocol.model import Routing


@dataclass
class ExactOutput(MoeCausalLMOutputWithPast):
    # For drawn tokens, these two take the place of `logits`. Each is [rows, length].
    logprobs: Tensor | None = None
    entropy: Tensor | None = None


def balancing_loss(
    router_logits: Sequence[Tensor], routing: Routing | None, like: Tensor
) -> Tensor:
    """transformers' loss for uneven use of the experts, from each layer's [tokens, experts]."""
    if routing is None:
        return like.new_zeros(())
    return load_balancing_loss_func(tuple(router_logits), routing.experts, routing.top_k)
