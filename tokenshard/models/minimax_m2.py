"""MiniMax-M2: OLMoE's block, with half of each head rotated and a sigmoid router."""

from typing import Any

from tokenshard.layers.experts import SigmoidScoring
from tokenshard.models import config as configs
from tokenshard.models import llama, mixtral, olmoe
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec

# Published configs state these keys, and transformers ignores them.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


def _standardise(raw: dict[str, Any]) -> dict[str, Any]:
    """Older releases of transformers ignore `rotary_dim`, and would rotate whole heads."""
    if not raw.get("rotary_dim") or not raw.get("head_dim"):
        return raw
    return {"partial_rotary_factor": raw["rotary_dim"] / raw["head_dim"]} | raw


def _parse(config: Any) -> ModelSpec:
    configs.require_values(config, _FIXED)
    if set(getattr(config, "attn_type_list", None) or ()) - {1}:
        raise ValueError("attn_type_list may hold only 1, which stands for full attention")
    windows, own_keys = configs.same_window(config, None), ["partial_rotary_factor", "scoring_func"]
    spec = llama.parse_variant(config, windows, own_keys=own_keys)
    details = olmoe.OlmoeDetails(renormalise=True, scoring=SigmoidScoring(1, 1, 1.0))
    return configs.extended(spec, details, configs.routing(config, config.num_local_experts))


FAMILY = Family(
    ("MiniMaxM2ForCausalLM",),
    _parse,
    olmoe.build,
    config_keys=llama.CONFIG_KEYS,
    standardise=_standardise,
    unlisted_keys=("rotary_dim",),
    published_code=(
        "configuration_minimax_m2.MiniMaxM2Config",
        "modeling_minimax_m2.MiniMaxM2ForCausalLM",
    ),
    renames=[*mixtral.FAMILY.renames, (r"\.mlp\.(?=e_score_correction_bias)", ".mlp.gate.")],
)
