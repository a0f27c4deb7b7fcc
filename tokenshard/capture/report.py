"""Sums up a comparison, position by position. Only each position's KL is kept, for percentiles."""

import array
import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from tokenshard.capture.windows import Window

FORMAT_VERSION = 1
CONTEXT_TOKENS = 12  # how many tokens are shown before each of the worst positions

Decode = Callable[[Sequence[int]], str]
Columns = Mapping[str, np.ndarray]


class Figures(msgspec.Struct, kw_only=True):
    """KL is from reference to candidate, in nats. A delta is candidate less reference."""

    tokens: int
    windows: int
    reference_perplexity: float
    candidate_perplexity: float
    perplexity_ratio: float
    mean_kld: float
    mean_kld_stderr: float | None  # as if positions were independent; None for a single one
    mean_kld_window_stderr: float | None  # taken over windows; None for a single one
    median_kld: float
    p90_kld: float
    p99_kld: float
    p999_kld: float
    max_kld: float
    mean_delta_p: float  # the mean change in the true token's probability
    rms_delta_p: float
    same_top_token: float


class Token(msgspec.Struct):
    id: int
    text: str


class Position(msgspec.Struct, kw_only=True):
    kld: float
    window: int
    position: int  # the true token's place in its window
    context: str
    token: Token
    reference_p: float  # the true token's probability
    candidate_p: float
    reference_top: Token
    candidate_top: Token


Part = Literal["weights", "activations", "kv_cache"]
PART_NAMES: dict[Part, str] = {
    "weights": "weights alone",
    "activations": "with activations",
    "kv_cache": "with the KV cache",
}


class Candidate(msgspec.Struct, frozen=True):
    """What was compared with the reference."""

    candidate: str
    source: Literal["weights", "logits"]
    size_bytes: int | None = None  # of the candidate's weight files, as `quantization` leaves them
    left_out: tuple[str, ...] = ()  # what the checkpoint quantises, and the settings turned off
    includes_rounding: bool = False  # whether the numerics are not the capture's, or are not exact
    unused: tuple[str, ...] = ()  # the candidate's parts that no window is long enough to use
    kv_cache: str | None = None  # This and the next three are as in `Arithmetic`.
    reference_kv_cache: str | None = None
    rounds_activations: bool = False
    reference_rounds_activations: bool = False
    quantization: str | None = None  # These two are as in `Model`.
    reference_quantization: str | None = None


class FailedCandidate(msgspec.Struct):
    """Stands in for the report of one of several candidates."""

    candidate: str
    error: str


class Report(Figures, kw_only=True):
    format_version: int = FORMAT_VERSION
    reference: str
    candidate: str  # This field and the next eleven are those of `Candidate`.
    source: Literal["weights", "logits"]
    size_bytes: int | None
    left_out: tuple[str, ...]
    includes_rounding: bool
    unused: tuple[str, ...]
    kv_cache: str | None = None
    reference_kv_cache: str | None = None
    rounds_activations: bool = False
    reference_rounds_activations: bool = False
    quantization: str | None = None
    reference_quantization: str | None = None
    min_context: int
    text: Figures | None = None  # This and `generated` are set if there are both kinds of token.
    generated: Figures | None = None
    worst: list[Position]
    # The mean KL with only the weights rounded, and then with each further part rounded too.
    breakdown: dict[Part, float] | None = None


