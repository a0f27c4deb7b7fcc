"""The drafter that needs no model: it looks the last tokens up in the sequence itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenshard.decoding.interface import Committed
from tokenshard.kernels.sampling import History


@dataclass(frozen=True)
class NgramDrafter:
    """Drafts what followed the longest, then latest, earlier match of the last tokens."""

    count: int
    longest: int = 4
    shortest: int = 1

    def observe(self, step: Committed, hidden: Tensor) -> None:
        """This drafter keeps no state."""

    def propose(self, step: Committed) -> tuple[Tensor, Tensor]:
        return self.look_up(step.history, step.batch.max_length)

    def look_up(self, history: History, max_length: int) -> tuple[Tensor, Tensor]:
        """Drafts and their counts, as `propose` gives them. No history exceeds `max_length`."""
        tokens = history.tokens[history.slots, :max_length]  # [rows, max_length]
        last = history.lengths[:, None] - 1
        places = torch.arange(max_length, device=tokens.device)

        matching = places < last  # where a match of the last `back` tokens ends
        quality = torch.zeros_like(tokens, dtype=torch.int64)
        for back in range(self.longest):
            wanted = tokens.gather(1, (last - back).clamp(min=0))
            matching &= (tokens.roll(back, dims=1) == wanted) & (places >= back)
            quality += matching
        best = (quality * max_length + places).amax(dim=1, keepdim=True)
        found, end = best >= self.shortest * max_length, best % max_length

        # If fewer than `count` tokens followed the match, the drafts repeat them in a cycle.
        steps = torch.arange(self.count, device=tokens.device) % (last - end).clamp(min=1)
        drafts = tokens.gather(1, torch.where(found, end + 1 + steps, last))
        return drafts, (found[:, 0] * self.count).int()
