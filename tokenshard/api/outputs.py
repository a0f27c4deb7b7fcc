"""What a request returns. In every array, the first axis runs over tokens."""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from tokenshard.api.codec import encode

_NO_IDS = np.empty(0, np.int32)


class FinishReason(enum.StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"


class _Result(msgspec.Struct, kw_only=True, eq=False):
    def __eq__(self, other: object) -> bool:
        """Results are equal when they have the same bits."""
        return type(other) is type(self) and encode(self) == encode(other)


class Scores(_Result, kw_only=True):
    """Logprobs, or logits in the logits modes, of some tokens and of the alternatives to each.

    The alternatives are the k best, or the request's `logprob_token_ids`. Where fewer than k tokens
    have a finite score, the row ends in id -1, score minus infinity and rank 0.
    """

    token_ids: np.ndarray  # int32 [tokens]
    logprobs: np.ndarray  # float32 [tokens]
    ranks: np.ndarray  # int32 [tokens]; the best is 1
    top_token_ids: np.ndarray  # int32 [tokens, k]
    top_logprobs: np.ndarray  # float32 [tokens, k]
    top_ranks: np.ndarray  # int32 [tokens, k]

    def __len__(self) -> int:
        return len(self.token_ids)


class SamplingMask(_Result, kw_only=True, dict=True):
    """For each token i, `mask[i]` gives the ascending ids that the token was drawn from.

    `flat_ids` and `offsets` give all masks flat. A mask takes four bytes an id, and never more
    than a bit for each id of the vocabulary.
    """

    sizes: np.ndarray  # int32 [tokens]: how many ids each mask has
    # int32: the masks end to end. Each is its ids, or a bitmap if it has more than `width` ids.
    words: np.ndarray = msgspec.field(name="packed")
    is_bitmap: bool  # whether the request allows masks so wide that they are kept as bitmaps
    width: int = 0  # the most words that one mask takes

    def __post_init__(self) -> None:
        """Drops the padding of a reply of format version 1, which has one row for each token."""
        if self.words.ndim == 2:
            self.width = self.words.shape[1]
            rows = zip(self.words, self.sizes.tolist(), strict=True)
            self.words = np.concatenate([_NO_IDS, *(self._unpadded(*row) for row in rows)])

    @property
    def packed(self) -> np.ndarray:
        """int32 [tokens, width]: ids padded with -1, or little-endian bitmaps if `is_bitmap`."""
        lengths = np.minimum(self.sizes, self.width)
        padded = np.full((len(self), self.width), 0 if self.is_bitmap else -1, np.int32)
        if not self.is_bitmap:
            padded[np.arange(self.width) < lengths[:, None]] = self.words
            return padded
        is_wide = self.sizes > self.width
        in_bitmap = np.repeat(is_wide, lengths)  # for each word
        padded[is_wide] = self.words[in_bitmap].reshape(-1, self.width)
        rows, ids = np.repeat(np.arange(len(self)), lengths)[~in_bitmap], self.words[~in_bitmap]
        np.bitwise_or.at(padded, (rows, ids >> 5), np.int32(1) << (ids & 31))
        return padded

    @property
    def token_ids(self) -> np.ndarray:
        """The same as `flat_ids`. From `LLM` it is a list for each token, as in vLLM."""
        return self.flat_ids

    @functools.cached_property
    def flat_ids(self) -> np.ndarray:
        """int32 [offsets[-1]]: every token's ids, one after another."""
        if len(self.words) == self.offsets[-1]:  # no mask is a bitmap
            return self.words.copy()
        return np.concatenate([_NO_IDS, *self])

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """int64 [tokens + 1]: token i's ids are `flat_ids[offsets[i]:offsets[i + 1]]`."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(np.minimum(self.sizes, self.width), dtype=np.int64)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, token: int) -> np.ndarray:
        size, end = self.sizes[token], self._ends[token]
        words = self.words[end - min(size, self.width) : end]
        return words if size <= self.width else _ids_in_bitmap(words)

    def __iter__(self) -> Iterator[np.ndarray]:
        start = 0
        for size, end in zip(self.sizes.tolist(), self._ends.tolist(), strict=True):
            words, start = self.words[start:end], end
            yield words if size <= self.width else _ids_in_bitmap(words)

    def tolist(self) -> list[list[int]]:
        return [ids.tolist() for ids in self]

    def _unpadded(self, row: np.ndarray, size: int) -> np.ndarray:
        if not self.is_bitmap:
            return row[:size]
        return row if size > self.width else _ids_in_bitmap(row)


def _ids_in_bitmap(words: np.ndarray) -> np.ndarray:
    (used,) = (words != 0).nonzero()  # most words of a narrow mask need no unpacking
    (bits,) = np.unpackbits(words[used].view(np.uint8), bitorder="little").view(bool).nonzero()
    return (used[bits >> 5] << 5 | bits & 31).astype(np.int32)


class WeightVersion(msgspec.Struct, frozen=True, omit_defaults=True):
    """Output tokens `start` to `end` (exclusive) came from these weights."""

    version: str
    start: int
    end: int
    stale: bool = False  # They were drawn on a KV cache or state that earlier weights computed.


class SamplingSettings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What turned a request's logits into the scores that it drew from. Masks hold the rest."""

    temperature: float
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    extensions: tuple[str, ...] = ()  # The logits processors and the custom sampler that applied.
    # In place of masks: the (start, stop) spans of ids that every token was drawn from, which are
    # those of the tokenizer. It is None if a filter or a constraint narrowed them for each token.
    support: tuple[tuple[int, int], ...] | None = None

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


class CompletionOutput(_Result, kw_only=True):
    """One choice. An output that the request did not ask for is None."""

    index: int
    seed: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop id or stop string, if one ended the choice
    error: str | None = None  # the cause, if finish_reason is "error"
    logprobs: Scores | None = None
    sampling_mask: SamplingMask | None = None
    sampling_logprobs: np.ndarray | None = None  # float32 [tokens]
    sample_logits: np.ndarray | None = None  # float32 [tokens, vocab]
    # uint8, or uint16 past 256 experts: [prompt + tokens - 1 - start, layers, k], best expert first
    routed_experts: np.ndarray | None = None
    weight_versions: list[WeightVersion] | None = None  # set once the choice has finished


class RequestOutput(_Result, kw_only=True):
    """A request's result, or one item of its stream."""

    request_id: str
    outputs: list[CompletionOutput]
    finished: bool
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None  # of a stream of deltas, only the first has them
    prompt_logprobs: Scores | None = None  # of the tokens after position prompt_logprob_start
    prompt_token_id_logprobs: np.ndarray | None = None  # float32, shaped like the ids asked for
    prompt_logits: np.ndarray | None = None  # float32 [prompt length - 1, vocab]
    sampling_settings: SamplingSettings | None = None  # set with masks or processed logprobs
    num_cached_tokens: int = 0  # prompt tokens that another request had computed

    @classmethod
    def join(cls, deltas: Sequence[Self]) -> Self:
        """Joins a stream of deltas into the whole result."""
        choices: dict[int, list[CompletionOutput]] = {}
        for delta in deltas:
            for choice in delta.outputs:
                choices.setdefault(choice.index, []).append(choice)
        outputs = [_join(choices[index]) for index in sorted(choices)]
        # A field of the request itself is sent once or repeated whole, so its last value counts.
        fields = {name: _last(_values(deltas, name)) for name in cls.__struct_fields__}
        fields["outputs"] = outputs
        return cls(**fields)


def _values(structs: Sequence[Any], name: str) -> list[Any]:
    return [value for struct in structs if (value := getattr(struct, name)) is not None]


def _last(values: Sequence[Any]) -> Any:
    return values[-1] if values else None


def _join(parts: Sequence[Any]) -> Any:
    """Puts per-token values end to end, and keeps the last of any other value."""
    last = _last(parts)
    if isinstance(last, _Result):
        return type(last)(**{name: _join(_values(parts, name)) for name in last.__struct_fields__})
    if isinstance(last, np.ndarray):
        return np.concatenate(parts)
    if isinstance(last, list):
        return [item for part in parts for item in part]
    return "".join(parts) if type(last) is str else last
