"""The tensors that hold the static scales of an FP8 KV cache."""

from torch import Tensor

KEY, VALUE, BOTH = SCALES = "k_scale", "v_scale", "kv_scale"
BIASES = "k_bias", "v_bias"

_LAYERS = "self_attn", "mixer", "attn"  # what the families call an attention layer
_LAYER = rf"(\.\d+\.(?:{'|'.join(_LAYERS)})\.)"
RENAMES = [
    # ModelOpt puts them under a projection, and vLLM under a layer of its own.
    (_LAYER + r"((k|v|qkv|kv_b)_proj|(mla_)?attn)\.(?=(k|v|kv)_(scale|bias)$)", r"\1"),
    (_LAYER + r"([kv])_proj\.output_scale$", r"\1\2_scale"),  # early llm-compressor
]


def is_one_of(name: str, kinds: tuple[str, ...] = SCALES) -> bool:
    """Whether this is an attention layer's tensor of one of these kinds."""
    layer, _, kind = name.rpartition(".")
    return kind in kinds and layer.rpartition(".")[2] in _LAYERS


def for_each_head(scales: Tensor, heads: int) -> Tensor:
    """float32 [heads], from one scale or one for each KV head, in any shape.

    Raises ValueError, with a message that continues a sentence about the tensor.
    """
    if scales.numel() not in (1, heads):
        raise ValueError(
            f"has shape {list(scales.shape)}, but the layer caches {heads} KV "
            f"head{'s' * (heads > 1)}, and takes one scale for all or one for each"
        )
    scales = scales.float().flatten()
    if not (scales.isfinite() & (scales > 0)).all():
        raise ValueError("holds a scale that is not positive and finite; calibrate it first")
    return scales.expand(heads).clone()
