"""Every per-token output, declared once.

A logits row becomes one record: the outputs that its request asked for, side by side, in 4-byte
words. Everything between the sampler and the final result (padding, the gather, reordering,
slicing per request, deltas) moves whole records, so none of it can lose or misalign an output.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenshard.api.params import LogprobsMode, SamplingParams
from tokenshard.protocol.plan import SequenceSettings
from tokenshard.protocol.probes import ProbeOutput
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.utils import cdiv

WORD_BYTES = 4
FEEDBACK = "feedback"  # a sampler's column that goes to every rank's decoder, and into no record


class Status(enum.IntEnum):
    OK = 0
    REJECTED = 1  # the row's draft, or one before it, was not the token drawn
    UNUSED = 2  # the row was reserved for a draft that the drafter did not make
    NOT_FINITE = 3
    EMPTY = 4
    EXTENSION_FAULT = 5
    OUTSIDE_MASK = 6
    UNSETTLED = 7  # the step settled no canvas


class Delivery(enum.Enum):
    GATHERED = enum.auto()  # to every rank, in the step's one all-gather
    DIRECT = enum.auto()  # from the owner to the driver


class Source(enum.Enum):
    """The scores that a row reports."""

    RAW = enum.auto()
    PROCESSED = enum.auto()  # over the kept set, at the row's temperature
    UNFILTERED = enum.auto()  # a greedy row's processed scores: all tokens, at temperature 1


class RecordLayout(NamedTuple):
    """Where the parts of a gathered record lie, in words. A mask is always the last part."""

    words: int
    mask_start: int  # This equals `words` if the record has no mask.
    mask_size_at: int
    direct_bytes: int  # the size of the row's direct record


@dataclass(frozen=True, eq=False)
class RowFormat:
    """What a row reports. `_shared` makes equal formats one object, so they compare by identity."""

    vocab: int
    source: Source = Source.RAW
    normalised: bool = True  # logprobs, not logits
    listed: int | None = None  # entries scored beside the token itself; None scores nothing
    listed_by_id: bool = False  # the entries are ids that the request names, not the best
    given: int = 0  # ids that the request names per prompt position
    mask_bound: int = 0  # the most ids that a mask can hold; 0 reports no mask
    logits: bool = False
    probed: tuple[ProbeOutput, ...] = ()

    @property
    def needs_raw(self) -> bool:
        return self.logits or (self.listed is not None and self.source is Source.RAW)

    @property
    def bitmap_words(self) -> int:
        return cdiv(self.vocab, 32)

    @property
    def mask_as_ids(self) -> bool:
        return 0 < self.mask_bound <= self.bitmap_words

    @property
    def mask_as_bitmap(self) -> bool:
        return self.mask_bound > self.bitmap_words

    @functools.cached_property
    def gathered(self) -> np.dtype:
        return self._record(Delivery.GATHERED)

    @functools.cached_property
    def direct(self) -> np.dtype:
        return self._record(Delivery.DIRECT)

    @functools.cached_property
    def words(self) -> int:
        """The size of a gathered record."""
        return self.gathered.itemsize // WORD_BYTES

    @functools.cached_property
    def unmasked(self) -> np.dtype:
        """A gathered record without its padded mask, as `PackedRecords` keeps it."""
        names = [name for name in self.gathered.names or () if name not in _PADDED_MASKS]
        return np.dtype([(name, self.gathered[name]) for name in names])

    @functools.cached_property
    def layout(self) -> RecordLayout:
        fields = self.unmasked.fields
        size_at = fields["mask_size"][1] if fields and self.mask_bound else 0
        mask_start = self.unmasked.itemsize // WORD_BYTES
        return RecordLayout(self.words, mask_start, size_at // WORD_BYTES, self.direct.itemsize)

    @property
    def mask_width(self) -> int:
        """The most words that a mask takes, which is never more than a bit per token id."""
        return min(self.mask_bound, self.bitmap_words)

    @property
    def score_bytes(self) -> int:
        """A row's size without its mask."""
        return self.unmasked.itemsize + self.direct.itemsize

    def _record(self, delivery: Delivery) -> np.dtype:
        fields: list[tuple[str, Any, tuple[Any, ...]]] = [
            (out.name, out.dtype, (out.width(self),) if out.width else ())
            for out in sorted(OUTPUTS, key=lambda out: out.name in _PADDED_MASKS)
            if out.delivery is delivery and out.wanted(self)
        ]
        if delivery is Delivery.DIRECT:
            fields += [(o.name, o.dtype, (o.width,) if o.width else ()) for o in self.probed]
        return np.dtype(fields)


