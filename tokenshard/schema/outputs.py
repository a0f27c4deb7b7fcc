"""What a request returns. In every array, the first axis runs over tokens."""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from tokenshard.schema.codec import encode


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
    """Per token, the ascending ids that it was drawn from: `mask[i]`.

    `token_ids` and `offsets` give all of them flat. Wide masks stay packed until they are read.
    """

    sizes: np.ndarray  # int32 [tokens]
    packed: np.ndarray  # int32 [tokens, width]: ids padded with -1, or a little-endian bitmap
    is_bitmap: bool

    @functools.cached_property
    def token_ids(self) -> np.ndarray:
        """int32 [offsets[-1]]: every token's ids, one after another."""
        if not self.is_bitmap:
            return self.packed[self.packed >= 0]
        return np.concatenate([np.empty(0, np.int32), *self])

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """int64 [tokens + 1]: token i's ids are `token_ids[offsets[i]:offsets[i + 1]]`."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, token: int) -> np.ndarray:
        row = self.packed[token]
        if not self.is_bitmap:
            return row[: self.sizes[token]]
        bits = np.unpackbits(row.view(np.uint8), bitorder="little")
        return np.flatnonzero(bits).astype(np.int32)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def tolist(self) -> list[list[int]]:
        return [ids.tolist() for ids in self]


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
        # Of a request's own fields, each is either sent once or repeated whole.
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
        return type(last)(**{name: _join(_values(parts, name)) for name in last.__struct_fields__})
    if isinstance(last, np.ndarray):
        return np.concatenate(parts)
    if isinstance(last, list):
        return [item for part in parts for item in part]
    return "".join(parts) if type(last) is str else last
