"""Block diffusion: a canvas of random tokens is denoised until it settles, and then is emitted.

Every decode step of a sequence runs the same `canvas_length` positions, in one of two ways. While
the canvas is open, it is denoised. In the step after it has settled, its tokens run causally, which
leaves their keys and values in the cache. Only the device knows which of the two a step will be, so
the driver can plan ahead, and sequences at different stages share a batch.
"""

import enum
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenshard.decoding.interface import Committed
from tokenshard.decoding.tokens import SlotTokens
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.sampling import History
from tokenshard.kernels.transfer import upload
from tokenshard.layers.context import Context
from tokenshard.protocol.diffusion import DenoisingOptions
from tokenshard.protocol.plan import RowKind, StepPlan
from tokenshard.protocol.records import STATUS_WORD, TOKEN_WORD, Status
from tokenshard.protocol.setup import WorkerSetup

_RANDOM = -1  # stands in the token table for a position that gets a new random id
_NAT = 2**32  # Entropies are summed as integers in this unit, so that the order cannot matter.


class Purpose(enum.IntEnum):
    """What a position's noise is for."""

    RANDOM_ID = 0
    DRAW = 1


def judge_entropy(entropy: Tensor, options: DenoisingOptions) -> tuple[Tensor, Tensor]:
    """Which positions keep their draws, and which canvases are confident, from [canvases, length].

    In order of rising entropy and then position, a draw is kept while the entropy of those before
    it sums to at most the bound.
    """
    units = (entropy.nan_to_num().double() * _NAT).round().long()
    rising, order = units.sort(dim=1, stable=True)
    within_bound = rising.cumsum(1) - rising <= round(options.entropy_bound * _NAT)
    limit = round(options.confidence_threshold * entropy.shape[1] * _NAT)
    return torch.empty_like(within_bound).scatter_(1, order, within_bound), units.sum(1) < limit


