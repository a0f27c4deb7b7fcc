"""Maps the names that trainers give their weights to the names that the model uses.

Loading and every kind of weight update come through here, so they accept the same names.
"""

import re
from collections.abc import Callable, Sequence

Rename = Callable[[str], str | None]
"""Gives the model's name for a tensor, or None if the tensor cannot change the result."""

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
}
_RENAMES = [
    (r"^(base_model\.model\.)+", ""),  # PEFT
    (r"\.modules_to_save(\.[^.]+)?(?=\.[^.]+$)", ""),  # the copy of a layer that PEFT trains
    (r"^model\.(?=model\.|lm_head\.)", ""),  # a training module that holds it as `self.model`
    # The next two are for a text model inside a model that also takes images.
    (r"^(model\.language_model|language_model(\.model)?)\.(?=embed_tokens|layers|norm)", "model."),
    (r"^language_model\.(?=lm_head\.)", ""),
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),  # the decoder, saved without its head
]
_UNUSED = [
    r"^(v_head|value_head)\.",
    r"^(model\.)?visual\.",  # Images are refused, so a vision tower never runs.
    r"\.original_module\.",  # the frozen layer that PEFT runs `modules_to_save` in place of
    # Rotary tables follow from config.json.
    r"rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$",
    # These scales quantise activations and the KV cache, which the engine never does.
    r"\.(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)$",
]
_REFUSED = {
    r"(^|\.)(lora_|ia3_|vera_|lokr_|hada_|b?oft_|prompt_encoder|trainable_tokens_)": (
        "belongs to an adapter, and adapters are not applied. Merge it into the weights with "
        "PEFT's merge_and_unload(), or call merge_adapter() and leave out the adapter's tensors"
    ),
    r"(^|\.)_?flat_param(_\d+)?$": (
        "is a flattened shard of FSDP. Gather whole tensors first, with a full state dict or "
        "summon_full_params()"
    ),
}


def model_name(
    given: str, renames: Renames = (), skipped: tuple[str, ...] = ("mtp.",)
) -> str | None:
    """The model's name for a tensor, or None if the tensor cannot change the result.

    A family's own `renames` follow the common ones. Names that then begin with one of `skipped`
    are left out, as those of MTP layers are, which change only the speed.
    Raises ValueError, with the remedy, for a known kind of tensor that cannot be applied.
    """
    name = ".".join(level for level in given.split(".") if level not in _WRAPPERS)
    for pattern, replacement in *_RENAMES, *renames:
        name = re.sub(pattern, replacement, name)
    if name.startswith(skipped) or any(re.search(pattern, name) for pattern in _UNUSED):
        return None
    for pattern, reason in _REFUSED.items():
        if re.search(pattern, name):
            raise ValueError(f"{given} {reason}")
    return name
