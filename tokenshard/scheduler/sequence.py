"""A choice as the scheduler sees it."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from tokenshard.driver.requests.choice import Choice
from tokenshard.driver.requests.request import Request
from tokenshard.driver.requests.routed_experts import ComputedRoutes
from tokenshard.scheduler.cache.block_pool import chain_hash, root_hash


class Sequence:
    def __init__(self, request: Request, choice: Choice, overrun: int) -> None:
        self.request, self.choice = request, choice
        self.running: RunningSequence | None = None
        self.max_length = len(request.prompt) + choice.max_tokens
        self.max_planned = self.max_length - 1 + overrun  # The last token is never run.
        self.trace = (request.params.trace_decode_token_ids or [])[: choice.max_tokens]
        self.block_hashes: list[bytes] = []  # of its full blocks, as far as they have been needed

    @property
    def length(self) -> int:
        """The length of the prompt and the confirmed output."""
        return len(self.request.prompt) + len(self.choice.tokens)

    def known_tokens(self) -> list[int]:
        return self.request.prompt + (self.trace or self.choice.tokens)

    @property
    def next_prompt_row(self) -> int | None:
        """The first choice, which runs before the others, scores the prompt for them all."""
        return self.request.next_prompt_row if self.choice.index == 0 else None

    def fork_key(self) -> Hashable | None:
        """Sequences with the same key can all be forked from one prefill of their prompt."""
        request = self.request
        if self.trace or self.choice.tokens:
            return None
        if request.prompt_log or request.params.skip_reading_prefix_cache:
            return request  # It needs a prefill of its own, which only its choices share.
        return request.prompt_digest

    def hash_blocks(self, blocks: int, block_size: int) -> None:
        """Extend `block_hashes` to this many blocks, which confirmed tokens must fill."""
        prompt, hashes = self.request.prompt, self.block_hashes
        if blocks <= len(hashes):
            return
        start, end = len(hashes) * block_size, blocks * block_size
        output = self.choice.tokens[max(0, start - len(prompt)) : max(0, end - len(prompt))]
        tokens = prompt[start:end] + output
        parent = hashes[-1] if hashes else root_hash(self.request.cache_salt)
        for at in range(0, len(tokens), block_size):
            hashes.append(parent := chain_hash(parent, tokens[at : at + block_size]))


@dataclass(eq=False, slots=True)
class RunningSequence:
    """A sequence while it holds a slot. After a preemption it gets a new one of these."""

    sequence: Sequence
    slot: int
    record_words: int  # the size of the gathered record of one of its tokens
    known: int  # tokens that the workers were given; they draw the rest
    cached: int  # leading tokens that it did not have to compute
    planned: int  # tokens computed after the steps in flight, if all their drafts are kept
    scored_from: int | None  # the first position that yields a prompt row
    traced_from: int | None  # the first position that yields a trace row
    # Most decode steps change no state's accounts. These two say when the next one will.
    reserved: int = 0  # tokens that it can decode to with the state that it has
    confirm_at: int = 0  # tokens
    routes: ComputedRoutes | None = None  # if the engine keeps them

    @property
    def first_dense_position(self) -> int | None:
        """From where the rows that are yet to run may return their logits, if any do."""
        request = self.sequence.request
        if (
            request.params.return_prompt_logits
            and self.planned < len(request.prompt) - 1
            and self.scored_from is not None
        ):
            return self.scored_from
        if request.params.return_sample_logits:
            return self.known - 1 if self.traced_from is None else self.traced_from
        return None

    @property
    def is_current(self) -> bool:
        """If not, the results of steps that were planned for it are dropped."""
        return self.sequence.running is self


class WaitingQueue:
    """First come, first served, except that a sequence may be forked from a prefill early."""

    def __init__(self) -> None:
        self._keys: OrderedDict[Sequence, Hashable | None] = OrderedDict()
        self._by_key: dict[Hashable, dict[Sequence, None]] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._keys

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._keys)

    def add(self, sequence: Sequence, first: bool = False) -> None:
        key = self._keys[sequence] = sequence.fork_key()
        self._keys.move_to_end(sequence, last=not first)
        if key is not None:
            self._by_key.setdefault(key, {})[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        if (key := self._keys.pop(sequence, None)) is not None:
            del self._by_key[key][sequence]
            if not self._by_key[key]:
                del self._by_key[key]

    def with_fork_key(self, key: Hashable, most: int) -> list[Sequence]:
        return list(itertools.islice(self._by_key.get(key, ()), most))
