"""Builds a rank's drafter, with the model, the weights and the recordings that it may have."""

import dataclasses
from typing import NamedTuple

from tokenshard.api.speculation import Method, SpeculativeConfig
from tokenshard.decoding.interface import Drafter
from tokenshard.decoding.model_drafters import DraftModel, MTPDrafter
from tokenshard.decoding.ngram import NgramDrafter
from tokenshard.layers.context import Context
from tokenshard.layers.transformer import Transformer
from tokenshard.models import FAMILIES, draft_layer_names, model_names
from tokenshard.protocol.setup import DRAFT_POOL, WorkerSetup
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.store import Weights
from tokenshard.workers.forward import Forward


class Drafting(NamedTuple):
    drafter: Drafter | None
    forward: Forward | None = None
    weights: Weights | None = None  # Weight updates leave a drafter's weights alone.


def build_drafting(setup: WorkerSetup, target: Context, model: Transformer) -> Drafting:
    config, draft = setup.config, setup.draft
    if draft is None:
        given = SpeculativeConfig.parse(config.speculative_config, config.num_speculative_tokens)
        lookup = given.num_speculative_tokens, given.prompt_lookup_max, given.prompt_lookup_min
        return Drafting(NgramDrafter(*lookup) if given.num_speculative_tokens else None)

    pools = {name: target.pools[DRAFT_POOL + name] for name in draft.spec.states}
    context = dataclasses.replace(
        target, pools=pools, parameters=[], routes=None, kv_cache=draft.kv_cache, adapters=None
    )
    family, is_mtp = FAMILIES[draft.spec.family], draft.method is Method.MTP
    drafter: Drafter
    if is_mtp:
        assert family.build_mtp is not None, "the driver has checked this"
        layer, aliases = family.build_mtp(context, setup.spec, model), {}
        forward = Forward(layer, context, setup, takes_hidden=True)
        drafter = MTPDrafter(forward, model.head, setup)
    else:
        small = family.build(context, draft.spec)
        forward, aliases = Forward(small, context, setup), dict(small.aliases)
        drafter = DraftModel(forward, small.head, setup)

    weights = Weights(
        context.parameters,
        aliases,
        context.device,
        context.dtype,
        rounds_inputs=setup.config.quantize_activations,
    )
    if draft.checkpoint:
        names = draft_layer_names if is_mtp else model_names
        mapper = names(draft.spec, draft.kv_cache.scale_names)
        with open_checkpoint(draft.checkpoint, draft.revision, mapper) as checkpoint:
            weights.load(checkpoint)
    return Drafting(drafter, forward, weights)
