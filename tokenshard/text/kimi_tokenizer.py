"""The tokenizer of Kimi and Moonlight, which is published as tiktoken's ranks and a class."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tokenshard.api.errors import ConfigError

CLASSES = "tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer"
RANKS = "tiktoken.model"

_RESERVED = 256  # These ids follow the ranks, and tokenizer_config.json names some of them.
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)


def converted(folder: Path, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The JSON files of a tokenizer with the same ids. `settings` is tokenizer_config.json."""
    try:
        backend = _byte_pairs((folder / RANKS).read_bytes())
        named = {int(id_): token for id_, token in settings["added_tokens_decoder"].items()}
        first = backend.get_vocab_size()
        for id_ in range(first, first + _RESERVED):
            token = named.get(id_, {"content": f"<|reserved_token_{id_}|>"})
            is_special = token.get("special", False)
            backend.add_tokens([tokenizers.AddedToken(token["content"], special=is_special)])
        if any(backend.id_to_token(id_) != token["content"] for id_, token in named.items()):
            raise ValueError(f"the ids of its added tokens do not follow the {first} ranks")
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"cannot load the tokenizer of {folder / RANKS}: {error!r}") from error
    plain = {key: value for key, value in settings.items() if key != "auto_map"}
    return {
        "tokenizer.json": json.loads(backend.to_str()),
        "tokenizer_config.json": plain | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }


def _byte_pairs(file: bytes) -> tokenizers.Tokenizer:
    """tiktoken joins the two neighbours that give the token of the lowest rank, which is its id."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    spelling, fields = bytes_to_unicode(), file.split()
    ranks = {
        base64.b64decode(piece).decode("latin-1").translate(spelling): int(rank)
        for piece, rank in zip(fields[::2], fields[1::2], strict=True)
    }
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex("|".join(_WORDS)), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend
