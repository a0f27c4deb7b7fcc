"""What the owner of a canvas works out from its logits in one denoising step.

Each row stands alone here, so a canvas may span tiles. Whether the canvas has settled is decided
after the gather, by `DiffusionDecoder`, so every step fills in the records as if it were the last.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tokenshard.decoding.diffusion import DiffusionDecoder, Purpose
from tokenshard.kernels.interface import Layer
from tokenshard.kernels.sampling import Filters
from tokenshard.kernels.transfer import upload
from tokenshard.layers.context import Context
from tokenshard.protocol.plan import RowKind
from tokenshard.protocol.records import FEEDBACK, Source
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.sampling import constraints, scores
from tokenshard.sampling.constraints import GrammarMasks
from tokenshard.sampling.rows import Rows
from tokenshard.sampling.sampler import BatchSampler, Packed, Sampled
from tokenshard.sampling.settings import SlotSettings


class DenoisingSampler:
    def __init__(
        self,
        setup: WorkerSetup,
        context: Context,
        settings: SlotSettings,
        decoder: DiffusionDecoder,
        soft_embedding: Layer,
    ) -> None:
        self._kernels, self._dtype, self._settings = context.kernels, context.dtype, settings
        self._decoder, self._soft_embedding = decoder, soft_embedding
        self._score_prompts = BatchSampler(context.kernels, settings, setup, context.device)
        self._undrawable = upload(setup.undrawable_ids, np.int64, context.device)

    def __call__(
        self, logits: Tensor, rows: Rows, masks: GrammarMasks | None = None
    ) -> Iterator[Sampled | Packed]:
        """Like `BatchSampler`, but no request here has a grammar."""
        for kind, where, part in rows.groups(lambda segment: segment.kind):
            if kind is RowKind.CANVAS:
                yield from self._denoise(logits[where], part)
            else:
                yield from self._score_prompts(logits[where], part)

    def _denoise(self, logits: Tensor, rows: Rows) -> Iterator[Sampled]:
        kernels, slots, positions = self._kernels, rows.history.slots, rows.history.lengths
        processed, temperature = self._process(logits, rows), self._decoder.temperature(slots)
        zeros, ones = torch.zeros_like(temperature), torch.ones_like(temperature)
        unfiltered = Filters(temperature, min_p=zeros, top_k=zeros.long(), top_p=ones)
        noise = self._decoder.noise(slots, positions, Purpose.DRAW)
        draw = kernels.draw(processed, unfiltered, noise)
        best = kernels.draw(processed, dataclasses.replace(unfiltered, temperature=zeros), noise)
        probabilities, entropy = kernels.softmax(processed, temperature, draw, self._dtype)
        parts = draw.tokens, entropy, self._soft_embedding(probabilities)
        feedback = torch.column_stack([part.view(torch.int32) for part in parts])
        status = scores.status(draw.peak)

        for row_format, where, part in rows.groups(lambda segment: segment.format):
            tokens, columns = best.tokens[where], {}
            if row_format.listed is not None:
                raw = row_format.source is Source.RAW
                source, divisor = (logits, ones) if raw else (processed, temperature)
                columns = scores.report(
                    kernels, source[where], None, divisor[where], tokens, part, row_format
                )
            columns |= {"status": status[where], "token": tokens, "logits": logits[where]}
            yield Sampled(row_format, columns | {FEEDBACK: feedback[where]}, {})

    def _process(self, logits: Tensor, rows: Rows) -> Tensor:
        """The scores before temperature. The logits stay as they are if a row reports them."""
        if not len(self._undrawable) and not any(s.request.constrained for s in rows.segments):
            return logits
        needs_raw = any(segment.format.needs_raw for segment in rows.segments)
        processed = logits.clone() if needs_raw else logits
        processed = processed.contiguous().index_fill_(1, self._undrawable, -math.inf)
        constraints.allow(processed, rows)
        constraints.bias(processed, rows)
        constraints.hold_back_stops(processed, rows, self._settings, None)
        return processed