@dataclass(frozen=True)
class Output:
    name: str
    dtype: type[np.int32] | type[np.float32]
    wanted: Callable[[RowFormat], object]
    width: Callable[[RowFormat], int | None] | None = None  # None is one value a row
    delivery: Delivery = Delivery.GATHERED
    field: str | None = None  # of `CompletionOutput`, if it holds this output as a plain array


def _scored(row: RowFormat) -> bool:
    return row.listed is not None


# The first two outputs steer the engine, which finds them at these words of a record.
STATUS_WORD, TOKEN_WORD = range(2)

OUTPUTS = (
    Output("status", np.int32, lambda row: True),
    Output("token", np.int32, lambda row: True),
    Output("score", np.float32, _scored),
    Output("rank", np.int32, _scored),
    Output("top_ids", np.int32, _scored, lambda row: row.listed),
    Output("top_scores", np.float32, _scored, lambda row: row.listed),
    Output("top_ranks", np.int32, _scored, lambda row: row.listed),
    Output("given_scores", np.float32, lambda row: row.given, lambda row: row.given),
    Output("sampling_logprob", np.float32, lambda row: row.mask_bound, field="sampling_logprobs"),
    Output("mask_size", np.int32, lambda row: row.mask_bound),
    Output("mask_ids", np.int32, lambda row: row.mask_as_ids, lambda row: row.mask_bound),
    # A bitmap of the vocabulary, or in its place the ids of a mask that is narrow enough.
    Output("mask_words", np.int32, lambda row: row.mask_as_bitmap, lambda row: row.bitmap_words),
    Output(
        "logits",
        np.float32,
        lambda row: row.logits,
        lambda row: row.vocab,
        Delivery.DIRECT,
        field="sample_logits",
    ),
)
_PADDED_MASKS = "mask_ids", "mask_words"
ARRAY_FIELDS = {output.field: output.name for output in OUTPUTS if output.field}

_shared = functools.lru_cache(maxsize=4096)(RowFormat)


def output_format(settings: SequenceSettings, setup: WorkerSetup) -> RowFormat:
    """The format of a request's generated or traced rows."""
    params, vocab = settings.params, setup.spec.vocab_size
    if head := setup.spec.score_head:
        return _shared(len(head.labels), logits=True)
    ids = params.logprob_token_ids
    return _shared(
        vocab,
        source=score_source(params, settings.custom_sampler),
        normalised=_mode(params).normalised,
        listed=len(ids) if ids else _listed(params.logprobs, vocab),
        listed_by_id=bool(ids),
        mask_bound=_mask_bound(settings, vocab) if params.return_sampling_mask else 0,
        logits=params.return_sample_logits,
        probed=setup.probe.outputs if setup.probe and params.trace_decode_token_ids else (),
    )


def score_source(params: SamplingParams, custom_sampler: bool) -> Source:
    scored = params.logprob_token_ids or params.logprobs is not None
    if not (scored and _mode(params).processed):
        return Source.RAW
    return Source.UNFILTERED if params.temperature == 0 and not custom_sampler else Source.PROCESSED


def prompt_format(params: SamplingParams, vocab: int) -> RowFormat | None:
    """The format of a request's prompt rows, if it wants any."""
    given = params.prompt_logprob_token_ids
    if params.prompt_logprobs is None and not given and not params.return_prompt_logits:
        return None
    return _shared(
        vocab,
        normalised=_mode(params).normalised,
        listed=_listed(params.prompt_logprobs, vocab),
        given=max(map(len, given or ()), default=0),
        logits=params.return_prompt_logits,
    )


def first_prompt_row(params: SamplingParams) -> int:
    """The first position whose logits a request's prompt outputs need."""
    return 0 if params.return_prompt_logits else params.prompt_logprob_start or 0


def _mode(params: SamplingParams) -> LogprobsMode:
    assert params.logprobs_mode is not None, "admission fills in the engine's default"
    return params.logprobs_mode


def _listed(count: int | None, vocab: int) -> int | None:
    return vocab if count == -1 else count and min(count, vocab)


def _mask_bound(settings: SequenceSettings, vocab: int) -> int:
    """The most ids that a draw can keep, whatever the logits are and whatever extensions do."""
    params, filtered = settings.params, not settings.custom_sampler
    if filtered and params.temperature == 0:
        return 1
    if params.trace_sampling_mask:
        return min(vocab, max(map(len, params.trace_sampling_mask)))
    bounds = [vocab]
    if filtered and params.top_k > 0:
        bounds.append(params.top_k)
    # Extensions run after `allowed_token_ids`, and may bring back a token that it banned.
    if params.allowed_token_ids and not (settings.processors or settings.custom_sampler):
        bounds.append(len(params.allowed_token_ids))
    return min(bounds)
