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


class _StoredMask(_Result, kw_only=True, dict=True):
    """A `SamplingMask` as it is kept and encoded, which is without padding."""

    sizes: np.ndarray  # int32 [tokens]
    # int32: the masks end to end. Each is its ids, or a bitmap if it has more than `width` of them.
    packed: np.ndarray
    is_bitmap: bool  # whether the request allows masks so wide that they are kept as bitmaps
    width: int = 0  # the most words that one mask takes


class SamplingMask(_StoredMask, kw_only=True):
    """Per token, the ascending ids that it was drawn from: `mask[i]`.

    `token_ids` and `offsets` give all of them flat. A mask takes four bytes an id, and never more
    than a bit for each id of the vocabulary.
    """

    def __post_init__(self) -> None:
        """Callers and stored replies may give `packed` padded, in the form in which it is read."""
        if (padded := self._words).ndim == 2:
            self.width = padded.shape[1]
            rows = (
                _compact_mask(*row, self.is_bitmap)
                for row in zip(padded, self.sizes.tolist(), strict=True)
            )
            vars(_StoredMask)["packed"].__set__(self, np.concatenate([_NO_IDS, *rows]))

    @functools.cached_property  # type: ignore[misc]
    def packed(self) -> np.ndarray:  # type: ignore[override]
        """int32 [tokens, width]: ids padded with -1, or little-endian bitmaps if `is_bitmap`."""
        return padded_masks(self, 0, len(self))

    @functools.cached_property
    def token_ids(self) -> np.ndarray:
        """int32 [offsets[-1]]: every token's ids, one after another."""
        if len(self._words) == self.offsets[-1]:  # no mask is a bitmap
            return self._words.copy()
        return np.concatenate([_NO_IDS, *self])

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """int64 [tokens + 1]: token i's ids are `token_ids[offsets[i]:offsets[i + 1]]`."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    @property
    def _words(self) -> np.ndarray:
        return super().packed

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(np.minimum(self.sizes, self.width), dtype=np.int64)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, token: int) -> np.ndarray:
        size, end = self.sizes[token], self._ends[token]
        words = self._words[end - min(size, self.width) : end]
        return words if size <= self.width else _ids_in_bitmap(words)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def tolist(self) -> list[list[int]]:
        return [ids.tolist() for ids in self]


def padded_masks(mask: SamplingMask, start: int, end: int) -> np.ndarray:
    """`mask.packed[start:end]`, without padding the other rows."""
    sizes, width = mask.sizes[start:end], mask.width
    kept = np.minimum(sizes, width)
    first = mask._ends[start - 1] if start else 0
    words = mask._words[first : first + kept.sum()]
    padded = np.full((len(sizes), width), 0 if mask.is_bitmap else -1, np.int32)
    if not mask.is_bitmap:
        padded[np.arange(width) < kept[:, None]] = words
        return padded
    rows, is_wide = np.repeat(np.arange(len(sizes)), kept), np.repeat(sizes > width, kept)
    padded[sizes > width] = words[is_wide].reshape(-1, width)
    ids = words[~is_wide]
    np.bitwise_or.at(padded, (rows[~is_wide], ids >> 5), np.int32(1) << (ids & 31))
    return padded


def _compact_mask(row: np.ndarray, size: int, is_bitmap: bool) -> np.ndarray:
    """The words that `SamplingMask` keeps of a mask that was padded to a fixed width."""
    if not is_bitmap:
        return row[:size]
    return row if size > len(row) else _ids_in_bitmap(row)


def _ids_in_bitmap(words: np.ndarray) -> np.ndarray:
    (used,) = (words != 0).nonzero()  # most words of a narrow mask need no unpacking
    (bits,) = np.unpackbits(words[used].view(np.uint8), bitorder="little").view(bool).nonzero()
    return (used[bits >> 5] << 5 | bits & 31).astype(np.int32)


class WeightVersion(msgspec.Struct, frozen=True):
    """Output tokens `start` to `end` (exclusive) came from these weights."""

    version: str
    start: int
    end: int


class CompletionOutput(_Result, kw_only=True):
    """One choice. An output that the request did not ask for is None."""

    index: int
    seed: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop id or stop string, if one ended the choice
    error: str | None = None  # why, if finish_reason is "error"
    logprobs: Scores | None = None
    sampling_mask: SamplingMask | None = None
    sampling_logprobs: np.ndarray | None = None  # float32 [tokens]
    sample_logits: np.ndarray | None = None  # float32 [tokens, vocab]
    # uint8, or uint16 past 256 experts: [prompt + tokens - 1 - start, layers, k], best expert first
    routed_experts: np.ndarray | None = None
    weight_versions: list[WeightVersion] | None = None  # once the choice has finished


class RequestOutput(_Result, kw_only=True):
    """A request's result, or one item of its stream."""

    request_id: str
    outputs: list[CompletionOutput]
    finished: bool
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None  # in a stream of deltas, in the first only
    prompt_logprobs: Scores | None = None  # of the tokens after prompt_logprob_start, or the first
    prompt_token_id_logprobs: np.ndarray | None = None  # float32, as prompt_logprob_token_ids
    prompt_logits: np.ndarray | None = None  # float32 [prompt length - 1, vocab]
    num_cached_tokens: int = 0  # prompt tokens that another request had computed

    @classmethod
    def join(cls, deltas: Sequence[Self]) -> Self:
        """The result that a stream of deltas adds up to."""
        choices: dict[int, list[CompletionOutput]] = {}
        for delta in deltas:
            for choice in delta.outputs:
                choices.setdefault(choice.index, []).append(choice)
        outputs = [_join(choices[index]) for index in sorted(choices)]
        # A field of the request itself is either sent once or repeated whole, so the last holds.
        fields = {name: _last(_values(deltas, name)) for name in cls.__struct_fields__}
        fields["outputs"] = outputs
        return cls(**fields)


def _values(structs: Sequence[Any], name: str) -> list[Any]:
    return [value for struct in structs if (value := getattr(struct, name)) is not None]


def _last(values: Sequence[Any]) -> Any:
    return values[-1] if values else None


def _join(parts: Sequence[Any]) -> Any:
    """Put per-token values end to end, and keep the last of any other."""
    last = _last(parts)
    if isinstance(last, _Result):
        stored = [msgspec.structs.asdict(part) for part in parts]  # so that no mask is padded
        given = {name: [s[name] for s in stored if s[name] is not None] for name in stored[0]}
        return type(last)(**{name: _join(values) for name, values in given.items()})
    if isinstance(last, np.ndarray):
        return np.concatenate(parts)
    if isinstance(last, list):
        return [item for part in parts for item in part]
    return "".join(parts) if type(last) is str else last
