"""The running sequences' tokens and positions, by slot.

They live on the device, because the driver plans a step before it has seen the last one: only the
workers know which tokens that step gave, and how many.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.interface import Batch, Kernels
from tokenshard.kernels.sampling import History
from tokenshard.kernels.tokens import TokenTable
from tokenshard.kernels.transfer import upload, upload_into
from tokenshard.protocol.plan import Chunk, Join, StepPlan
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.utils import LastResult


class SlotTokens:
    def __init__(self, setup: WorkerSetup, kernels: Kernels, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        # The last slot belongs to the rows that pad a step.
        self._slots = setup.config.max_num_seqs + 1
        # Cursors and prompt lengths lie together, so that one launch sets both.
        self._lengths = torch.zeros(2, self._slots, dtype=torch.int64, device=device)
        cursors, self._prompt_lengths = self._lengths
        self.table = TokenTable(
            tokens=self.zeros(setup.max_reserved_len + setup.decode_rows, dtype=torch.int32),
            cursors=cursors,
            draft_counts=self.zeros(dtype=torch.int32),
            max_drafts=setup.config.num_speculative_tokens,
        )
        self._forward_rows = LastResult(_forward_rows)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """A tensor with a row of this shape for each slot."""
        return torch.zeros(self._slots, *shape, dtype=dtype, device=self._device)

    def join(self, joins: Sequence[Join]) -> Tensor:
        """Put these sequences into their slots, and return the slots."""
        table = self.table
        for join in joins:
            upload_into(table.tokens[join.slot, : len(join.tokens)], join.tokens)
        joined = [(join.slot, join.cached, join.prompt_length) for join in joins]
        uploaded = upload(np.transpose(joined), np.int64, self._device)
        self._lengths.index_copy_(1, slots := uploaded[0], uploaded[1:])
        table.draft_counts.index_fill_(0, slots, 0)
        return slots

    def next_batch(self, plan: StepPlan) -> tuple[Tensor, Batch]:
        """The token ids [rows] and the batch of the plan's chunks. The cursors move past them."""
        slots, row_starts, max_rows = self._forward_rows(plan.chunks, self._device)
        tokens, positions = self._kernels.next_rows(self.table, slots, row_starts)
        return tokens, Batch(slots, positions, row_starts, max_rows, plan.max_length)

    def history(self, slots: Tensor, lengths: Tensor) -> History:
        prompt_lengths = self._prompt_lengths.index_select(0, slots)
        return History(self.table.tokens, slots, lengths, prompt_lengths)


def _forward_rows(chunks: list[Chunk], device: torch.device) -> tuple[Tensor, Tensor, int]:
    """The `slots`, `row_starts` and `max_rows` of a `Batch`."""
    counts = np.array([chunk.rows for chunk in chunks])
    starts = np.concatenate([[0], counts.cumsum()])
    row_slots = np.repeat([chunk.slot for chunk in chunks], counts)
    uploaded = upload(np.concatenate([row_slots, starts]), np.int64, device)
    slots, row_starts = uploaded.split([len(row_slots), len(starts)])
    return slots, row_starts, int(counts.max())
