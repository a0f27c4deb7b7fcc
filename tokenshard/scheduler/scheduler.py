"""Decides what runs in each step. It holds no tensors, and never needs the last step's result.

A step may still be in flight when the next is planned, so the plan reserves rows and state for the
case in which every row of that step gives a token.
"""

import itertools
from collections.abc import Iterable

from tokenshard.api.stats import EngineStats
from tokenshard.driver.requests.request import Request
from tokenshard.protocol.plan import Join, RowKind
from tokenshard.protocol.records import first_prompt_row
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.backlog import Backlog
from tokenshard.scheduler.cache.manager import StateManager
from tokenshard.scheduler.cache.routed_experts import RouteCache
from tokenshard.scheduler.decodes import Decodes
from tokenshard.scheduler.delivery import Outcome
from tokenshard.scheduler.grammars import GrammarGate
from tokenshard.scheduler.sequence import RunningSequence, Sequence, WaitingQueue
from tokenshard.scheduler.step import Step
from tokenshard.scheduler.suspects import Suspects


class Scheduler:
    def __init__(self, setup: WorkerSetup, num_blocks: int, stats: EngineStats) -> None:
        self._config, self._stats = setup.config, stats
        self._samplers, self._shape = setup.samplers, setup.decode_shape
        self._max_dense_rows = setup.max_dense_rows
        self.states = StateManager(setup, num_blocks)
        keeps_routes = setup.config.enable_return_routed_experts
        self._routes = RouteCache(setup, num_blocks) if keeps_routes else None
        self._decodes, self.backlog = Decodes(setup, self.states), Backlog(setup)
        self.waiting = WaitingQueue()
        self.grammars = GrammarGate(
            self._config.tensor_parallel_size, 2 * self._config.max_num_seqs
        )
        self.running: dict[Sequence, RunningSequence] = {}  # oldest first
        self._sequences: dict[Request, list[Sequence]] = {}
        self._slots: dict[Request, set[int]] = {}  # of each request's running sequences
        self._free_slots = list(reversed(range(setup.config.max_num_seqs)))
        self._left: list[int] = []  # slots that were freed since the last plan
        self._suspects = Suspects()
        self._interrupted: dict[Sequence, int] = {}  # their lengths when the cache was forgotten

    def add(self, request: Request) -> None:
        overrun = self._shape.overrun
        self._sequences[request] = [Sequence(request, each, overrun) for each in request.choices]
        self._slots[request] = set()
        if self.grammars.add(request):
            self.enqueue(request)

    def enqueue(self, request: Request) -> None:
        for sequence in self._sequences[request]:
            if not sequence.choice.finish_reason:
                self.waiting.add(sequence)

    def remove(self, request: Request) -> None:
        for sequence in self._sequences.pop(request, ()):
            self.waiting.discard(sequence)
            self._interrupted.pop(sequence, None)
            self._leave(sequence)
        self._slots.pop(request, None)
        self.grammars.remove(request)
        self._suspects.discard(request)

    def plan(self, in_flight: Iterable[Step]) -> Step | None:
        """The next step: running sequences first, oldest first, then as many new ones as fit."""
        step, preemptions = Step(self._samplers, self._shape.kind), self._stats.preemptions
        prefilled, oldest_first = [], iter(list(self.running.values()))
        while running := self._decodes.schedule(step, oldest_first):
            if running.is_current and self._advance(step, running):
                prefilled.append((running, step.rows - 1))
        # Forks come only now, so that no sequence joins and is preempted in the same step.
        for running, last_row in prefilled:
            self._fork(step, running, last_row)
        if self._stats.preemptions == preemptions:
            self._admit(step, in_flight)
        if not step.rows:
            return None
        step.plan.left, self._left = self._left, []
        return step

    def confirm(self, step: Step, outcome: Outcome) -> None:
        """Account for a step whose results have been delivered."""
        for running, rows in outcome.unkept_rows.items():
            running.planned -= rows
        suspect = self._suspects.runs_alone  # Its tokens are counted after every step.
        for running, end in step.scheduled.items():
            sequence = running.sequence
            if sequence.running is not running:
                continue
            if running in outcome.not_finite:
                # Any block that it computed may be where the NaN began.
                first = running.cached // self._config.block_size
                self.states.evict(sequence.block_hashes[first:])
            elif end >= running.confirm_at:
                self._confirm_state(running, end)
            if sequence.choice.finish_reason:
                self._leave(sequence)
            elif running.reserved and not suspect:
                self.backlog.allow(running, step)
        if self._suspects.clear_one() and self._suspects.runs_alone:
            for sequence in reversed(list(self.running)):  # They make way for the next suspect.
                self._requeue(sequence)

    def catch_up(self, request: Request) -> None:
        """Deliver the records that the backlog holds for a request."""
        for sequence in self._sequences.get(request, ()):
            self._catch_up(sequence)

    def forget_cache(self) -> None:
        """The workers' state no longer counts, so every running sequence will compute it again.

        Those that have gained nothing since the last time go first, so that none starves.
        """
        for sequence in self.running:
            self._catch_up(sequence)
        in_order = [*self.recomputing(), *self.running]
        self._interrupted = {sequence: sequence.length for sequence in in_order}
        for sequence in reversed(self._interrupted):
            self._requeue(sequence)
        self.states.evict()
        if self._routes:
            self._routes.clear()

    def recomputing(self) -> list[Sequence]:
        """The sequences that `forget_cache` set back, and that have gained no token since."""
        return [
            sequence
            for sequence, length in self._interrupted.items()
            if sequence.length == length and not sequence.choice.finish_reason
        ]

    def note_crash(self, in_flight: Iterable[Step]) -> Request | None:
        """The workers failed during these steps. Returns the request at fault, if that is known."""
        self.forget_cache()
        for request in self.grammars.forget():  # The new workers must compile them first.
            for sequence in self._sequences[request]:
                self.waiting.discard(sequence)
        requests = [request for step in in_flight for request in step.requests]
        return self._suspects.note_crash(dict.fromkeys(r for r in requests if r in self._sequences))

    def _advance(self, step: Step, running: RunningSequence) -> bool:
        """Schedule as many of a sequence's next rows as fit. True if they complete its prefill."""
        start, decoding = running.planned, running.planned >= running.known
        to_compute = running.sequence.max_planned
        if decoding:
            fewest, wanted = self._shape.unit, self._shape.rows
        else:
            end = self.states.chunk_end(running.slot, start, min(running.known, to_compute))
            fewest, wanted = 1, end - start
        rows = min(wanted, self._config.max_num_batched_tokens - step.rows, to_compute - start)
        if (first_dense := running.first_dense_position) is not None:
            rows = min(rows, max(first_dense - start, 0) + self._max_dense_rows - step.dense_rows)
        if rows < fewest or not self._reserve(step, running, start + rows):
            return False
        first_row = step.rows
        step.add(running, rows)
        if decoding:
            step.sample(running, first_row, rows)
            if first_dense is None:
                running.reserved = min(self.states.reserved(running.slot), to_compute)
            return False
        return self._read_out_prefill(step, running, first_row, start)

    def _read_out_prefill(
        self, step: Step, running: RunningSequence, first_row: int, start: int
    ) -> bool:
        """Add the readouts of a chunk that begins at position `start`. True if it is the last."""
        request, end = running.sequence.request, running.planned

        def score(kind: RowKind, low: int, high: int, origin: int) -> None:
            """Score the chunk's positions from `low` to `high`, counted from `origin`."""
            low, high = max(low, start), min(high, end)
            rows = range(first_row + low - start, first_row + high - start)
            step.score(running, kind, rows, low - origin)

        self._stats.prefill_tokens += end - start
        last_of_prompt = len(request.prompt) - 1
        if running.scored_from is not None:
            origin = first_prompt_row(request.params)
            score(RowKind.PROMPT, running.scored_from, last_of_prompt, origin)
        if running.traced_from is not None:
            score(RowKind.TRACE, running.traced_from, end, last_of_prompt)
        elif end == running.known:
            step.sample(running, step.rows - 1, self._shape.prefill_tokens)
            return True
        return False

    def _reserve(self, step: Step, running: RunningSequence, tokens: int) -> bool:
        """Preempt the newest sequences until there is room. False if that took this one too."""
        while not self.states.reserve(step.plan, running.slot, tokens):
            self._requeue(next(reversed(self.running)))
            self._stats.preemptions += 1
            if not running.is_current:
                return False
        return True

    def _admit(self, step: Step, in_flight: Iterable[Step]) -> None:
        config = self._config
        if not (candidates := self._candidates(in_flight)):
            return
        pending = [earlier.prefilled for earlier in in_flight if config.enable_prefix_caching]
        prefilling = {r.sequence.fork_key() for r in self.running.values() if r.planned < r.known}
        for sequence in candidates:
            key = sequence.fork_key()
            if not self._free_slots or step.rows >= config.max_num_batched_tokens:
                return
            if self._lacks_dense_rows(step, sequence):
                return
            if sequence.running or (key is not None and key in prefilling):
                continue  # It was forked just now, or will be once the prefill is complete.
            if any(key in prefilled for prefilled in pending):
                return  # Its prompt will be in the prefix cache one step from now.
            tokens = sequence.max_planned
            if not sequence.trace:
                tokens = min(tokens, sequence.length + self._shape.overrun)
            hashes = self._reusable_hashes(sequence)
            if self._routes:
                hashes = self._routes.match(hashes)
            cached = self.states.start(step.plan, self._free_slots[-1], hashes, tokens)
            if cached is None:
                return
            running = self._join(step, sequence, cached * config.block_size)
            running.routes = self._routes.start(hashes[:cached]) if self._routes else None
            if self._advance(step, running):
                self._fork(step, running, step.rows - 1)
            else:
                prefilling.add(key)

    def _candidates(self, in_flight: Iterable[Step]) -> list[Sequence]:
        """The waiting sequences that may start now, in order, at most one for each free slot."""
        waiting: Iterable[Sequence] = self.waiting
        if suspect := self._suspects.runs_alone:
            if any(step.requests != [suspect] for step in in_flight):
                return []  # A crash now could still be the last suspect's doing.
            waiting = (own for own in self._sequences[suspect] if own in self.waiting)
        return list(itertools.islice(waiting, len(self._free_slots)))

    def _lacks_dense_rows(self, step: Step, sequence: Sequence) -> bool:
        params = sequence.request.params
        is_dense = params.return_prompt_logits or params.return_sample_logits
        return is_dense and step.dense_rows >= self._max_dense_rows

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the blocks before the first position whose logits are needed."""
        params, size = sequence.request.params, self._config.block_size
        if not self._config.enable_prefix_caching or params.skip_reading_prefix_cache:
            return []
        unscored = sequence.next_prompt_row
        blocks = (sequence.length - 1 if unscored is None else unscored) // size
        sequence.hash_blocks(blocks, size)
        return sequence.block_hashes[:blocks]

    def _fork(self, step: Step, parent: RunningSequence, last_row: int) -> None:
        """Start waiting sequences with the parent's prompt from its state and its last row."""
        if (key := parent.sequence.fork_key()) is None:
            return
        step.prefilled.add(key)
        across_requests = self._config.enable_prefix_caching and not self._suspects.runs_alone
        for child in self.waiting.with_fork_key(key, len(self._free_slots)):
            if child.request is not parent.sequence.request and not across_requests:
                continue
            if self._lacks_dense_rows(step, child):
                return
            if not self.states.fork(step.plan, parent.slot, self._free_slots[-1], parent.known):
                return
            child.block_hashes = list(parent.sequence.block_hashes)
            running = self._join(step, child, parent.known)
            running.routes = parent.routes.fork(parent.known) if parent.routes else None
            step.add(running, 0)
            step.sample(running, last_row, self._shape.prefill_tokens)

    def _join(self, step: Step, sequence: Sequence, cached: int) -> RunningSequence:
        """Put a sequence into the next free slot, whose state holds its first `cached` tokens."""
        request, tokens = sequence.request, sequence.known_tokens()
        running = RunningSequence(
            sequence,
            slot=self._free_slots.pop(),
            record_words=sequence.choice.log.words,
            known=len(tokens),
            cached=cached,
            planned=cached,
            scored_from=sequence.next_prompt_row,
            traced_from=sequence.length - 1 if sequence.trace else None,
        )
        self.waiting.discard(sequence)
        self.running[sequence] = sequence.running = running
        siblings = self._slots[request]
        settings = next(iter(siblings)) if siblings else request.settings
        siblings.add(running.slot)
        seed = sequence.choice.seed
        step.plan.joins.append(
            Join(running.slot, tokens, len(request.prompt), cached, seed, settings)
        )
        self._stats.cached_tokens += cached
        if request.num_cached_tokens is None:
            request.num_cached_tokens = cached
        return running

    def _confirm_state(self, running: RunningSequence, end: int) -> None:
        """Its positions before `end` have been run. Cache the blocks that they fill for good."""
        sequence, size = running.sequence, self._config.block_size
        output_run = self._shape.tokens_run(len(sequence.choice.tokens))
        computed = min(end, len(sequence.request.prompt) + output_run)
        if self._config.enable_prefix_caching:
            sequence.hash_blocks(computed // size, size)
        running.confirm_at = self.states.confirm(running.slot, computed, sequence.block_hashes)
        if self._routes and running.routes:
            self._routes.confirm(running.routes, computed, sequence.block_hashes)

    def _catch_up(self, sequence: Sequence) -> None:
        if sequence.running and self.backlog.flush(sequence.running):
            self._confirm_state(sequence.running, sequence.length)

    def _leave(self, sequence: Sequence) -> None:
        self._catch_up(sequence)
        if running := self.running.pop(sequence, None):
            sequence.running, running.reserved = None, 0
            self.states.release(running.slot)
            if self._routes:
                self._routes.touch(sequence.block_hashes)
            self._slots[sequence.request].remove(running.slot)
            self._free_slots.append(running.slot)
            self._left.append(running.slot)

    def _requeue(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self.waiting.discard(sequence)
        self.waiting.add(sequence, first=True)