class Totals:
    def __init__(self) -> None:
        self._klds = array.array("f")
        self._counts = array.array("q")  # the number of positions in each window that has any
        self._sums = np.zeros(5)

    def __len__(self) -> int:
        return len(self._klds)

    @property
    def klds(self) -> np.ndarray:
        return np.frombuffer(self._klds, np.float32)

    def by_window(self) -> list[np.ndarray]:
        return np.split(self.klds, np.cumsum(self._counts[:-1], dtype=np.int64))

    def add(self, columns: Columns, where: slice) -> None:
        """Adds the positions `where` of one window."""
        if not len(klds := columns["kld"][where]):
            return
        self._klds.frombytes(klds.tobytes())
        self._counts.append(len(klds))
        log_p = columns["reference_logprob"][where].astype(np.float64)
        log_q = columns["candidate_logprob"][where].astype(np.float64)
        delta = np.exp(log_q) - np.exp(log_p)
        same = columns["reference_top"][where] == columns["candidate_top"][where]
        self._sums += np.sum([log_p, log_q, delta, delta**2, same], axis=1)

    def figures(self) -> Figures:
        klds, count = self.klds.astype(np.float64), len(self)
        log_p, log_q, delta, delta_squared, same = (self._sums / count).tolist()
        median, p90, p99, p999, most = np.percentile(klds, [50, 90, 99, 99.9, 100]).tolist()
        with np.errstate(over="ignore"):
            reference, candidate, ratio = np.exp([-log_p, -log_q, log_p - log_q]).tolist()
        sums = np.array([window.sum(dtype=np.float64) for window in self.by_window()])
        return Figures(
            tokens=count,
            windows=len(sums),
            reference_perplexity=reference,
            candidate_perplexity=candidate,
            perplexity_ratio=ratio,
            mean_kld=float(klds.mean()),
            mean_kld_stderr=float(klds.std(ddof=1)) / math.sqrt(count) if count > 1 else None,
            mean_kld_window_stderr=window_stderr(sums, np.array(self._counts)),
            median_kld=median,
            p90_kld=p90,
            p99_kld=p99,
            p999_kld=p999,
            max_kld=most,
            mean_delta_p=delta,
            rms_delta_p=math.sqrt(delta_squared),
            same_top_token=same,
        )


class Tally:
    def __init__(self, min_context: int, worst: int, decode: Decode) -> None:
        self.min_context, self._keep, self._decode = min_context, worst, decode
        self.all, self._text, self._generated = Totals(), Totals(), Totals()
        self._worst: list[Position] = []

    def add(self, window: Window, columns: Columns) -> None:
        """`columns` compare the window's tokens from `min_context` on."""
        klds, text = columns["kld"], max(0, window.text_length - self.min_context)
        self.all.add(columns, slice(None))
        self._text.add(columns, slice(text))
        self._generated.add(columns, slice(text, None))

        floor = self._worst[-1].kld if self._worst and len(self._worst) == self._keep else 0
        rows = [row for row in np.argsort(-klds, kind="stable")[: self._keep] if klds[row] > floor]
        found = [self._position(window, columns, int(row)) for row in rows]
        self._worst = heapq.nlargest(self._keep, self._worst + found, key=lambda p: p.kld)

    def report(self, reference: str, candidate: Candidate) -> Report:
        fields: dict[str, Any] = msgspec.structs.asdict(self.all.figures())
        fields |= msgspec.structs.asdict(candidate)
        if self._text and self._generated:
            fields |= {"text": self._text.figures(), "generated": self._generated.figures()}
        return Report(
            reference=reference, min_context=self.min_context, worst=self._worst, **fields
        )

    def _position(self, window: Window, columns: Columns, row: int) -> Position:
        position = self.min_context + row
        before = window.token_ids[max(0, position - CONTEXT_TOKENS) : position].tolist()
        context = self._decode(before)

        def token(value: np.integer) -> Token:
            # Some tokenizers drop a leading space from a token that is decoded alone.
            joined = self._decode([*before, int(value)])
            follows = joined.startswith(context)
            return Token(
                int(value), joined[len(context) :] if follows else self._decode([int(value)])
            )

        return Position(
            kld=float(columns["kld"][row]),
            window=window.index,
            position=position,
            context=context,
            token=token(window.token_ids[position]),
            reference_p=math.exp(columns["reference_logprob"][row]),
            candidate_p=math.exp(columns["candidate_logprob"][row]),
            reference_top=token(columns["reference_top"][row]),
            candidate_top=token(columns["candidate_top"][row]),
        )


def window_stderr(sums: np.ndarray, counts: np.ndarray) -> float | None:
    """The standard error of `sums.sum() / counts.sum()`, given each window's sum and count.

    Positions in a window share their context and subject, so they are correlated, and only whole
    windows count as independent samples. This is the cluster-robust estimate, which weighs a
    short window by its length. The result is None for fewer than two windows.
    """
    if (windows := np.count_nonzero(counts)) < 2:
        return None
    residuals = sums - counts * (sums.sum() / counts.sum())
    return float(np.sqrt((residuals**2).sum() * windows / (windows - 1)) / counts.sum())


def spell_ids(ids: Sequence[int]) -> str:
    """Decodes ids as `<id>`, for a model that has no tokenizer."""
    return "".join(f"<{token}>" for token in ids)
