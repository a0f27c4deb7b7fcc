"""GLM-5: latent attention over the positions that an indexer selects, experts, and an MTP layer.

Only some layers have an indexer. The others attend to what the latest one selected.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from torch import Tensor

from tokenshard.api.config import Positive
from tokenshard.kernels.interface import Batch
from tokenshard.layers.context import Context
from tokenshard.layers.experts import SigmoidScoring
from tokenshard.layers.latent_attention import (
    INDEX_STATE,
    LATENT_STATE,
    IndexerShape,
    LatentAttention,
    LatentShape,
)
from tokenshard.layers.norm import RMSNorm
from tokenshard.layers.rotary import Rope, plain_rope
from tokenshard.layers.transformer import EMBEDDING, HEAD, MTPLayer, ResidualStream, Transformer
from tokenshard.models import config as configs
from tokenshard.models import deepseek_parts
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged

# Published configs state these keys, and transformers ignores them. Only these values are
# implemented.
_FIXED = {
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    **deepseek_parts.FIXED,
}
UNLISTED_KEYS = *_FIXED, "num_nextn_predict_layers"
_LAYER_TYPES = {"indexed_attention", "deepseek_sparse_attention"}
# The keys that give each layer's kinds if config.json lists none, with transformers' defaults.
_SCHEDULE: dict[str, Any] = {
    "num_hidden_layers": 78,
    "first_k_dense_replace": 3,
    "index_topk_pattern": None,
    "index_topk_freq": 1,
    "index_skip_topk_offset": 2,
}


class GlmDetails(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Captures identify a model by these values, so a new field needs a default."""

    layers: Positive
    attention: LatentShape
    rope_theta: Annotated[float, msgspec.Meta(gt=0)]
    interpolated_rope: Rope | None
    indexer: IndexerShape | None
    indexer_layers: tuple[int, ...]
    expert_layers: tuple[int, ...]
    mlp_width: Positive
    expert_width: Positive
    shared_expert_width: Annotated[int, msgspec.Meta(ge=0)]
    scoring: SigmoidScoring
    renormalise: bool
    norm_eps: Annotated[float, msgspec.Meta(ge=0)]
    tied_embeddings: bool


CONFIG_KEYS = deepseek_parts.CONFIG_KEYS | {
    "attention": "num_attention_heads, attention_bias, or a *_lora_rank or *_head_dim",
    "indexer": "index_n_heads, index_head_dim or index_topk",
    "indexer_layers": "indexer_types",
}


class _Block:
    """A pre-norm block that hands the indexer's selection on to the next."""

    def __init__(self, context: Context, spec: ModelSpec, glm: GlmDetails, index: int) -> None:
        """The MTP layer follows the last one. It has experts and an indexer if the model has."""
        name, hidden, eps = f"model.layers.{index}", spec.hidden_size, glm.norm_eps
        indexer = glm.indexer if index == glm.layers or index in glm.indexer_layers else None
        rope = glm.interpolated_rope or plain_rope(glm.attention.rotary_dim, glm.rope_theta, None)
        self._attention_norm = RMSNorm(context, f"{name}.input_layernorm", hidden, eps)
        self._attention = LatentAttention(
            context, f"{name}.self_attn", hidden, glm.attention, rope, indexer
        )
        self._mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm", hidden, eps)
        self._mlp = deepseek_parts.mlp(context, spec, name, index)

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        x, residual = self._attention_norm.of_sum(stream.x, stream.residual, stream.scale)
        self._attention.cache(x, batch)
        return (x, residual) if stream.selected is None else (x, residual, stream.selected)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        x, residual, *earlier = cached
        x, selected = self._attention.attend(x, earlier[0] if earlier else None, batch)
        x, residual = self._mlp_norm.of_sum(x, residual)
        return ResidualStream(self._mlp(x), residual, selected=selected)


def build(context: Context, spec: ModelSpec) -> Transformer:
    glm = msgspec.convert(spec.details, GlmDetails)
    blocks = [_Block(context, spec, glm, index) for index in range(glm.layers)]
    norm = RMSNorm(context, "model.norm", spec.hidden_size, glm.norm_eps)
    return Transformer(context, spec, blocks, norm)


def build_mtp(context: Context, spec: ModelSpec, model: Transformer) -> MTPLayer:
    glm = msgspec.convert(spec.details, GlmDetails)
    return deepseek_parts.mtp_layer(context, spec, model, _Block(context, spec, glm, glm.layers))


