"""The messages of one step. A plan holds only what changed, and fixes the shape of every tensor."""

import enum

import msgspec

from tokenshard.api.params import SamplingParams
from tokenshard.protocol.timing import Timing


class ThinkingMarkers(msgspec.Struct, frozen=True):
    """The token ids by which the sampler holds a reply to its `thinking_token_budget`."""

    opener: tuple[int, ...]  # This is empty if the prompt has opened the reasoning.
    closer: int
    other_ends: tuple[int, ...]  # Each of these ends the reasoning too, as a tool call does.


class SequenceSettings(msgspec.Struct, frozen=True, kw_only=True):
    """How a request is sampled. Its choices differ only in their seeds."""

    params: SamplingParams  # checked, with the engine's defaults filled in
    prompt_length: int
    end_ids: list[int]  # banned until min_tokens
    bad_word_ids: list[list[int]]
    processors: list[int]  # which of the engine's logits processors apply
    custom_sampler: bool
    grammar: str | None = None  # in Lark; every rank has compiled it before the request joins
    grammar_bytes: int = 0  # about how much memory it takes once it is compiled
    thinking: ThinkingMarkers | None = None


class Join(msgspec.Struct, array_like=True, gc=False):
    """A sequence takes a slot, replacing whatever it held."""

    slot: int
    tokens: list[int]  # the prompt, the output so far, and the rest of a trace
    prompt_length: int
    cached: int  # leading tokens whose KV the sequence will not compute
    seed: int
    # Settings can hold tables as large as the vocabulary, so a request sends them only once.
    settings: SequenceSettings | int  # or the slot of a running choice of the same request
    lora: tuple[int, str] | None = None  # its adapter's slot, and the digest of what goes there


class BlockGrant(msgspec.Struct, array_like=True, gc=False):
    """`blocks` go into a slot's block table from entry `start`."""

    pool: str
    slot: int
    start: int
    blocks: list[int]


class BlockCopy(msgspec.Struct, array_like=True, gc=False):
    pool: str
    source: int
    target: int


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """A sequence runs its next `rows` tokens. Only the workers know their positions for sure."""

    slot: int
    rows: int


class RowKind(enum.IntEnum):
    PROMPT = 0  # scores the next prompt token
    SAMPLE = 1  # draws a token; rows after the first check drafts
    TRACE = 2  # treats the next token of a trace as drawn
    CANVAS = 3  # denoises its own position; all rows give tokens, or none does


class Readout(msgspec.Struct, array_like=True, gc=False):
    """Adjacent rows of the forward pass whose logits one rank turns into a sequence's outputs."""

    slot: int
    kind: RowKind
    first_row: int
    rows: int
    owner: int
    index: int  # prompt and trace rows that the sequence has had before these


class StepPlan(msgspec.Struct, array_like=True, gc=False, kw_only=True):
    left: list[int]  # slots that are no longer in use; applied before `joins`
    joins: list[Join]
    grants: list[BlockGrant]
    restores: list[BlockCopy]  # made before the forward pass
    chunks: list[Chunk]  # the forward pass, in row order
    copies: list[BlockCopy]  # made after the forward pass
    readouts: list[Readout]  # in global batch order
    max_length: int  # no sequence of this step is longer once it is over
    # By slot, a new `Join.lora` for a sequence that goes on with the state that it has.
    lora_swaps: dict[int, tuple[int, str]] = {}


class StepResult(msgspec.Struct, array_like=True, gc=False, kw_only=True):
    """One rank's share of a step's outputs, as records (see `records`) in readout order."""

    gathered: memoryview  # of every readout, from rank 0 alone
    direct: memoryview  # of the readouts that this rank owns
    faults: list[tuple[int, int, str]]  # (readout, row in it, what an extension raised)
    timings: list[Timing] = []
    routes: memoryview | None = None  # [rows, layers, k] from rank 0, if the engine keeps them
    slow_masks: list[tuple[int, float]] = []  # (readout, the CPU seconds that its grammar took)
