"""What every family gets from `Transformer` and its layers, seen without a worker."""

import dataclasses
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.diffusion.gemma import CANVAS, tiny_gemma
from tests.hybrids import tiny_hybrid
from tests.latents import TWO_LAYERS, tiny_latent
from tests.mixtures import tiny_mixture
from tokenshard.api.config import Numerics
from tokenshard.collectives.group import SoloGroup
from tokenshard.driver.startup.model_files import ModelFiles
from tokenshard.kernels import cpu
from tokenshard.kernels.interface import Batch, Canvases
from tokenshard.layers.context import Context
from tokenshard.layers.state import StatePool
from tokenshard.models import FAMILIES, model_names
from tokenshard.weights.checkpoint import Checkpoint
from tokenshard.weights.store import Weights

ROWS, READ_ROWS, CPU = 32, [0, 7, 8, 31], torch.device("cpu")
MODELS = {
    "llama": tiny_checkpoint,
    "multipliers": partial(tiny_mixture, family="granitemoe"),
    "ends in gated attention": partial(tiny_hybrid, family="qwen3_5_moe"),
    "ends in a recurrence": partial(tiny_hybrid, num_hidden_layers=3),
    "ends in an indexer": tiny_latent,
    "ends in a shared selection": partial(tiny_latent, **TWO_LAYERS),
    "diffusion": tiny_gemma,
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return MODELS[request.param](tmp_path_factory.mktemp("model"))


def logits_of(folder, kernels=cpu, read_rows=(), recorded=False):
    """One prompt's logits, from a model that is built with no more than it needs."""
    spec, dtype = ModelFiles(folder).spec, torch.float32
    pools = {name: StatePool(state, 1, ROWS, ROWS, CPU) for name, state in spec.states.items()}
    canvases = Canvases(torch.tensor([-1]), CANVAS) if spec.canvas_length else None
    context = Context(
        kernels, SoloGroup(), CPU, dtype, dtype, Numerics.EXACT, ROWS, pools, canvases=canvases
    )
    model = FAMILIES[spec.family].build(context, spec)
    with Checkpoint(Path(folder), model_names(spec)) as checkpoint:
        Weights(context.parameters, model.aliases, CPU, dtype).load(checkpoint)
    for pool in pools.values():
        pool.resize(1)

    positions, starts = torch.arange(ROWS), torch.tensor([0, ROWS])
    batch = Batch(torch.zeros_like(positions), positions, starts, ROWS, ROWS, list(read_rows))
    beliefs = [torch.zeros(ROWS, spec.hidden_size)] if canvases else []
    work = partial(model, (7 * positions + 3).int(), batch, *beliefs)
    hidden = cpu.record([work], CPU)[0](ROWS) if recorded else work()
    return model.head(hidden, None)


@pytest.mark.parametrize("recorded", [False, True], ids=["eager", "recorded"])
def test_only_the_rows_that_are_read_come_out_with_the_same_bits(folder, recorded):
    kept = logits_of(folder, read_rows=READ_ROWS, recorded=recorded)
    assert torch.equal(kept, logits_of(folder)[READ_ROWS])


def test_a_backend_that_overwrites_no_argument_gives_the_same_bits(folder):
    kernels = SimpleNamespace(**{name: getattr(cpu, name) for name in cpu.__all__})
    kernels.add_rms_norm = lambda x, residual, *rest: cpu.add_rms_norm(x, residual.clone(), *rest)
    kernels.soft_cap = lambda logits, cap: cpu.soft_cap(logits.clone(), cap)
    kernels.scale_routes = lambda routes, scales: cpu.scale_routes(
        dataclasses.replace(routes, weights=routes.weights.clone()), scales
    )
    assert torch.equal(logits_of(folder, kernels), logits_of(folder))
