"""The parts of transformers' configs that families have in common. Only the driver runs this."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from tokenshard.api.config import DType
from tokenshard.kernels.activation import Curve
from tokenshard.layers.rotary import Llama3Scaling, Rope, plain_rope
from tokenshard.protocol.model import ModelSpec, Routing
from tokenshard.protocol.states import Paged, PerSequence, StateSpec

# Keys that change the maths in some engine or in a checkpoint's own code, with the value at which
# each changes nothing. transformers keeps them without a word even where its model ignores them.
NEUTRAL_VALUES: dict[str, Any] = {
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "clip_qkv": None,
    "dim_model_base": None,
    "dual_chunk_attention_config": {},
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "interleaved_sliding_window": None,
    "is_causal": True,
    "llama_4_scaling": {},
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": [],
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "qk_layernorm": False,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleave": False,
    "rope_interleaved": False,
    "rope_local_base_freq": None,
    "rope_traditional": False,
    "rotary_pct": 1,
    "routed_scaling_factor": 1,
    "scale_depth": None,
    "scale_emb": 1,
    "scoring_func": "softmax",
    "sliding_window_pattern": None,
    "use_dynamic_ntk": False,
    "use_logn_attn": False,
}
_NEUTRAL_ROPE_VALUES: dict[str, Any] = {
    "alpha": None,
    "apply_yarn_scaling": True,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "llama_4_scaling_beta": 0,
    "partial_rotary_factor": 1,
}
COMMON_KEYS = {  # Every `Family.config_keys` starts from these.
    "query_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "interpolated_rope": "rope_scaling (or rope_parameters)",
    "renormalise": "norm_topk_prob",
    "expert_width": "moe_intermediate_size",
}
_PLAIN_CURVES = {
    "gelu": Curve.GELU_ERF,
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], Curve.GELU_TANH),
    "relu2": Curve.SQUARED_RELU,
    "silu": Curve.SILU,
}
_OLDER_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}
_ANY_ROPE = (
    *("rope_type", "type", "rope_theta", "mrope_section", "mrope_interleaved"),
    *_NEUTRAL_ROPE_VALUES,
)
_SCALED_ROPE = *_ANY_ROPE, "factor", "original_max_position_embeddings"
ROPE_KEYS = {  # The supported kinds of scaling, with the keys that each may have.
    "default": _ANY_ROPE,
    "dynamic": _SCALED_ROPE,
    "linear": _SCALED_ROPE,
    "llama3": (*_SCALED_ROPE, "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *_SCALED_ROPE,
        *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def refuse_foreign_keys(config: Any, own_keys: Collection[str] = ()) -> None:
    """Name a key that asks for maths which this config's family does not have."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Engines disagree on whether attn_factor also multiplies an attention_factor that is stated.
    if rope.get("rope_type") == "yarn" and rope.get("attention_factor") is None:
        own_keys = *own_keys, "attn_factor"
    for given, neutral in (
        (config.to_dict(), NEUTRAL_VALUES),
        (rope, _NEUTRAL_ROPE_VALUES),
    ):
        for key, harmless in neutral.items():
            if given.get(key) not in (None, harmless) and key not in own_keys:
                raise ValueError(
                    f"{key}={given[key]!r} changes the maths in a way that is not supported for "
                    f"{config.model_type} models"
                )


def require_silu(config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"hidden_act {config.hidden_act!r} is not supported; 'silu' is")


def require_gelu(config: Any) -> None:
    if (given := config.hidden_activation) != "gelu_pytorch_tanh":
        raise ValueError(f"hidden_activation {given!r} is not supported; 'gelu_pytorch_tanh' is")


def plain_curve(config: Any, key: str) -> Curve:
    """The activation of an MLP without a gate."""
    if (given := getattr(config, key)) not in _PLAIN_CURVES:
        raise ValueError(f"{key} {given!r} is not supported; {', '.join(_PLAIN_CURVES)} are")
    return _PLAIN_CURVES[given]


def require_values(config: Any, values: Mapping[str, Any]) -> None:
    """A config may leave these keys out, but may give them no other values."""
    for key, value in values.items():
        if (given := getattr(config, key, value)) != value:
            raise ValueError(f"{key}={given!r} is not supported; {value!r} is")


def require_groups(heads: int, shared: int) -> None:
    if shared < 1 or heads % shared:
        raise ValueError(f"{heads} heads cannot be grouped over {shared} key heads")


def checked(details: msgspec.Struct) -> dict[str, Any]:
    """A family's settings as `ModelSpec.details`, if they lie in their fields' ranges."""
    values = msgspec.to_builtins(details)
    msgspec.convert(values, type(details))
    return values


def checkpoint_dtype(config: Any) -> DType:
    name = str(config.dtype).removeprefix("torch.")
    return DType(name) if name in list(DType) else DType.FLOAT32


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, from `layer_types`."""
    if unknown := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types holds {min(unknown)!r}, which is not supported")
    return [config.sliding_window if t == "sliding_attention" else None for t in config.layer_types]


def same_window(config: Any, window: int | None) -> list[int | None]:
    """Each layer's window, for a family whose layers all have this one."""
    kind = "sliding_attention" if window else "full_attention"
    if set(getattr(config, "layer_types", None) or ()) - {kind}:
        raise ValueError(
            f"layer_types other than {kind!r} are not supported for {config.model_type}"
        )
    return [window] * config.num_hidden_layers


