"""Chooses a rank's way of decoding. The rest of the step is the same for all of them."""

from collections.abc import Callable, Iterator

import torch

from tokenshard.decoding.autoregressive import AutoregressiveDecoder
from tokenshard.decoding.denoising import DenoisingSampler
from tokenshard.decoding.diffusion import DiffusionDecoder
from tokenshard.decoding.interface import Decoder, Drafter
from tokenshard.kernels.interface import Canvases
from tokenshard.layers.context import Context
from tokenshard.layers.diffusion import DiffusionTransformer
from tokenshard.layers.transformer import Transformer
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.sampling.sampler import BatchSampler, Packed, Sampled
from tokenshard.sampling.score_head import report_scores
from tokenshard.sampling.settings import SlotSettings

RowSampler = Callable[..., Iterator[Sampled | Packed]]
"""A `BatchSampler`, or a sampler with the same signature."""


def canvas_table(setup: WorkerSetup, device: torch.device) -> Canvases | None:
    """What a diffusion decoder writes before each step, and the model's layers read."""
    if setup.diffusion is None:
        return None
    starts = torch.full((setup.config.max_num_seqs + 1,), -1, device=device)
    return Canvases(starts, setup.diffusion.canvas_length)


def build_decoder(
    setup: WorkerSetup,
    context: Context,
    model: Transformer,
    settings: SlotSettings,
    drafter: Drafter | None,
) -> tuple[Decoder, RowSampler]:
    kernels, device = context.kernels, context.device
    if setup.diffusion is None:
        tokens = AutoregressiveDecoder(setup, kernels, device, drafter)
        if setup.spec.score_head:
            return tokens, report_scores
        return tokens, BatchSampler(kernels, settings, setup, device)
    decoder = DiffusionDecoder(setup, context, settings.seeds)
    assert isinstance(model, DiffusionTransformer)
    return decoder, DenoisingSampler(setup, context, settings, decoder, model.soft_embedding)
