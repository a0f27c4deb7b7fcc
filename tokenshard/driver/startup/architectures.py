"""From config.json to a model's spec, if a family computes what the checkpoint's class would."""

import difflib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from tokenshard.api.config import DType
from tokenshard.api.errors import ConfigError
from tokenshard.layers.transformer import SCORE
from tokenshard.models import FAMILIES
from tokenshard.models.family import Family
from tokenshard.protocol.model import ModelSpec, ScoreHead

# torch gives a model that it shards or parametrises a new class, with these before the name.
_ADDED_BY_TORCH = re.compile("^(FSDP|Parametrized)+")
# The entries of `auto_map` that take the place of a language model's code.
_MODEL_CLASSES = re.compile("Auto(Config|Model(For(CausalLM|ImageTextToText|MultimodalLM))?)")
_SCORED = "forsequenceclassification"
_HEAD = re.compile(f"(text)?({_SCORED}|forcausallm|forconditionalgeneration|lmheadmodel)$")


def spec_of(raw: dict[str, Any], path: Path, max_model_len: int | None = None) -> ModelSpec:
    """`raw` is the content of config.json, and `path` is for messages."""
    model_type = model_type_of(raw, path)
    family = FAMILIES[model_type]
    _refuse_own_code(raw, family, path)
    config = {key: value for key, value in raw.items() if key != "auto_map"}
    try:
        resolved = _resolve(family.standardise(config | {"model_type": model_type}))
        spec = family.parse(resolved)
        if family.parse_long and (max_model_len or 0) > spec.max_positions:
            spec = family.parse_long(resolved)
        # Some quantised copies of Gemma state float16, and gpt-oss states no dtype at all.
        overflows = family.overflows_float16 and spec.dtype is DType.FLOAT16
        is_stated = resolved.dtype or resolved.get_text_config().dtype
        if overflows or (raw.get("quantization_config") and not is_stated):
            spec = msgspec.structs.replace(spec, dtype=DType.BFLOAT16)
        return _with_score_head(spec, resolved) if _has_score_head(raw) else spec
    except Exception as error:  # transformers raises errors of many kinds
        raise ConfigError(f"cannot use {path}: {error}") from error


def model_type_of(raw: dict[str, Any], path: Path) -> str:
    """The model's key in `FAMILIES`.

    As in vLLM, the architecture decides for a type that transformers lacks, such as Kimi K2's.
    """
    import transformers  # takes seconds, so not before it is needed

    given, classes = str(raw.get("model_type")), _classes(raw)
    # A family lists no class with a score head, whose name differs from its own in the end alone.
    scored = {_HEAD.sub("", name) for name in classes if name.endswith(_SCORED)}
    fitting = [
        model_type
        for model_type, family in FAMILIES.items()
        if any(
            name.lower() in classes or _HEAD.sub("", name.lower()) in scored
            for name in family.architectures
        )
    ]
    if given in FAMILIES and (given in fitting or not classes):
        model_type = given
    elif fitting and given not in FAMILIES and given not in transformers.CONFIG_MAPPING:
        # A family with a wrapper has one type for that, and one for the decoder alone.
        decoders = [model_type for model_type in fitting if model_type.endswith("_text")]
        model_type = decoders[0] if decoders and "text_config" not in raw else fitting[0]
    else:
        raise _unsupported(raw, bool(fitting), path)
    require_transformers(FAMILIES[model_type].oldest_transformers, f"the {model_type} in {path}")
    return model_type


def require_transformers(oldest: tuple[int, ...], subject: object) -> None:
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < oldest:
        raise ConfigError(
            f"reading {subject} takes transformers {'.'.join(map(str, oldest))} or later, and "
            f"{transformers.__version__} is installed"
        )


def _classes(raw: dict[str, Any]) -> set[str]:
    """The names in `architectures`, in lower case."""
    named = raw.get("architectures") or []
    listed = named if isinstance(named, list) else [named]
    return {_ADDED_BY_TORCH.sub("", str(name)).lower() for name in listed}


def _has_score_head(raw: dict[str, Any]) -> bool:
    return any(name.endswith(_SCORED) for name in _classes(raw))


def _with_score_head(spec: ModelSpec, config: Any) -> ModelSpec:
    if config.num_labels < 1:
        raise ValueError("a score head needs one label or more")
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    pad = getattr(config.get_text_config(), "pad_token_id", None)
    return spec.with_score_head(ScoreHead(labels, config.problem_type, pad), SCORE)


def _unsupported(raw: dict[str, Any], is_known_class: bool, path: Path) -> ConfigError:
    model_type, named = str(raw.get("model_type")), raw.get("architectures")
    if is_known_class:
        return ConfigError(
            f"model_type {model_type!r} and architectures {named} in {path} name different "
            "models; correct the wrong one, there or with hf_overrides"
        )
    message = (
        f"unsupported architecture {named or model_type} (model_type {model_type!r}) in {path}"
    )
    if family := FAMILIES.get(model_type):
        plain = json.dumps({"architectures": family.architectures[:1]})
        return ConfigError(
            f"{message}: a class of its own may compute anything. If it computes what "
            f"{family.architectures[0]} does, set hf_overrides to {plain}"
        )
    nearest = _nearest(raw)
    return ConfigError(
        f"{message}. The nearest that is supported is {FAMILIES[nearest].architectures[0]} "
        f"(model_type {nearest!r}), and docs/models.md lists them all"
    )


def _nearest(raw: dict[str, Any]) -> str:
    """The supported `model_type` with the most similar name and keys."""
    from transformers import CONFIG_MAPPING

    def keys(config: dict[str, Any]) -> set[str]:
        text = config.get("text_config")
        return {*config, *(text if isinstance(text, dict) else ())}

    def likeness(model_type: str) -> float:
        given, own = keys(raw), keys(CONFIG_MAPPING[model_type]().to_diff_dict())
        name = str(raw.get("model_type"))
        match = difflib.SequenceMatcher(None, name, model_type)
        # Short names have a few letters in common by chance.
        is_kin = match.find_longest_match().size >= min(len(model_type), 4)
        return len(given & own) / len(given | own) + is_kin * match.ratio()

    return max((name for name in FAMILIES if name in CONFIG_MAPPING), key=likeness)


def _refuse_own_code(raw: dict[str, Any], family: Family, path: Path) -> None:
    for config in raw, raw.get("text_config"):
        classes = config.get("auto_map") if isinstance(config, dict) else None
        for key, code in classes.items() if isinstance(classes, dict) else ():
            # Code in another repository is named as OWNER/NAME--module.Class.
            is_built_in = str(code).rpartition("--")[2] in family.published_code
            is_scorer = key.lower().endswith(_SCORED) and _has_score_head(raw)
            if (is_scorer or _MODEL_CLASSES.fullmatch(key)) and not is_built_in:
                raise ConfigError(
                    f"{path} names code of its own in auto_map ({code}), and code in a checkpoint "
                    f"is never run. If it computes what {family.architectures[0]} does, remove "
                    'auto_map, or for the main model set hf_overrides to {"auto_map": null}'
                )


def _resolve(raw: dict[str, Any]) -> Any:
    """The config as transformers loads it, with each family's defaults and older spellings.

    Only `from_pretrained` applies all its rules, such as that `layer_types` makes a Mistral a
    Ministral. It reads a file, and takes no byte order mark, so it is given a clean copy.
    """
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
