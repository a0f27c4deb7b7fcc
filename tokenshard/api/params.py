"""A request's settings. docs/sampling.md gives the rules and the order of processing."""

import copy
import enum
from typing import Annotated, Any, Self

import msgspec

from tokenshard.api.fields import Heading, doc

FLOAT32_MAX = 3.4028234e38
FLOAT32_TINY = 1.1754944e-38

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
CountOrAll = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
Seed = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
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


class TruncationSide(enum.StrEnum):
    LEFT = "left"
    RIGHT = "right"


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

    n: Annotated[
        int, doc("Choices to generate; the prompt runs once.", Heading.SAMPLING, ge=1, le=16384)
    ] = 1
    seed: Annotated[
        Seed | None,
        doc(
            "Choice i uses seed + i. By default a seed is drawn, and each choice reports its own.",
            Heading.SAMPLING,
        ),
    ] = None
    temperature: Annotated[
        float, doc("Divides the logits; 0 is greedy.", Heading.SAMPLING, ge=0)
    ] = 1.0
    top_k: Annotated[
        int, doc("Keep this many of the best tokens; 0 and -1 keep all.", Heading.SAMPLING, ge=-1)
    ] = 0
    top_p: Annotated[
        float,
        doc("Keep the best tokens up to this total probability.", Heading.SAMPLING, gt=0, le=1),
    ] = 1.0
    min_p: Annotated[
        float,
        doc("Drop tokens less likely than this share of the best.", Heading.SAMPLING, ge=0, le=1),
    ] = 0.0

    repetition_penalty: Annotated[
        float,
        doc(
            "Above 1, makes the tokens of the prompt and output less likely.",
            Heading.CONSTRAINTS,
            ge=FLOAT32_TINY,
            le=FLOAT32_MAX,
        ),
    ] = 1.0
    frequency_penalty: Annotated[
        float,
        doc(
            "Subtracted from a token's logit for each time it was output.",
            Heading.CONSTRAINTS,
            ge=-2,
            le=2,
        ),
    ] = 0.0
    presence_penalty: Annotated[
        float,
        doc(
            "Subtracted once from the logit of a token that was output.",
            Heading.CONSTRAINTS,
            ge=-2,
            le=2,
        ),
    ] = 0.0
    logit_bias: Annotated[
        dict[int, Bias] | None,
        doc("Maps token ids to what is added to their logits.", Heading.CONSTRAINTS),
    ] = None
    allowed_token_ids: Annotated[
        TokenIds | None, doc("Draw from these tokens only.", Heading.CONSTRAINTS)
    ] = None
    bad_words: Annotated[
        list[Word] | None, doc("Never output these words.", Heading.CONSTRAINTS)
    ] = None
    structured_outputs: Annotated[
        StructuredOutputsParams | None,
        doc(
            "The form that the output must have, under one of the keys json, json_object, regex, "
            "choice and grammar.",
            Heading.CONSTRAINTS,
        ),
    ] = None

    max_tokens: Annotated[
        Annotated[int, msgspec.Meta(ge=1)] | None,
        doc("The most tokens to generate.", Heading.LENGTH),
    ] = 16
    min_tokens: Annotated[
        Count, doc("Generate this many tokens before anything may stop.", Heading.LENGTH)
    ] = 0
    stop: Annotated[
        Word | list[Word] | None, doc("End at the first of these strings.", Heading.LENGTH)
    ] = None
    stop_token_ids: Annotated[
        list[int] | None, doc("End at these tokens, as at EOS.", Heading.LENGTH)
    ] = None
    ignore_eos: Annotated[bool, doc("Go on past EOS.", Heading.LENGTH)] = False
    thinking_token_budget: Annotated[
        CountOrAll | None,
        doc("End the reasoning after this many tokens; -1 never does.", Heading.LENGTH),
    ] = None
    truncate_prompt_tokens: Annotated[
        CountOrAll | None,
        doc("Keep this many of the prompt's tokens; -1 keeps as many as fit.", Heading.LENGTH),
    ] = None
    truncation_side: Annotated[
        TruncationSide, doc("The side that truncate_prompt_tokens cuts off.", Heading.LENGTH)
    ] = TruncationSide.LEFT

    logprobs_mode: Annotated[
        LogprobsMode | None, doc("Which scores to report.", Heading.OUTPUTS)
    ] = None
    logprobs: Annotated[
        CountOrAll | None,
        doc("Score each token and this many of the best; -1 is all.", Heading.OUTPUTS),
    ] = None
    logprob_token_ids: Annotated[
        TokenIds | None, doc("Score and rank these tokens, in place of the best.", Heading.OUTPUTS)
    ] = None
    prompt_logprobs: Annotated[
        CountOrAll | None,
        doc("Score each prompt token and this many of the best; -1 is all.", Heading.OUTPUTS),
    ] = None
    prompt_logprob_start: Annotated[
        Count | None, doc("Score only the prompt tokens after this position.", Heading.OUTPUTS)
    ] = None
    prompt_logprob_token_ids: Annotated[
        list[list[int]] | None,
        doc("A list of tokens to score for each scored prompt position; -1 pads.", Heading.OUTPUTS),
    ] = None
    return_sampling_mask: Annotated[
        bool | None,
        doc("Report the ids that each token was drawn from, and its probability.", Heading.OUTPUTS),
    ] = None
    return_prompt_logits: Annotated[
        bool, doc("Report the prompt's raw logits.", Heading.OUTPUTS)
    ] = False
    return_sample_logits: Annotated[
        bool, doc("Report each generated token's raw logits.", Heading.OUTPUTS)
    ] = False
    return_routed_experts: Annotated[
        bool | None,
        doc("Report each token's experts. Needs enable_return_routed_experts.", Heading.OUTPUTS),
    ] = None
    routed_experts_prompt_start: Annotated[
        Count | None,
        doc("Leave out the experts of this many leading prompt tokens.", Heading.OUTPUTS),
    ] = None
    detokenize: Annotated[bool, doc("Report text as well as ids.", Heading.OUTPUTS)] = True
    skip_special_tokens: Annotated[
        bool, doc("Leave special tokens out of the text.", Heading.OUTPUTS)
    ] = True
    spaces_between_special_tokens: Annotated[
        bool, doc("Has no effect: no space is ever added to the text.", None)
    ] = True
    include_stop_str_in_output: Annotated[
        bool, doc("Keep the stop string or stop token in the text.", Heading.OUTPUTS)
    ] = False
    output_kind: Annotated[
        RequestOutputKind, doc("What each item of a stream holds.", Heading.OUTPUTS)
    ] = RequestOutputKind.CUMULATIVE

    trace_decode_token_ids: Annotated[
        TokenIds | None,
        doc("Force this output, and report it as if it were drawn.", Heading.TRACES),
    ] = None
    trace_sampling_mask: Annotated[
        list[TokenIds] | None,
        doc(
            "A list of ids for each forced token, to keep in place of what the filters would.",
            Heading.TRACES,
        ),
    ] = None

    priority: Annotated[
        int,
        doc(
            "Lower values start sooner, and are preempted later.",
            Heading.SCHEDULING,
            ge=-(2**63),
            le=2**63 - 1,
        ),
    ] = 0
    skip_reading_prefix_cache: Annotated[
        bool | None, doc("Compute the whole prompt, even if it is cached.", Heading.SCHEDULING)
    ] = None

    extra_args: Annotated[
        dict[str, Any] | None,
        doc("Arguments for the logits processors and the custom sampler.", Heading.EXTENSIONS),
    ] = None

    def clone(self) -> Self:
        return copy.deepcopy(self)


class PoolingParams(msgspec.Struct, kw_only=True):
    """How `LLM.classify` and `LLM.reward` report a score head's logits."""

    # Whether logits become probabilities. By default they do in `classify`, and not in `reward`.
    use_activation: bool | None = None
