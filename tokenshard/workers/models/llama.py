"""The Llama family, which Mistral, Qwen2 and Qwen3 vary by a window, biases and head norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenshard.kernels.interface import Batch, HeadNorm, KVCache
from tokenshard.schema.model import ModelSpec
from tokenshard.workers.layers import Columns, Layers
from tokenshard.workers.models.rotary import rotary_table


class Attention:
    def __init__(
        self, layers: Layers, name: str, spec: ModelSpec, rotary: Tensor, window: int | None
    ) -> None:
        self._kernels, self._rotary, self._window = layers.kernels, rotary, window
        dim, hidden = spec.head_dim, spec.hidden_size
        self.heads, queries, kv = layers.heads(spec.query_heads, spec.kv_heads, dim)
        parts = [
            Columns(f"{name}.q_proj", spec.query_heads * dim, queries),
            Columns(f"{name}.k_proj", spec.kv_heads * dim, kv),
            Columns(f"{name}.v_proj", spec.kv_heads * dim, kv),
        ]
        self._qkv = layers.fan_out(parts, hidden, spec.qkv_bias)
        widths = [heads * dim for heads in layers.split(spec.query_heads)]
        self._out = layers.fan_in(f"{name}.o_proj", widths, hidden, spec.output_bias)
        self._norm = None
        if spec.head_norm:
            query, key = (layers.vector(f"{name}.{part}_norm.weight", dim) for part in "qk")
            self._norm = HeadNorm(query, key, spec.norm_eps)

    def __call__(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        kernels, heads = self._kernels, self.heads
        queries = kernels.rope_and_cache(
            self._qkv(x), self._rotary, self._norm, heads, batch, cache
        )
        return self._out(kernels.attention(queries, heads, batch, cache, self._window))


class FeedForward:
    def __init__(self, layers: Layers, name: str, spec: ModelSpec) -> None:
        self._kernels = layers.kernels
        width, hidden = spec.intermediate_size, spec.hidden_size
        parts = [layers.columns(f"{name}.{part}_proj", width) for part in ("gate", "up")]
        self._gate_up = layers.fan_out(parts, hidden, spec.mlp_bias)
        self._down = layers.fan_in(f"{name}.down_proj", layers.split(width), hidden, spec.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.silu_mul(self._gate_up(x)))


class Block:
    def __init__(self, layers: Layers, index: int, spec: ModelSpec, rotary: Tensor) -> None:
        name, size, eps = f"model.layers.{index}", spec.hidden_size, spec.norm_eps
        self._attention_norm = layers.norm(f"{name}.input_layernorm", size, eps)
        self.attention = Attention(layers, f"{name}.self_attn", spec, rotary, spec.windows[index])
        self._feed_forward_norm = layers.norm(f"{name}.post_attention_layernorm", size, eps)
        self._feed_forward = FeedForward(layers, f"{name}.mlp", spec)

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        x = self.attention(self._attention_norm(x, residual), batch, cache)
        return self._feed_forward(self._feed_forward_norm(x, residual))


class Llama:
    def __init__(self, layers: Layers, spec: ModelSpec, max_length: int) -> None:
        vocab, hidden = spec.vocab_size, spec.hidden_size
        rotary = rotary_table(spec, max_length).to(layers.device)
        self._embed = layers.embedding("model.embed_tokens", vocab, hidden)
        self._blocks = [Block(layers, index, spec, rotary) for index in range(len(spec.windows))]
        self._norm = layers.norm("model.norm", hidden, spec.norm_eps)
        tied = spec.tied_embeddings
        self.aliases = {"lm_head.weight": "model.embed_tokens.weight"} if tied else {}
        self.head = layers.head("model.embed_tokens" if tied else "lm_head", vocab, hidden)
        self.cached_heads = [block.attention.heads for block in self._blocks]

    def __call__(self, tokens: Tensor, batch: Batch, caches: Sequence[KVCache]) -> Tensor:
        """Final hidden states [rows, hidden], from token ids [rows]."""
        x = self._embed(tokens)
        residual = torch.zeros_like(x)
        for block, cache in zip(self._blocks, caches, strict=True):
            x = block(x, residual, batch, cache)
        return self._norm(x, residual)