def parse_variant(
    config: Any,
    expert_layers: Sequence[int],
    indexer: IndexerShape | None = None,
    indexer_layers: Sequence[int] = (),
) -> ModelSpec:
    """The spec of a model with latent attention and sigmoid-scored experts."""
    configs.refuse_foreign_keys(config, own_keys=[*_FIXED, "routed_scaling_factor"])
    configs.require_silu(config)
    configs.require_values(config, _FIXED)
    if configs.rope_type(config) == "llama3":
        raise ValueError(f"rope scaling 'llama3' is not supported for {config.model_type} models")
    details = GlmDetails(
        attention=_latent_shape(config),
        rope_theta=float(config.rope_parameters["rope_theta"]),
        interpolated_rope=configs.interpolated_rope(config),
        indexer=indexer,
        indexer_layers=tuple(indexer_layers),
        **msgspec.structs.asdict(deepseek_parts.mlp_details(config, expert_layers)),
        norm_eps=float(config.rms_norm_eps),
        tied_embeddings=config.tie_word_embeddings,
    )
    states = (LATENT_STATE, INDEX_STATE) if indexer else (LATENT_STATE,)
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=configs.max_positions(config),
        dtype=configs.checkpoint_dtype(config),
        max_tensor_parallel_size=details.attention.heads,
        head_weight=EMBEDDING if details.tied_embeddings else HEAD,
        states={name: Paged() for name in states},
        details=configs.checked(details),
        routing=configs.routing(config, config.n_routed_experts) if expert_layers else None,
        mtp_prefixes=deepseek_parts.mtp_prefixes(config),
        has_latent_cache=True,
        index_topk=indexer.top_k if indexer else None,
    )


def _latent_shape(config: Any) -> LatentShape:
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    # YaRN's table scales only the rotary part of a score. These models scale the whole score.
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
    return LatentShape(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        kv_rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        scale=scale,
        bias=config.attention_bias,
    )


def layers_of_kind(config: Any, key: str, kind: str, *others: str) -> list[int]:
    kinds = getattr(config, key)[: config.num_hidden_layers]
    if unknown := set(kinds) - {kind, *others}:
        raise ValueError(f"{key} holds {min(unknown)!r}, which is not supported")
    if len(kinds) < config.num_hidden_layers:
        raise ValueError(f"{key} has {len(kinds)} entries for {config.num_hidden_layers} layers")
    return [index for index, each in enumerate(kinds) if each == kind]


def without_head_dim(raw: dict[str, Any]) -> dict[str, Any]:
    """Latent attention has no use for it, but transformers may take it for the rotary width."""
    return {key: value for key, value in raw.items() if key != "head_dim"}


def without_layer_types(raw: dict[str, Any]) -> dict[str, Any]:
    """Releases have two names for the one kind of indexed layer, and each refuses one or both."""
    config = without_head_dim(raw)
    if _LAYER_TYPES.issuperset(config.get("layer_types") or ()):
        config.pop("layer_types", None)
    return config


def _standardise(raw: dict[str, Any]) -> dict[str, Any]:
    """Lists the layers' kinds, which older releases of transformers get wrong or leave out."""
    config = without_layer_types(raw)
    given = _SCHEDULE | {key: value for key, value in config.items() if value is not None}
    layers = range(given["num_hidden_layers"])
    period, offset = max(given["index_topk_freq"], 1), given["index_skip_topk_offset"]
    periodic = ["S" if max(index - offset + 1, 0) % period else "F" for index in layers]
    pattern = given["index_topk_pattern"] or periodic
    listed = {
        "indexer_types": [{"F": "full", "S": "shared"}.get(kind, kind) for kind in pattern],
        "mlp_layer_types": [
            "dense" if index < given["first_k_dense_replace"] else "sparse" for index in layers
        ],
    }
    experts = {"n_routed_experts": given["num_experts"]} if "num_experts" in given else {}
    return config | experts | {key: given.get(key, listed[key]) for key in listed}


def _parse(config: Any) -> ModelSpec:
    indexer_layers = layers_of_kind(config, "indexer_types", "full", "shared")
    if 0 not in indexer_layers:
        raise ValueError("indexer_types begins with 'shared', but no earlier layer selects")
    return parse_indexed(config, indexer_layers)


def parse_indexed(config: Any, indexer_layers: Sequence[int]) -> ModelSpec:
    """The spec of a model in which these layers have an indexer."""
    if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise ValueError(f"layer_types holds {min(unknown)!r}, which is not supported")
    if config.index_head_dim < config.qk_rope_head_dim:
        raise ValueError("index_head_dim is less than the qk_rope_head_dim that it rotates")
    indexer = IndexerShape(
        heads=config.index_n_heads, dim=config.index_head_dim, top_k=config.index_topk
    )
    expert_layers = layers_of_kind(config, "mlp_layer_types", "sparse", "dense")
    return parse_variant(config, expert_layers, indexer, indexer_layers)


FAMILY = Family(
    ("GlmMoeDsaForCausalLM",),
    _parse,
    build,
    build_mtp,
    CONFIG_KEYS,
    _standardise,
    unlisted_keys=(*UNLISTED_KEYS, *_SCHEDULE, "indexer_types"),
)
