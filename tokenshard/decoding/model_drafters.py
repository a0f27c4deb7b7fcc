"""Drafters that run a model of their own, on all ranks, and draft its most likely tokens.

These drafters keep state like any model, in pools that reach past the last token by the number of
drafts. What they computed for rejected drafts is overwritten before it is read.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenshard.decoding.interface import Committed
from tokenshard.kernels.interface import Batch
from tokenshard.layers.embedding import LMHead
from tokenshard.protocol.setup import WorkerSetup


class _ModelDrafter:
    def __init__(self, forward: Callable[..., Tensor], head: LMHead, setup: WorkerSetup) -> None:
        self._forward, self._head = forward, head
        self._count, self._max_length = setup.config.num_speculative_tokens, setup.max_model_len

    def _batch(self, step: Committed, first: int, rows: int) -> Batch:
        """`rows` rows of each sampled sequence, from `first` places after its newest token."""
        slots, device = step.history.slots, step.history.slots.device
        places = torch.arange(first - 1, first - 1 + rows, device=device)
        # Near max_model_len the last position runs again. Such drafts are never used.
        positions = (step.history.lengths[:, None] + places).clamp(0, self._max_length - 1)
        return Batch(
            slots=slots[:, None].expand(-1, rows).flatten().contiguous(),
            positions=positions.view(-1),
            row_starts=torch.arange(0, (len(slots) + 1) * rows, rows, device=device),
            max_rows=rows,
            max_length=min(step.batch.max_length + self._count, self._max_length),
        )

    def _all_meant(self, drafts: list[Tensor]) -> tuple[Tensor, Tensor]:
        return torch.stack(drafts, dim=1), torch.full_like(drafts[0], self._count)


class DraftModel(_ModelDrafter):
    """A smaller model with the same vocabulary."""

    def observe(self, step: Committed, hidden: Tensor) -> None:
        # In a step that only decodes, `propose` runs the tokens that the draft model has not seen.
        if not step.only_decodes:
            self._forward(step.history.tokens[step.batch.slots, step.batch.positions], step.batch)

    def propose(self, step: Committed) -> tuple[Tensor, Tensor]:
        # The token before the newest has not been run yet if it was the last step's final draft.
        batch = self._batch(step, -1, 2)
        hidden = self._forward(step.history.tokens[batch.slots, batch.positions], batch)
        drafts = [self._head.argmax(hidden[1::2].contiguous())]
        for ahead in range(1, self._count):
            drafts.append(self._head.argmax(self._forward(drafts[-1], self._batch(step, ahead, 1))))
        return self._all_meant(drafts)


class MTPDrafter(_ModelDrafter):
    """The checkpoint's own draft layer.

    Its row at a position takes the model's hidden state there and the token after it, and guesses
    the token after that. So a block that is shared or cached may end on another sequence's next
    token, which can cost an accepted draft but never a bit of the output.
    """

    def observe(self, step: Committed, hidden: Tensor) -> None:
        following = step.history.tokens[step.batch.slots, step.batch.positions + 1]
        self._hidden = self._forward(following, step.batch, hidden)[step.last_rows]

    def propose(self, step: Committed) -> tuple[Tensor, Tensor]:
        hidden = self._hidden
        drafts = [self._head.argmax(hidden)]
        for ahead in range(self._count - 1):
            hidden = self._forward(drafts[-1], self._batch(step, ahead, 1), hidden)
            drafts.append(self._head.argmax(hidden))
        return self._all_meant(drafts)
