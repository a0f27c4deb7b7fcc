"""Decides what runs in each step. It holds no tensors, and never needs the last step's result.

A step may still be in flight when the next is planned, so the plan reserves rows and state for the
case in which every row of that step gives a token.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats
from tokenshard.protocol.core import CoreRequest
from tokenshard.protocol.plan import Join, RowKind, StepResult
from tokenshard.protocol.records import first_prompt_row
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.scheduler.adapters import AdapterTable
from tokenshard.scheduler.cache.manager import StateManager
from tokenshard.scheduler.cache.routed_experts import RouteCache
from tokenshard.scheduler.grammars import GrammarGate, MaskPacer
from tokenshard.scheduler.output_buffer import OutputBuffer
from tokenshard.scheduler.sequence import RunningSequence, Sequence, SequenceGroup, WaitingQueue
from tokenshard.scheduler.step import Step

# Sequences whose adapters have no slot are passed over, within so many times `max_num_seqs`.
_LOOK_AHEAD = 4


class Scheduler:
    def __init__(self, setup: WorkerSetup, num_blocks: int, stats: EngineStats) -> None:
        self._setup, self._config, self._stats = setup, setup.config, stats
        self._samplers, self._shape = setup.samplers, setup.decode_shape
        self._max_dense_rows = setup.max_dense_rows
        self.states = StateManager(setup, num_blocks)
        keeps_routes = setup.config.enable_return_routed_experts
        self._routes = RouteCache(setup, num_blocks) if keeps_routes else None
        self.outputs = OutputBuffer(setup, stats)
        self.grammars = GrammarGate(
            self._config.tensor_parallel_size, 2 * self._config.max_num_seqs
        )
        self._pacer = MaskPacer()
        self._adapters = AdapterTable(setup.config.max_loras)
        self._lora_digests: Mapping[int | None, str] = {}
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, RunningSequence] = {}  # by priority, and then oldest first
        self._is_out_of_order = False  # A sequence has joined behind one that it should precede.
        self._groups: dict[int, SequenceGroup] = {}  # by request id
        self._free_slots = list(reversed(range(setup.config.max_num_seqs)))
        self._left: list[int] = []  # slots that were freed since the last plan
        self._swaps: dict[int, tuple[int, str]] = {}  # for the next plan's `lora_swaps`
        self._interrupted: dict[Sequence, int] = {}  # their lengths when the cache was forgotten

    def add(self, request: CoreRequest) -> None:
        digest = self._lora_digests.get(request.lora_id)
        group = self._groups[request.id] = SequenceGroup(request, self._setup, digest)
        self.enqueue(self.grammars.add(group))

    def set_loras(self, digests: Mapping[int | None, str], keeps_state: bool) -> None:
        """The sequences of an adapter with new weights keep their state, or compute it again."""
        self._lora_digests = digests
        changed = {
            group: digest
            for group in self._groups.values()
            if (digest := digests.get(group.request.lora_id)) and digest != group.lora_digest
        }
        if not changed:
            return
        affected = [each for each in self.running.values() if each.sequence.group in changed]
        for running in affected:
            self._release_lora(running)
        for running in affected:
            group = running.sequence.group
            # The old weights keep their slot if another adapter has the same ones.
            if keeps_state and not group.is_scoring and self._adapters.has_room(changed[group]):
                running.is_stale = True
                self._swaps[running.slot] = self._acquire_lora(running, changed[group])
        self._set_back([running.sequence for running in affected if not running.lora_digest])
        for group, digest in changed.items():
            group.replace_lora(digest)

    def enqueue(self, groups: Iterable[SequenceGroup]) -> None:
        for group in groups:
            for sequence in group.sequences.values():
                self.waiting.add(sequence)

    def abort(self, request_id: int, choices: Iterable[int] | None) -> None:
        """End these choices, or all. Those that have ended already are passed over."""
        sequences = group.sequences if (group := self._groups.get(request_id)) else {}
        for index in list(sequences if choices is None else choices):
            if sequence := sequences.get(index):
                sequence.finish_reason = FinishReason.ABORT
                self._retire(sequence)

    def plan(self, in_flight: Collection[Step]) -> Step | None:
        """The next step. Requests with slow masks sit it out, unless there is no other work."""
        if self._is_out_of_order:
            self.running = dict(sorted(self.running.items(), key=lambda item: item[0].priority))
            self._is_out_of_order = False
        resting = self._pacer.resting()
        step = self._plan(self._pacer.select(self.running.values(), resting), in_flight)
        if step or in_flight or not resting:
            return step
        self._pacer.forgive()
        return self._plan(self._pacer.select(self.running.values(), ()), in_flight)

    def _plan(self, sequences: list[RunningSequence], in_flight: Iterable[Step]) -> Step | None:
        """Running sequences go first, in their order, and then as many new ones as fit."""
        step, preemptions = Step(self._samplers, self._shape.kind), self._stats.preemptions
        prefilled, in_order = [], iter(sequences)
        while running := self._schedule_decodes(step, in_order):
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
        step.plan.lora_swaps, self._swaps = self._swaps, {}
        return step

    def update(self, step: Step, results: list[StepResult]) -> None:
        """Take in a step's results: extend its sequences, cache their blocks, and end some."""
        advanced, finished, unkept_rows, not_finite = self.outputs.add(step, results)
        if slow := [each for result in results for each in result.slow_masks]:
            self._pacer.charge([(step.readers[i], seconds) for i, seconds in slow])
        for running, rows in unkept_rows:
            running.planned -= rows
        for running in not_finite:
            # Any block that the sequence computed may be where the NaN began.
            first = running.cached // self._config.block_size
            self.states.evict(running.sequence.block_hashes[first:])
        for running, end in advanced.items():
            if end >= running.confirm_at and running.is_current and running not in not_finite:
                self._confirm_state(running, end)
        for sequence in finished:
            self._retire(sequence)

    def report(self, sequence: Sequence) -> None:
        """Make all that a sequence has gained due, and cache the blocks that it has filled."""
        if (running := sequence.running) and self.outputs.catch_up(running):
            self._confirm_state(running, sequence.length - 1)
        self.outputs.report(sequence)

    def forget_cache(self, keeps_state: bool = False) -> None:
        """Empty the prefix cache. Running sequences keep their state, or compute it again."""
        self._set_back([s for s in self.running if not keeps_state or s.group.is_scoring])
        for running in self.running.values():
            running.is_stale = True
        for group in self._groups.values():  # A prompt must be scored under one set of weights.
            group.forget_prompt_rows()
        self.states.evict()
        if self._routes:
            self._routes.clear()

    def recomputing(self) -> list[Sequence]:
        """The sequences that `forget_cache` set back, and that have gained no token since."""
        self._interrupted = {
            sequence: length
            for sequence, length in self._interrupted.items()
            if sequence.length == length and not sequence.finish_reason
        }
        return list(self._interrupted)

    def _set_back(self, sequences: Iterable[Sequence]) -> None:
        """The sequences that have gained nothing since the last time go first, so none starves."""
        chosen = dict.fromkeys(sequences)
        self._interrupted = {each: each.length for each in [*self.recomputing(), *chosen]}
        for sequence in reversed(self._interrupted):
            if sequence in chosen or not sequence.running:
                self._requeue(sequence)

    def _schedule_decodes(
        self, step: Step, sequences: Iterator[RunningSequence]
    ) -> RunningSequence | None:
        """Add sequences that only need their next decode step, as most do, all at once.

        Returns the first sequence that needs more than that.
        """
        rows, decoding = self._shape.rows, list[RunningSequence]()
        room = (self._config.max_num_batched_tokens - step.rows) // rows
        for running in itertools.islice(sequences, room):
            if running.planned + rows > running.reserved and not self._grow(step, running):
                step.decode(decoding, rows)
                return running
            decoding.append(running)
        step.decode(decoding, rows)
        return next(sequences, None)

    def _grow(self, step: Step, running: RunningSequence) -> bool:
        """Give a decoding sequence room for its next step, if that takes no preemption."""
        tokens, to_compute = running.planned + self._shape.rows, running.sequence.max_planned
        if not running.reserved or tokens > to_compute:
            return False
        if not self.states.reserve(step.plan, running.slot, tokens):
            return False
        running.reserved = min(self.states.reserved(running.slot), to_compute)
        return True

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
        sequence, end = running.sequence, running.planned

        def score(kind: RowKind, low: int, high: int, origin: int) -> None:
            """Score the chunk's positions from `low` to `high`, counted from `origin`."""
            low, high = max(low, start), min(high, end)
            rows = range(first_row + low - start, first_row + high - start)
            step.score(running, kind, rows, low - origin)

        self._stats.prefill_tokens += end - start
        last_of_prompt = len(sequence.prompt) - 1
        if running.scored_from is not None:
            origin = first_prompt_row(sequence.group.params)
            score(RowKind.PROMPT, running.scored_from, last_of_prompt, origin)
        if running.traced_from is not None:
            score(RowKind.TRACE, running.traced_from, end, last_of_prompt)
        elif end == running.known:
            step.sample(running, step.rows - 1, self._shape.prefill_tokens)
            return True
        return False

    def _reserve(self, step: Step, running: RunningSequence, tokens: int) -> bool:
        """Preempt the last sequences until there is room. False if that took this one too."""
        while not self.states.reserve(step.plan, running.slot, tokens):
            self._requeue(next(reversed(self.running)))
            self._stats.preemptions += 1
            if not running.is_current:
                return False
        return True

    def _admit(self, step: Step, in_flight: Iterable[Step]) -> None:
        config = self._config
        if not (self._free_slots and self.waiting):
            return
        nearest = itertools.islice(self.waiting, _LOOK_AHEAD * config.max_num_seqs)
        if not (candidates := self._adapters.startable(nearest, len(self._free_slots))):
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
                continue  # The sequence was forked just now, or will be after the prefill.
            if not self._adapters.has_room(sequence.group.lora_digest):
                continue  # A sequence before it has just taken the last slot.
            if sequence.index and sequence.group.next_prompt_row is not None:
                continue  # The prompt's scores must all be there before any choice has a token.
            if any(key in prefilled for prefilled in pending):
                return  # The prompt will be in the prefix cache one step from now.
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

    def _lacks_dense_rows(self, step: Step, sequence: Sequence) -> bool:
        params = sequence.group.params
        is_dense = params.return_prompt_logits or params.return_sample_logits
        return is_dense and step.dense_rows >= self._max_dense_rows

    def _reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the blocks before the first position whose logits are needed."""
        params, size = sequence.group.params, self._config.block_size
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
        serves_others = self._config.enable_prefix_caching and not parent.is_stale
        for child in self.waiting.with_fork_key(key, len(self._free_slots)):
            if child.group is not parent.sequence.group and not serves_others:
                continue
            if self._lacks_dense_rows(step, child):
                return
            if not self.states.fork(step.plan, parent.slot, self._free_slots[-1], parent.known):
                return
            child.block_hashes = list(parent.sequence.block_hashes)
            running = self._join(step, child, parent.known)
            running.is_stale = parent.is_stale
            running.routes = parent.routes.fork(parent.known) if parent.routes else None
            step.add(running, 0)
            step.sample(running, last_row, self._shape.prefill_tokens)

    def _join(self, step: Step, sequence: Sequence, cached: int) -> RunningSequence:
        """Put a sequence into the next free slot, whose state holds its first `cached` tokens."""
        group, tokens = sequence.group, sequence.known_tokens()
        running = RunningSequence(
            sequence,
            slot=self._free_slots.pop(),
            known=len(tokens),
            cached=cached,
            planned=cached,
            scored_from=sequence.next_prompt_row,
            traced_from=sequence.length - 1 if sequence.trace else None,
        )
        self.waiting.discard(sequence)
        last = next(reversed(self.running), sequence)
        self._is_out_of_order |= sequence.priority < last.priority
        self.running[sequence] = sequence.running = running
        settings = next(iter(group.slots)) if group.slots else group.request.settings
        group.slots.add(running.slot)
        lora = None
        if group.request.lora_id is not None:
            assert group.lora_digest, "the core resumed without the request's adapter"
            lora = self._acquire_lora(running, group.lora_digest)
        step.plan.joins.append(
            Join(running.slot, tokens, len(sequence.prompt), cached, sequence.seed, settings, lora)
        )
        self._stats.cached_tokens += cached
        if group.num_cached_tokens is None:
            group.num_cached_tokens = cached
        return running

    def _acquire_lora(self, running: RunningSequence, digest: str) -> tuple[int, str]:
        running.lora_digest = digest
        return self._adapters.acquire(digest), digest

    def _release_lora(self, running: RunningSequence) -> None:
        if digest := running.lora_digest:
            running.lora_digest = None
            self._adapters.release(digest)
            self._swaps.pop(running.slot, None)

    def _confirm_state(self, running: RunningSequence, end: int) -> None:
        """Cache the blocks that are filled for good once the positions before `end` have run."""
        sequence, size = running.sequence, self._config.block_size
        output_run = self._shape.tokens_run(len(sequence.tokens))
        computed = min(end, len(sequence.prompt) + output_run)
        if self._config.enable_prefix_caching:
            sequence.hash_blocks(computed // size, size)
        hashes = [] if running.is_stale else sequence.block_hashes
        running.confirm_at = self.states.confirm(running.slot, computed, hashes)
        if self._routes and running.routes:
            self._routes.confirm(running.routes, computed, hashes)

    def _leave(self, sequence: Sequence) -> None:
        """Report what the sequence has gained, and free its slot if it has one."""
        self.report(sequence)
        self.waiting.discard(sequence)
        if running := self.running.pop(sequence, None):
            sequence.running, running.reserved = None, 0
            self.states.release(running.slot)
            if self._routes:
                self._routes.touch(sequence.block_hashes)
            sequence.group.slots.remove(running.slot)
            self._release_lora(running)
            self._free_slots.append(running.slot)
            self._left.append(running.slot)

    def _requeue(self, sequence: Sequence) -> None:
        self._leave(sequence)
        self.waiting.add(sequence, first=True)

    def _retire(self, sequence: Sequence) -> None:
        """Let go of a sequence that has finished, and of its request if it was the last."""
        self._leave(sequence)
        group = sequence.group
        del group.sequences[sequence.index]
        if not group.sequences:
            del self._groups[group.request.id]
            self.enqueue(self.grammars.remove(group))