class DiffusionDecoder:
    def __init__(self, setup: WorkerSetup, context: Context, seeds: Tensor) -> None:
        """`seeds` holds each slot's seed, from the step in which its sequence joins."""
        assert setup.diffusion is not None and context.canvases is not None
        self._config, self._kernels, self._device = setup.diffusion, context.kernels, context.device
        self._seeds, self._vocab = seeds, setup.spec.vocab_size
        self._starts, length = context.canvases.starts, context.canvases.length
        self._places = torch.arange(length, device=context.device)
        self.feedback_words = 2 + setup.spec.hidden_size  # as `DenoisingSampler` lays them out

        self._tokens = tokens = SlotTokens(setup, context.kernels, context.device)
        # A slot runs causally until its cursor has passed all its settled tokens.
        self._settled_lengths = tokens.zeros(dtype=torch.int64) + 1
        self._steps = tokens.zeros(dtype=torch.int64)  # denoising steps of the open canvas
        # `_best`, `_repeats` and `_beliefs` come from the open canvas's last step, and mean nothing
        # before its first.
        self._best = tokens.zeros(length, dtype=torch.int32)
        self._repeats = tokens.zeros(dtype=torch.int64)  # steps in a row that changed no best token
        self._beliefs = self._best.new_empty(
            *self._best.shape, setup.spec.hidden_size, dtype=context.dtype
        )

    def inputs(self, plan: StepPlan) -> tuple[Tensor, Batch, Tensor]:
        """Tokens, batch, and each row's soft embedding from the last step, or zeros if none."""
        if plan.joins:
            joined, lengths = self._tokens.join(plan.joins), [len(j.tokens) for j in plan.joins]
            self._settled_lengths[joined] = upload(lengths, np.int64, self._device)
            self._steps.index_fill_(0, joined, 0)
        cursors = self._tokens.table.cursors
        self._starts.copy_(cursors.masked_fill(cursors < self._settled_lengths, -1))
        tokens, batch = self._tokens.next_batch(plan)

        slots, starts = batch.slots, self._starts[batch.slots]
        in_canvas, first_step = starts >= 0, self._steps[slots] == 0
        random_ids = (self.noise(slots, batch.positions, Purpose.RANDOM_ID) % self._vocab).int()
        tokens = torch.where(in_canvas & (first_step | (tokens == _RANDOM)), random_ids, tokens)
        beliefs = self._beliefs[slots, (batch.positions - starts) * in_canvas]
        return tokens, batch, beliefs.masked_fill_(first_step[:, None], 0)

    def history(self, slots: Tensor, positions: Tensor) -> History:
        """A causal row scores the next position, and a row of a canvas scores its own."""
        return self._tokens.history(slots, positions + (self._starts[slots] < 0))

    def noise(self, slots: Tensor, positions: Tensor, purpose: Purpose) -> Tensor:
        """int64 [rows]: a hash of the seed, the position, the denoising step and the purpose."""
        steps = positions * self._config.max_denoising_steps + self._steps[slots]
        return self._kernels.noise(self._seeds, slots, steps * len(Purpose) + purpose.value)

    def temperature(self, slots: Tensor) -> Tensor:
        """float64 [rows]: t_max in a canvas's first step, and falling evenly towards t_min."""
        options, most = self._config.model_options, self._config.max_denoising_steps
        left = (most - self._steps[slots]).double() / most
        return options.t_min + (options.t_max - options.t_min) * left

    def commit(
        self,
        plan: StepPlan,
        batch: Batch,
        hidden: Tensor,
        records: Tensor,
        words: Sequence[int],
        feedback: Tensor | None,
    ) -> None:
        offsets = itertools.accumulate(words, initial=0)
        canvases = [
            (readout.slot, offset, size // readout.rows)
            for readout, offset, size in zip(plan.readouts, offsets, words, strict=False)
            if readout.kind is RowKind.CANVAS
        ]
        if not canvases:
            return
        assert feedback is not None
        slots, first_words, row_words = upload(np.transpose(canvases), np.int64, self._device)
        at = first_words[:, None] + row_words[:, None] * self._places  # [canvases, length]
        failures = records[at + STATUS_WORD].amax(1)
        status = self._advance(slots, records[at + TOKEN_WORD], failures, feedback)
        records[at + STATUS_WORD] = status[:, None]

    def propose(self, step: Committed) -> None:
        """Nothing is ever drafted."""

    def _advance(self, slots: Tensor, best: Tensor, failures: Tensor, feedback: Tensor) -> Tensor:
        """Take each canvas to its next step, and return the status of its rows, as int32."""
        config, table = self._config, self._tokens.table
        drawn, entropy, beliefs = feedback.view(*best.shape, -1).split(
            [1, 1, self.feedback_words - 2], dim=2
        )
        kept, confident = judge_entropy(entropy[..., 0].view(torch.float32), config.model_options)
        starts, steps = self._starts[slots], self._steps[slots] + 1
        unchanged = (steps > 1) & (best == self._best[slots]).all(1)
        repeats = (self._repeats[slots] + 1) * unchanged
        converged = confident & (repeats >= config.model_options.stability_threshold)
        denoised, ends = starts >= 0, converged | (steps == config.max_denoising_steps)
        settled = denoised & ends & (failures == Status.OK.value)

        lengths = self._settled_lengths[slots]
        table.tokens[slots[:, None], lengths[:, None] + self._places] = torch.where(
            settled[:, None], best, drawn[..., 0].masked_fill(~kept, _RANDOM)
        )
        table.cursors[slots] = torch.where(denoised, starts, table.cursors[slots])
        self._settled_lengths[slots] = lengths + config.canvas_length * settled
        self._steps[slots] = steps * (denoised & ~ends)
        self._best[slots], self._repeats[slots] = best, repeats
        self._beliefs[slots] = beliefs.view(torch.float32).to(self._beliefs.dtype)
        reported = settled | (denoised & (failures != Status.OK.value))
        return failures.masked_fill(~reported, Status.UNSETTLED.value)
