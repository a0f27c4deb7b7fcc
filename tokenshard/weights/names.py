"""Maps the names that trainers give their weights to the names that the model uses.

Loading and every kind of weight update come through here, so they accept the same names.
"""

import functools
import re
from collections.abc import Callable, Sequence

from tokenshard.weights import cache_scales

Rename = Callable[[str], str | None]
"""Gives the model's name for a tensor, or None if the tensor cannot change the result.

It treats all experts alike, whatever their index.
"""

Renames = Sequence[tuple[str, str]]
"""Patterns and their replacements, which `re.sub` applies in order."""

# These wrappers put a level into the name, wherever in the model they are applied.
_WRAPPERS = {
    "module",  # DDP, DataParallel and DeepSpeed
    "_orig_mod",  # torch.compile
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",  # activation checkpointing and offloading
    "_forward_module",  # Lightning Fabric
    "pretrained_model",  # TRL's model with a value head
    "base_layer",  # PEFT's name for the layer under an adapter
    "token_adapter",  # PEFT's wrapper of an embedding, or a head, with trainable tokens
}
_ADDITIONS = [
    r"^(base_model\.model\.)+",  # PEFT
    r"\.modules_to_save(\.default(?=\.)|(\.[^.]+)?(?=\.[^.]+$))",  # the copy that PEFT trains
    r"^model\.(?=model\.|lm_head\.)",  # a training module that holds it as `self.model`
]
# A model that also takes images holds its decoder as `language_model`, a level that some releases
# of transformers save several times. A decoder that is saved without its head has neither level.
_OUTER = r"^((model|language_model)\.)*"
_DECODER = _OUTER + r"(?=(embed_tokens\w*|layers|norm|per_layer_\w+)\.)"
# Images and audio are refused, so the modules that would encode them never run.
_TOWERS = "visual|(vision|audio)_(tower|embedder)|(multi_modal|mm)_projector|embed_(vision|audio)"
_RENAMES = [
    (_DECODER, "model."),
    (_OUTER + rf"(?=(lm_head|score|mtp|{_TOWERS})\.)", ""),
    (r"\.(?=(qweight|qzeros|scales|g_idx)$)", ".weight_"),  # the parts of a weight in AWQ and GPTQ
]
# A stack of experts is a parameter and no module, but some files name it as if it were one.
_STACK_RENAME = r"(?<=\.experts\.)([a-z_]+_proj)[._]weight", r"\1"
_UNUSED = [
    r"^(v_head|value_head)\.",
    rf"^({_TOWERS})\.",
    r"\.original_module\.",  # the frozen layer that PEFT runs `modules_to_save` in place of
    # Rotary tables follow from config.json.
    r"rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$",
    # `InputScales` finds the scales of inputs, and only a checkpoint's layers have any.
    r"(\.|_proj_)(input|output|activation|q|k|v|kv|prob)_(scale(_ub)?|global_scale|zero_point)$",
]
_REFUSED = {
    r"(^|\.)(lora_|ia3_|vera_|lokr_|hada_|b?oft_|prompt_encoder|trainable_tokens_)": (
        "belongs to an adapter. Send LoRA's tensors on their own with load_lora, and merge other "
        "kinds into float32 weights with PEFT's merge_and_unload()"
    ),
    r"(^|\.)_?flat_param(_\d+)?$": (
        "is a flattened shard of FSDP. Gather whole tensors first, with a full state dict or "
        "summon_full_params()"
    ),
}


def model_name(
    given: str,
    renames: Renames = (),
    skipped: tuple[str, ...] = ("mtp.",),
    cache_tensors: tuple[str, ...] = (),
) -> str | None:
    """The model's name for a tensor, or None if the tensor cannot change the result.

    A family's own `renames` follow the common ones. Names that then begin with one of `skipped`
    are left out, as those of MTP layers are, which change only the speed. Of the tensors that
    quantise a KV cache, only the kinds in `cache_tensors` are kept.
    Raises ValueError, with the remedy, for a known kind of tensor that cannot be applied.
    """
    name = _unwrapped(given)
    for pattern, replacement in *_RENAMES, *renames, _STACK_RENAME, *cache_scales.RENAMES:
        name = re.sub(pattern, replacement, name)
    if cache_scales.is_one_of(name, cache_scales.SCALES + cache_scales.BIASES):
        is_kept = cache_scales.is_one_of(name, cache_tensors) and not name.startswith(skipped)
        return name if is_kept else None
    if name.startswith(skipped) or any(re.search(pattern, name) for pattern in _UNUSED):
        return None
    for pattern, reason in _REFUSED.items():
        if re.search(pattern, name):
            raise ValueError(f"{given} {reason}")
    return name


FIRST_EXPERT = ".experts.0."


def as_first_expert(name: str) -> tuple[str, str]:
    """The name with `FIRST_EXPERT` in place of any expert's level, and the level that it had.

    Most names of a mixture differ only in that index, so what follows from them can be cached.
    """
    head, _, tail = name.partition(".experts.")
    index, dot, rest = tail.partition(".")
    if not (dot and index.isdecimal()):
        return name, FIRST_EXPERT
    return head + FIRST_EXPERT + rest, f".experts.{index}."


def layer_names(stored: str, has_text_config: bool) -> set[str]:
    """The names by which a `quantization_config` may refer to the layer of this stored weight.

    One is the checkpoint's own. The other is the one that transformers gives the layer in memory,
    which depends on whether config.json describes a wrapper around the decoder.
    """
    first, level = as_first_expert(stored)
    return {name.replace(FIRST_EXPERT, level, 1) for name in _layer_names(first, has_text_config)}


@functools.lru_cache(maxsize=64)
def _layer_names(stored: str, has_text_config: bool) -> set[str]:
    own = re.sub(r"\.q?weight(_packed)?$", "", _unwrapped(stored))
    prefix = "model.language_model." if has_text_config and "language_model." in own else "model."
    return {own, re.sub(_DECODER, prefix, f"{own}.").removesuffix(".")}


def _unwrapped(given: str) -> str:
    name = ".".join(level for level in given.split(".") if level not in _WRAPPERS)
    for pattern in _ADDITIONS:
        name = re.sub(pattern, "", name)
    return name
