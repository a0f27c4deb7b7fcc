"""When a request with a grammar may run. Nothing here changes what it generates."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from tokenshard.protocol.grammars import GrammarUpdate, Vocabulary
from tokenshard.scheduler.sequence import RunningSequence, SequenceGroup

LARGE_GRAMMAR_BYTES = 2**19
ROOM_FOR_LARGE_GRAMMARS = 2**28  # In bytes. It is more than any one grammar may take.
MOST_UNUSED = 16  # A grammar's lexer grows as it is used, so few are kept for later requests.

_REST_FACTOR = 4  # Beside other requests, slow masks get at most a quarter of the time.
_GRACE = 0.1  # Rests of up to this many seconds are waived, as when a lexer's cache is cold.
_SLOW_MASKS_A_STEP = 0.05  # In seconds, beside the one that has waited longest.


@dataclass(eq=False)
class _Pool:
    """Room on the workers, and the requests that wait for it, oldest first."""

    room: int
    queue: OrderedDict[SequenceGroup, None] = field(default_factory=OrderedDict)


@dataclass
class _Grammar:
    pool: _Pool
    size: int  # in the unit of its pool's room
    ranks_compiling: int
    groups: dict[SequenceGroup, None] = field(default_factory=dict)  # its users, oldest first


class GrammarGate:
    """Keeps a request out of the scheduler's queue until every rank has compiled its grammar.

    The workers hold `capacity` small grammars, and large ones by their bytes, so that a small one
    never waits for a large one. While a request waits for room, later ones wait behind it even if
    their grammars are there, or else no grammar might ever fall out of use.

    The methods that return requests return those that may now be queued.
    """

    def __init__(self, ranks: int, capacity: int) -> None:
        self._ranks = ranks
        self._small, self._large = _Pool(capacity), _Pool(ROOM_FOR_LARGE_GRAMMARS)
        self._held: dict[str, _Grammar] = {}  # These have room, and are ready or will be.
        self._compiling: dict[str, _Grammar] = {}
        self._unused: dict[str, _Grammar] = {}  # ready but used by no request, oldest first
        self._to_compile: list[str] = []
        self._to_drop: list[str] = []
        self.unsent_vocabulary: Vocabulary | None = None  # It goes with the first grammar.

    @property
    def has_work(self) -> bool:
        """Whether there is something to tell the workers, or to ask them."""
        return bool(self._compiling or self._to_drop)

    def held_sequences(self) -> int:
        """How many sequences wait for their grammar. Any thread may call this."""
        compiling = [grammar.groups for grammar in list(self._compiling.values())]
        waiting = [self._small.queue, self._large.queue, *compiling]
        return sum(len(group.sequences) for groups in waiting for group in list(groups))

    def add(self, group: SequenceGroup) -> list[SequenceGroup]:
        settings = group.request.settings
        if settings.grammar is None:
            return [group]
        pool = self._large if settings.grammar_bytes > LARGE_GRAMMAR_BYTES else self._small
        pool.queue[group] = None
        return self._admit()

    def remove(self, group: SequenceGroup) -> list[SequenceGroup]:
        if (text := group.request.settings.grammar) is None:
            return []
        for pool in self._small, self._large:
            pool.queue.pop(group, None)
        if grammar := self._held.get(text):
            grammar.groups.pop(group, None)
            self._note_if_unused(text)
        return self._admit()

    def next_update(self) -> GrammarUpdate:
        update = GrammarUpdate(self.unsent_vocabulary, self._to_compile, self._to_drop)
        self.unsent_vocabulary, self._to_compile, self._to_drop = None, [], []
        return update

    def note_compiled(self, by_rank: Iterable[list[str]]) -> list[SequenceGroup]:
        """Takes what each rank has finished."""
        released: list[SequenceGroup] = []
        for text in itertools.chain.from_iterable(by_rank):
            grammar = self._compiling[text]
            grammar.ranks_compiling -= 1
            if not grammar.ranks_compiling:
                released += self._compiling.pop(text).groups
                self._note_if_unused(text)
        return released + self._admit()

    def _admit(self) -> list[SequenceGroup]:
        released = []
        for pool in self._small, self._large:
            while pool.queue and (grammar := self._hold(group := next(iter(pool.queue)), pool)):
                del pool.queue[group]
                grammar.groups[group] = None
                if not grammar.ranks_compiling:
                    released.append(group)
        while len(self._unused) > MOST_UNUSED:
            self._drop(next(iter(self._unused)))
        return released

    def _hold(self, group: SequenceGroup, pool: _Pool) -> _Grammar | None:
        """The request's grammar, if the workers have it or have room for it."""
        settings = group.request.settings
        text, size = settings.grammar, settings.grammar_bytes if pool is self._large else 1
        assert text is not None
        if text in self._held:
            self._unused.pop(text, None)
            return self._held[text]
        for unused, grammar in list(self._unused.items()):
            if pool.room < size and grammar.pool is pool:
                self._drop(unused)
        if pool.room < size:
            return None
        pool.room -= size
        self._to_compile.append(text)
        self._held[text] = self._compiling[text] = _Grammar(pool, size, self._ranks)
        return self._held[text]

    def _note_if_unused(self, text: str) -> None:
        if not (grammar := self._held[text]).groups and not grammar.ranks_compiling:
            self._unused[text] = grammar

    def _drop(self, text: str) -> None:
        del self._unused[text]
        grammar = self._held.pop(text)
        grammar.pool.room += grammar.size
        self._to_drop.append(text)


class MaskPacer:
    """A whole step waits for its masks, so a request rests for the time that its slow ones took.

    The budget of a mask has to admit large schemas, and so cannot alone keep steps quick.
    """

    def __init__(self) -> None:
        self._rests_until: dict[SequenceGroup, float] = {}
        self._due: dict[RunningSequence, float] = {}  # the seconds of a last mask, oldest first

    def charge(self, slow_masks: Sequence[tuple[RunningSequence, float]]) -> None:
        """Takes the seconds of one step's slow masks, whose requests all share one allowance."""
        groups = [running.sequence.group for running, _ in slow_masks]
        sharers, now = len({*self.resting(), *groups}), time.monotonic()
        for group, (running, seconds) in zip(groups, slow_masks, strict=True):
            since = max(self._rests_until.get(group, 0), now - _GRACE)
            self._rests_until[group] = since + _REST_FACTOR * sharers * seconds
            self._due[running] = seconds

    def resting(self) -> Collection[SequenceGroup]:
        if not self._rests_until:
            return ()
        now, rests = time.monotonic(), self._rests_until.items()
        self._rests_until = {group: until for group, until in rests if until > now - _GRACE}
        return {group for group, until in rests if until > now}

    def forgive(self) -> None:
        """Nothing else wants to run, so nobody has waited for the requests that rest."""
        self._rests_until = dict.fromkeys(self._rests_until, time.monotonic())

    def select(
        self, sequences: Iterable[RunningSequence], resting: Collection[SequenceGroup]
    ) -> list[RunningSequence]:
        """Those that run in the next step. Slow ones take turns, so that no step gets long."""
        if not (self._due or resting):
            return list(sequences)
        self._due = {running: cost for running, cost in self._due.items() if running.is_current}
        awake = [running for running in self._due if running.sequence.group not in resting]
        room = _SLOW_MASKS_A_STEP + (self._due[awake[0]] if awake else 0)
        for running in awake:
            if self._due[running] <= room:
                room -= self._due.pop(running)
        return [r for r in sequences if r not in self._due and r.sequence.group not in resting]