def hybrid_layer_types(given: Sequence[str], *others: str) -> tuple[str, ...]:
    """The kinds of layer by their present names, if each is full attention or one of `others`."""
    kinds = tuple(_OLDER_LAYER_TYPES.get(kind, kind) for kind in given)
    if unknown := set(kinds) - {"full_attention", *others}:
        raise ValueError(f"layer_types holds {min(unknown)!r}, which is not supported")
    return kinds


def hybrid_states(
    kinds: Sequence[str], recurrent: str, state_bytes: int, kv_width: int
) -> dict[str, StateSpec]:
    """The states of layers with full attention, and of those of the kind `recurrent`.

    Each of the first has keys `kv_width` wide, and each of the second about `state_bytes` of state.
    """
    token_bytes = kinds.count("full_attention") * 2 * kv_width * 2
    tokens = kinds.count(recurrent) * state_bytes // max(token_bytes, 1)
    states: dict[str, StateSpec] = {
        "full_attention": Paged(),
        recurrent: PerSequence(kv_tokens=tokens),
    }
    return {kind: states[kind] for kind in kinds if kind in states}


def step_limits(config: Any) -> tuple[float, float | None]:
    """The least and the most that Mamba-2's step may be. JSON has no infinity, so that is None."""
    least, most = map(float, getattr(config, "time_step_limit", None) or (0, math.inf))
    return least, most if most < math.inf else None


def routing(config: Any, experts: int | None, top_k_key: str = "num_experts_per_tok") -> Routing:
    top_k = getattr(config, top_k_key)
    if not 1 <= (top_k or 0) <= (experts or 0):
        raise ValueError(f"{top_k_key}={top_k} cannot be chosen from {experts} experts")
    if (experts or 0) > 2**16:
        raise ValueError(f"{experts} experts are not supported; up to {2**16} are")
    return Routing(config.num_hidden_layers, experts or 0, top_k)


def extended(
    spec: ModelSpec, details: msgspec.Struct, routing: Routing | None = None, **changes: Any
) -> ModelSpec:
    """`spec` with experts, with `changes`, and with more settings, whose ranges are checked."""
    joined = spec.details | checked(details)
    return msgspec.structs.replace(spec, details=joined, routing=routing, **changes)


def with_rope(config: Any, parameters: Mapping[str, Any]) -> Any:
    """A copy of a config with these `rope_parameters`, such as those of one kind of its layers."""
    changed = copy.copy(config)
    changed.rope_parameters = dict(parameters)
    return changed


def rope_type(config: Any) -> str:
    """The kind of scaling. Dynamic scaling counts as none: it begins past the longest sequence."""
    kind = config.rope_parameters.get("rope_type")
    if kind is None:
        raise ValueError("rope_parameters that differ between layers are not supported")
    if kind not in ROPE_KEYS:
        raise ValueError(f"rope scaling {kind!r} is not supported; {', '.join(ROPE_KEYS)} are")
    return "default" if kind == "dynamic" else kind


def llama3_scaling(config: Any) -> Llama3Scaling | None:
    scaled = rope_type(config) == "llama3"
    return msgspec.convert(config.rope_parameters, Llama3Scaling) if scaled else None


def interpolated_rope(config: Any) -> Rope | None:
    """The frequencies of YaRN or linear scaling, as transformers works them out."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (kind := rope_type(config)) not in ("linear", "yarn"):
        return None
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
    if not frequencies.isfinite().all():
        raise ValueError(f"{kind} rope scaling with {config.rope_parameters} has no finite angles")
    # transformers ignores this key. In YaRN's own code and in vLLM, it multiplies the factor.
    if (multiplier := config.rope_parameters.get("attn_factor")) is not None:
        factor *= multiplier
    return Rope(tuple(frequencies.tolist()), float(factor))


def rope(config: Any, dim: int) -> Rope:
    """The frequencies of `dim` rotating dimensions, with any scaling."""
    scaling, theta = llama3_scaling(config), config.rope_parameters["rope_theta"]
    if not theta > 0:
        raise ValueError(f"rope_theta is {theta}, not above 0")
    return interpolated_rope(config) or plain_rope(dim, float(theta), scaling)


def long_rope(config: Any, length: int) -> Rope:
    """The frequencies that LongRoPE has for a sequence of this length."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, factor = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=length)
    return Rope(tuple(frequencies.tolist()), float(factor))


def max_positions(config: Any) -> int:
    """As in vLLM, interpolation stretches the length that the model was trained at."""
    rope, stated = config.rope_parameters, config.max_position_embeddings
    if rope_type(config) not in ("linear", "yarn") or not rope["factor"]:
        return stated
    return max(stated, int(rope.get("original_max_position_embeddings", stated) * rope["factor"]))
