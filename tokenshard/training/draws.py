"""Which tokens of a batch were drawn, and what the sampler did to their logits."""

import torch
from torch import Tensor

from tokenshard.api.outputs import SamplingSettings
from tokenshard.training.penalties import Entries, add_bias, penalise


def find_tokens(tokens: Tensor, masks: Tensor, ids: Tensor, first: int = 0) -> Tensor:
    """Which of `ids` are the tokens of their `masks`. Errors count the tokens from `first`."""
    is_token = ids == tokens[masks]
    if not (found := torch.bincount(masks[is_token], minlength=len(tokens)) == 1).all():
        raise ValueError(
            f"token {first + int((~found).nonzero()[0])} is not in its mask exactly once"
        )
    return is_token


class Draws:
    """Tokens are counted row after row.

    This is no dataclass, because FSDP would look into one and round its floats.
    """

    def __init__(
        self,
        input_ids: Tensor,  # int64 [rows, length]
        attention_mask: Tensor,  # bool [rows, length]
        drawn: Tensor,  # bool [rows, length]
        settings: list[SamplingSettings],  # for each turn
        masks: tuple[Tensor, Tensor] | None,  # the drawn tokens' mask ids, and their offsets
        turns: Tensor | None = None,  # int64: each drawn token's turn, which by default is its row
    ) -> None:
        if names := sorted({name for each in settings for name in each.extensions}):
            raise ValueError(
                f"these rollouts were sampled through {', '.join(names)}, which replay cannot "
                "run: edit the logits in the same way, and call masked_logprobs"
            )
        self.input_ids, self.attention_mask, self.drawn = input_ids, attention_mask, drawn
        self.settings, self.masks = settings, masks
        self.rows, self.positions = drawn.nonzero().unbind(1)
        self.tokens = input_ids[drawn]
        self.turns = self.rows if turns is None else turns
        # A request's choices have the same turn in several rows, and begin at the same position.
        starts = self.positions.new_full((len(settings),), drawn.shape[1])
        self._starts = starts.scatter_reduce(0, self.turns, self.positions, "amin")
        # As in the sampler, a greedy row has a temperature of 1, and a mask of one id.
        own = [max(each.temperature, 1e-300) if each.temperature else 1.0 for each in settings]
        self.temperatures = torch.tensor(own, dtype=torch.float64, device=drawn.device)[self.turns]

    def edit(self, logits: Tensor, tokens: Tensor, ids: Tensor, vocab: int) -> Tensor:
        """Adds the bias and the penalties to `logits[i]`, that of `ids[i]` at token `tokens[i]`."""
        turns = self.turns[tokens]
        entries = Entries(
            self.rows[tokens], self.positions[tokens], turns, self._starts[turns], ids
        )
        scores = add_bias(logits, entries, self.settings, vocab)
        return penalise(
            scores, entries, self.settings, vocab, self.input_ids, self.attention_mask, self.drawn
        )

    def editable_ids(self) -> Tensor:
        """Every id whose logit `edit` may change."""
        ids = self.tokens.new_tensor(
            sorted({token for each in self.settings for token in each.logit_bias or ()})
        )
        if any(each.has_penalties for each in self.settings):
            return torch.cat([ids, self.input_ids[self.attention_mask]]).unique()
        return ids

    def undrawable(self, vocab: int) -> Tensor | None:
        """bool [turns, vocab]: the ids outside each turn's `support`, if any turn has such ids."""
        spans = [each.support or ((0, vocab),) for each in self.settings]
        if set(spans) == {((0, vocab),)}:
            return None
        banned = self.drawn.new_ones(len(spans), vocab)
        for row, own in zip(banned, spans, strict=True):
            for start, stop in own:
                row[start:stop] = False
        return banned

    def spread(self, values: Tensor) -> Tensor:
        """From one value a token to [rows, length], with zeros elsewhere."""
        return values.new_zeros(self.drawn.shape).masked_scatter(self.drawn, values)
