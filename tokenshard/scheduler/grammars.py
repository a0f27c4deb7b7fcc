"""Keeps a request out of the queue until every rank has compiled its grammar."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenshard.protocol.grammars import GrammarUpdate, Vocabulary
from tokenshard.scheduler.sequence import SequenceGroup


@dataclass
class _Grammar:
    ranks_compiling: int
    groups: dict[SequenceGroup, None] = field(default_factory=dict)  # its users, oldest first


class GrammarGate:
    """The workers hold at most `capacity` grammars, and drop the longest unused to make room."""

    def __init__(self, ranks: int, capacity: int) -> None:
        self._ranks, self._capacity = ranks, capacity
        self._unsent: dict[str, _Grammar] = {}
        self._compiling: dict[str, _Grammar] = {}
        self._ready: dict[str, _Grammar] = {}
        self._unused: OrderedDict[str, None] = OrderedDict()  # ready, but used by no request
        self.unsent_vocabulary: Vocabulary | None = None  # It goes with the first grammar.

    @property
    def has_work(self) -> bool:
        """Whether there is something to tell the workers, or to ask them."""
        return bool(self._compiling or (self._unsent and self._room()))

    def held_sequences(self) -> int:
        """How many sequences wait for their grammar. Any thread may call this."""
        grammars = [*self._unsent.values(), *self._compiling.values()]
        return sum(len(group.sequences) for grammar in grammars for group in list(grammar.groups))

    def add(self, group: SequenceGroup) -> bool:
        """True if the request may be queued now. Otherwise `note_compiled` will return it."""
        if (text := group.request.settings.grammar) is None:
            return True
        grammar = self._find(text) or self._unsent.setdefault(text, _Grammar(self._ranks))
        grammar.groups[group] = None
        self._unused.pop(text, None)
        return text in self._ready

    def remove(self, group: SequenceGroup) -> None:
        if (text := group.request.settings.grammar) is None or not (grammar := self._find(text)):
            return
        grammar.groups.pop(group, None)
        if not grammar.groups:
            self._unsent.pop(text, None)
            if text in self._ready:
                self._unused[text] = None

    def next_update(self) -> GrammarUpdate:
        new = list(itertools.islice(self._unsent, self._room()))
        self._compiling |= {text: self._unsent.pop(text) for text in new}
        excess = len(self._ready) + len(self._compiling) - self._capacity
        dropped = [self._unused.popitem(last=False)[0] for _ in range(excess)]
        for text in dropped:
            del self._ready[text]
        vocabulary, self.unsent_vocabulary = self.unsent_vocabulary, None
        return GrammarUpdate(vocabulary, new, dropped)

    def note_compiled(self, by_rank: Iterable[list[str]]) -> list[SequenceGroup]:
        """Takes what each rank has finished, and returns the requests that may now be queued."""
        released: list[SequenceGroup] = []
        for text in itertools.chain.from_iterable(by_rank):
            grammar = self._compiling[text]
            grammar.ranks_compiling -= 1
            if not grammar.ranks_compiling:
                self._ready[text] = self._compiling.pop(text)
                released += grammar.groups
                if not grammar.groups:
                    self._unused[text] = None
        return released

    def _find(self, text: str) -> _Grammar | None:
        return self._ready.get(text) or self._compiling.get(text) or self._unsent.get(text)

    def _room(self) -> int:
        return self._capacity - len(self._ready) - len(self._compiling) + len(self._unused)
