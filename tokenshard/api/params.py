"""A request's settings. docs/sampling.md gives the rules and the order of processing."""

import copy
import enum
from typing import Annotated, Any, Self

import msgspec

from tokenshard.api.validation import doc

FLOAT32_MAX = 3.4028234e38
FLOAT32_TINY = 1.1754944e-38

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
CountOrAll = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
Word = Annotated[str, msgspec.Meta(min_length=1)]
TokenIds = Annotated[list[int], msgspec.Meta(min_length=1)]
Bias = Annotated[float, msgspec.Meta(ge=-FLOAT32_MAX, le=FLOAT32_MAX)]


class LogprobsMode(enum.StrEnum):
    RAW_LOGPROBS = "raw_logprobs"
    RAW_LOGITS = "raw_logits"
    PROCESSED_LOGPROBS = "processed_logprobs"
    PROCESSED_LOGITS = "processed_logits"

    @property
    def processed(self) -> bool:
        return self in (self.PROCESSED_LOGPROBS, self.PROCESSED_LOGITS)

    @property
    def normalised(self) -> bool:
        return self in (self.RAW_LOGPROBS, self.PROCESSED_LOGPROBS)


class RequestOutputKind(enum.IntEnum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class StructuredOutputsParams(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The form that the output must have. Give exactly one of the first five fields."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    grammar: str | None = None  # Lark or GBNF
    disable_any_whitespace: bool = False
    whitespace_pattern: Word | None = None


class SamplingParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """How to sample a request and what to report. Submitting it checks it and takes a copy."""

    n: Annotated[int, doc("Choices to generate; the prompt runs once.", ge=1, le=16384)] = 1
    seed: Annotated[
        Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None,
        doc("Choice i uses seed + i. By default one is drawn, and each choice reports its own."),
    ] = None
    temperature: Annotated[float, doc("0 is greedy.", ge=0)] = 1.0
    top_k: Annotated[int, doc("Keep the k best tokens; 0 and -1 keep all.", ge=-1)] = 0
    top_p: Annotated[float, doc("Keep the best tokens up to this mass.", gt=0, le=1)] = 1.0
    min_p: Annotated[
        float, doc("Drop tokens less likely than this share of the best.", ge=0, le=1)
    ] = 0.0

    repetition_penalty: Annotated[
        float, doc("Scales tokens of the prompt or output.", ge=FLOAT32_TINY, le=FLOAT32_MAX)
    ] = 1.0
    frequency_penalty: Annotated[
        float, doc("Subtracted for each time a token was output.", ge=-2, le=2)
    ] = 0.0
    presence_penalty: Annotated[
        float, doc("Subtracted once from a token that was output.", ge=-2, le=2)
    ] = 0.0
    logit_bias: Annotated[dict[int, Bias] | None, doc("Added to these tokens' logits.")] = None
    allowed_token_ids: Annotated[TokenIds | None, doc("Draw from these tokens only.")] = None
    bad_words: Annotated[list[Word] | None, doc("Never output these words.")] = None
    structured_outputs: Annotated[
        StructuredOutputsParams | None, doc("A JSON schema, regex, choice or grammar to follow.")
    ] = None

    max_tokens: Annotated[
        Annotated[int, msgspec.Meta(ge=1)] | None, doc("The most tokens to generate.")
    ] = 16
    min_tokens: Annotated[Count, doc("Generate this many tokens before anything may stop.")] = 0
    stop: Annotated[Word | list[Word] | None, doc("End at the first of these strings.")] = None
    stop_token_ids: Annotated[list[int] | None, doc("End at these tokens, as at EOS.")] = None
    ignore_eos: Annotated[bool, doc("Go on past EOS.")] = False

    logprobs_mode: Annotated[LogprobsMode | None, doc("Which scores to report.")] = None
    logprobs: Annotated[
        CountOrAll | None, doc("Score each token and this many of the best; -1 is all.")
    ] = None
    logprob_token_ids: Annotated[
        TokenIds | None, doc("Score and rank these tokens, in place of the best.")
    ] = None
    prompt_logprobs: Annotated[CountOrAll | None, doc("As logprobs, for the prompt.")] = None
    prompt_logprob_start: Annotated[
        Count | None, doc("Score only the prompt tokens after this position.")
    ] = None
    prompt_logprob_token_ids: Annotated[
        list[list[int]] | None, doc("Per scored prompt position, tokens to score; -1 pads.")
    ] = None
    return_sampling_mask: Annotated[
        bool | None, doc("Report the ids each token was drawn from, and its probability.")
    ] = None
    return_prompt_logits: Annotated[bool, doc("Report the prompt's raw logits.")] = False
    return_sample_logits: Annotated[bool, doc("Report each token's raw logits.")] = False
    return_routed_experts: Annotated[
        bool | None, doc("Report each token's experts. Needs enable_return_routed_experts.")
    ] = None
    routed_experts_prompt_start: Annotated[
        Count | None, doc("Leave out the experts of this many leading prompt tokens.")
    ] = None

    trace_decode_token_ids: Annotated[
        TokenIds | None, doc("Force this output, and report it as if drawn.")
    ] = None
    trace_sampling_mask: Annotated[
        list[TokenIds] | None, doc("Per traced token, the ids to keep in place of the filters.")
    ] = None

    detokenize: Annotated[bool, doc("Report text as well as ids.")] = True
    skip_special_tokens: Annotated[bool, doc("Leave special tokens out of the text.")] = True
    include_stop_str_in_output: Annotated[bool, doc("Keep what stopped a choice.")] = False
    output_kind: Annotated[RequestOutputKind, doc("What each item of a stream holds.")] = (
        RequestOutputKind.CUMULATIVE
    )
    truncate_prompt_tokens: Annotated[
        CountOrAll | None, doc("Keep the prompt's last k tokens; -1 keeps as many as fit.")
    ] = None
    skip_reading_prefix_cache: Annotated[bool | None, doc("Compute the whole prompt.")] = None
    extra_args: Annotated[dict[str, Any] | None, doc("Arguments for extensions.")] = None
    spaces_between_special_tokens: Annotated[
        bool, doc("Has no effect: no space is ever added to the text.")
    ] = True

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def __hash__(self) -> int:
        """vLLM's scripts assign to fields, and ours may use parameters as a dict's keys."""
        return hash(msgspec.structs.astuple(self))
