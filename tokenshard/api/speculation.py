"""`speculative_config`, under vLLM's names."""

import enum
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import msgspec

from tokenshard.api.errors import ConfigError
from tokenshard.api.validation import check_fields
from tokenshard.utils import without_nulls

_NgramLength = Annotated[int, msgspec.Meta(ge=1, le=64)]


class Method(enum.StrEnum):
    NGRAM = "ngram"
    MTP = "mtp"
    DRAFT_MODEL = "draft_model"


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True):
    method: Method = Method.NGRAM
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    model: str | None = None
    prompt_lookup_max: _NgramLength = 4
    prompt_lookup_min: _NgramLength = 1

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, num_speculative_tokens: int) -> Self:
        """Merges the engine's two settings. Raises ConfigError if they are wrong or disagree."""
        values = without_nulls(given or {})
        if values.get("model") in ("ngram", "[ngram]"):
            values.setdefault("method", values.pop("model").strip("[]"))
        if "model" in values:
            values.setdefault("method", Method.DRAFT_MODEL)
        if str(values.get("method")).endswith("_mtp"):  # vLLM has names such as deepseek_mtp.
            values["method"] = Method.MTP
        good, bad = check_fields(
            cls, {"num_speculative_tokens": num_speculative_tokens} | values, "key"
        )
        config = cls(**good)
        problems = [problem.message for problem in bad] or [
            *config._conflicts(values, num_speculative_tokens)
        ]
        if problems:
            raise ConfigError(f"speculative_config: {'; '.join(problems)}")
        return config

    def _conflicts(self, given: Mapping[str, Any], setting: int) -> Iterator[str]:
        drafts = self.num_speculative_tokens
        if given and not drafts:
            yield "it needs num_speculative_tokens of 1 or more"
        if setting not in (0, drafts):
            yield f"it asks for {drafts} drafts, but num_speculative_tokens is {setting}"
        if (self.method is Method.DRAFT_MODEL) != bool(self.model):
            yield f"method {self.method} {'takes no' if self.model else 'needs a'} model"
        if self.method is not Method.NGRAM and any(
            key.startswith("prompt_lookup") for key in given
        ):
            yield "only method ngram takes prompt_lookup_max and prompt_lookup_min"
        if self.prompt_lookup_min > self.prompt_lookup_max:
            yield f"prompt_lookup_min exceeds prompt_lookup_max, which is {self.prompt_lookup_max}"
