"""Requests and their choices, as the scheduler sees them."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenshard.api.outputs import FinishReason
from tokenshard.protocol.core import CoreChoice, CoreRequest, PackedRecords
from tokenshard.protocol.records import first_prompt_row, output_format, prompt_format
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.cache.block_pool import chain_hash, root_hash
from tokenshard.scheduler.cache.routed_experts import ComputedRoutes


class SequenceGroup:
    """A request, with one sequence for each of its choices that has not finished."""

    def __init__(self, request: CoreRequest, setup: WorkerSetup, lora_digest: str | None) -> None:
        self.request, self.params = request, request.settings.params
        self.output_format = output_format(request.settings, setup)
        self.prompt_format = None
        if not request.has_prompt_outputs:
            self.prompt_format = prompt_format(self.params, setup.spec.vocab_size)
        # The prompt's records gather here, and go with the first report of any choice.
        self.prompt_rows = None if request.has_prompt_outputs else PackedRecords()
        self.scored_rows = 0
        self.num_cached_tokens: int | None = None
        self.lora_digest = lora_digest

        # A request that must run its prompt itself shares that prefill with its own choices only.
        needs_own_prefill = self.prompt_format or self.params.skip_reading_prefix_cache
        salt = root_hash(request.cache_salt, request.lora_id)
        self.fork_key = request.id if needs_own_prefill else chain_hash(salt, request.prompt)
        overrun = setup.decode_shape.overrun
        self.sequences = {each.index: Sequence(self, each, overrun) for each in request.choices}
        self.slots: set[int] = set()  # These are the slots of its running sequences.

    @property
    def next_prompt_row(self) -> int | None:
        """The first position whose logits the prompt's outputs still need."""
        if self.prompt_format is None:
            return None
        position = first_prompt_row(self.params) + self.scored_rows
        return position if position < len(self.request.prompt) - 1 else None

    @property
    def is_scoring(self) -> bool:
        """Whether the prompt has outputs that the driver does not have yet."""
        return self.prompt_format is not None and self.prompt_rows is not None

    def replace_lora(self, digest: str) -> None:
        """Any of the sequences that still runs must be stale."""
        self.lora_digest = digest
        self.forget_prompt_rows()
        for sequence in self.sequences.values():
            sequence.block_hashes = []

    def forget_prompt_rows(self) -> None:
        """Start scoring the prompt again, unless the driver already has its rows."""
        if self.prompt_rows is not None:
            self.prompt_rows, self.scored_rows = PackedRecords(), 0


class Sequence:
    """One choice of a request."""

    def __init__(self, group: SequenceGroup, choice: CoreChoice, overrun: int) -> None:
        request = group.request
        self.group, self.prompt, self.stop_ids = group, request.prompt, request.stop_ids
        self.index, self.seed, self.tokens = choice.index, choice.seed, choice.tokens
        self.max_tokens, self.priority = request.max_tokens, group.params.priority
        self.max_planned = len(self.prompt) + self.max_tokens - 1 + overrun  # The last is not run.
        self.trace = (group.params.trace_decode_token_ids or [])[: self.max_tokens]
        self.running: RunningSequence | None = None
        self.block_hashes: list[bytes] = []  # of its full blocks, as far as they have been needed
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None

        # The `OutputBuffer` keeps these. `rows` has the records of the tokens after `reported`.
        self.rows = PackedRecords()
        self.reported = len(self.tokens)
        self.due_at = self.reported + 1  # The next report comes at this many output tokens.

    @property
    def length(self) -> int:
        """The length of the prompt and the confirmed output."""
        return len(self.prompt) + len(self.tokens)

    def known_tokens(self) -> list[int]:
        return self.prompt + (self.trace or self.tokens)

    @property
    def next_prompt_row(self) -> int | None:
        """The first choice, which runs before the others, scores the prompt for them all."""
        return self.group.next_prompt_row if self.index == 0 else None

    def fork_key(self) -> Hashable | None:
        """Sequences with the same key can all be forked from one prefill of their prompt."""
        return None if self.trace or self.tokens else self.group.fork_key

    def hash_blocks(self, blocks: int, block_size: int) -> None:
        """Extend `block_hashes` to this many blocks, which confirmed tokens must fill."""
        prompt, hashes = self.prompt, self.block_hashes
        if blocks <= len(hashes):
            return
        start, end = len(hashes) * block_size, blocks * block_size
        output = self.tokens[max(0, start - len(prompt)) : max(0, end - len(prompt))]
        tokens = prompt[start:end] + output
        group = self.group
        parent = hashes[-1] if hashes else root_hash(group.request.cache_salt, group.lora_digest)
        for at in range(0, len(tokens), block_size):
            hashes.append(parent := chain_hash(parent, tokens[at : at + block_size]))


@dataclass(eq=False, slots=True)
class RunningSequence:
    """A sequence while it holds a slot. After a preemption it gets a new one of these."""

    sequence: Sequence
    slot: int
    known: int  # tokens that the workers were given; they draw the rest
    cached: int  # leading tokens that it did not have to compute
    planned: int  # tokens computed after the steps in flight, if all their drafts are kept
    scored_from: int | None  # the first position that yields a prompt row
    traced_from: int | None  # the first position that yields a trace row
    # Most decode steps need nothing of the `StateManager`. These two say when the next one will.
    reserved: int = 0  # The sequence's state has room for this many tokens.
    confirm_at: int = 0  # At this length, `StateManager.confirm` must be called again.
    routes: ComputedRoutes | None = None  # if the engine keeps them
    lora_digest: str | None = None  # of the adapter whose slot it holds
    # Earlier weights computed part of its state, so no other request may be served from that.
    is_stale: bool = False

    @property
    def first_dense_position(self) -> int | None:
        """The position from which rows that are yet to run return their logits, if any do."""
        params = self.sequence.group.params
        is_in_prompt = self.planned < len(self.sequence.prompt) - 1
        if params.return_prompt_logits and is_in_prompt and self.scored_from is not None:
            return self.scored_from
        if params.return_sample_logits:
            return self.known - 1 if self.traced_from is None else self.traced_from
        return None

    @property
    def is_current(self) -> bool:
        """Whether it still holds its slot. If not, its steps in flight give it nothing."""
        return self.sequence.running is self


class WaitingQueue:
    """By priority and then by arrival, except that a sequence may be forked from a prefill."""

    def __init__(self) -> None:
        self._keys: dict[Sequence, Hashable | None] = {}
        self._by_priority: dict[int, OrderedDict[Sequence, None]] = {}
        self._by_key: dict[Hashable, dict[Sequence, None]] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._keys

    def __iter__(self) -> Iterator[Sequence]:
        queues = self._by_priority
        return itertools.chain.from_iterable(map(queues.__getitem__, sorted(queues)))

    def add(self, sequence: Sequence, first: bool = False) -> None:
        key = self._keys[sequence] = sequence.fork_key()
        queue = self._by_priority.setdefault(sequence.priority, OrderedDict())
        queue[sequence] = None
        queue.move_to_end(sequence, last=not first)
        if key is not None:
            self._by_key.setdefault(key, {})[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        if sequence not in self._keys:
            return
        _remove(self._by_priority, sequence.priority, sequence)
        if (key := self._keys.pop(sequence)) is not None:
            _remove(self._by_key, key, sequence)

    def with_fork_key(self, key: Hashable, most: int) -> list[Sequence]:
        return list(itertools.islice(self._by_key.get(key, ()), most))


def _remove(queues: dict[Any, Any], key: Hashable, sequence: Sequence) -> None:
    del queues[key][sequence]
    if not queues[key]:
        del queues[key]
