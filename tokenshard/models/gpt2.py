"""GPT-2: learned positions, layer norms and a plain MLP. Its matrices lie as [inputs, outputs]."""

from typing import Any

import msgspec

from tokenshard.api.config import Positive
from tokenshard.kernels.activation import Activation, Curve
from tokenshard.layers.attention import Attention, AttentionSpec
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import PositionEmbedding
from tokenshard.layers.mlp import MLP
from tokenshard.layers.norm import LayerNorm
from tokenshard.layers.transformer import EMBEDDING, HEAD, PreNormBlock, Transformer
from tokenshard.models import config as configs
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.states import Paged
from tokenshard.weights.mapper import View, fused


class GPT2Details(msgspec.Struct, frozen=True, kw_only=True):
    """These have the names that they have in config.json."""

    n_layer: Positive
    n_head: Positive
    n_inner: Positive
    activation_function: Curve
    layer_norm_epsilon: float
    scale_attn_weights: bool
    scale_attn_by_inverse_layer_idx: bool


def _build(context: Context, spec: ModelSpec) -> Transformer:
    gpt, hidden = msgspec.convert(spec.details, GPT2Details), spec.hidden_size
    dim, activation = hidden // gpt.n_head, Activation(gpt.activation_function, gated=False)

    def norm(name: str) -> LayerNorm:
        return LayerNorm(context, name, hidden, gpt.layer_norm_epsilon, bias=True)

    def block(name: str, index: int) -> PreNormBlock:
        scale = dim**-0.5 if gpt.scale_attn_weights else 1.0
        kind = AttentionSpec(
            state="full_attention",
            query_heads=gpt.n_head,
            kv_heads=gpt.n_head,
            head_dim=dim,
            scale=scale / (index + 1) if gpt.scale_attn_by_inverse_layer_idx else scale,
            rope=None,
            qkv_bias=True,
            output_bias=True,
        )
        attention = Attention(context, f"{name}.attn", hidden, kind)
        mlp = MLP(context, f"{name}.mlp", hidden, gpt.n_inner, activation, bias=True)
        return PreNormBlock(norm(f"{name}.ln_1"), attention, norm(f"{name}.ln_2"), mlp)

    blocks = [block(f"model.layers.{index}", index) for index in range(gpt.n_layer)]
    learned = PositionEmbedding(context, "model.embed_positions.weight", spec.max_positions, hidden)
    return Transformer(context, spec, blocks, norm("model.norm"), positions=learned)


def _parse(config: Any) -> ModelSpec:
    configs.refuse_foreign_keys(config)
    configs.require_values(config, {"add_cross_attention": False})
    if config.n_embd % (2 * config.n_head):
        raise ValueError(f"n_embd={config.n_embd} does not give {config.n_head} heads of even size")
    given = {key: getattr(config, key) for key in GPT2Details.__struct_fields__}
    given["n_inner"] = config.n_inner or 4 * config.n_embd
    given["activation_function"] = configs.plain_curve(config, "activation_function")
    return ModelSpec(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        max_positions=config.n_positions,
        dtype=configs.checkpoint_dtype(config),
        max_tensor_parallel_size=config.n_head,
        head_weight=EMBEDDING if config.tie_word_embeddings else HEAD,
        states={"full_attention": Paged()},
        details=configs.checked(msgspec.convert(given, GPT2Details)),
    )


FAMILY = Family(
    ("GPT2LMHeadModel",),
    _parse,
    _build,
    renames=[
        (r".*\.attn\.(masked_)?bias$", "causal_mask"),
        (r"^(transformer\.)?h\.", "model.layers."),
        (r"^(transformer\.)?wte\.", "model.embed_tokens."),
        (r"^(transformer\.)?wpe\.", "model.embed_positions."),
        (r"^(transformer\.)?ln_f\.", "model.norm."),
    ],
    views=lambda spec: [
        *fused("attn.c_attn", ("q_proj", 1), ("k_proj", 1), ("v_proj", 1), transposed=True),
        View("attn.o_proj", "attn.c_proj", transposed=True),
        View("mlp.up_proj", "mlp.c_fc", transposed=True),
        View("mlp.down_proj", "mlp.c_proj", transposed=True),
    ],
    unused=lambda spec: ("causal_mask",),
)
