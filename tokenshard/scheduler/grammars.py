"""Keeps a request out of the queue until every rank has compiled its grammar."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenshard.driver.requests.request import Request
from tokenshard.protocol.grammars import GrammarUpdate, Vocabulary


@dataclass
class _Grammar:
    ranks_compiling: int
    requests: dict[Request, None] = field(default_factory=dict)  # that are open, oldest first


class GrammarGate:
    """The workers hold at most `capacity` grammars, and drop the longest unused to make room."""

    def __init__(self, ranks: int, capacity: int) -> None:
        self._ranks, self._capacity = ranks, capacity
        self._unsent: dict[str, _Grammar] = {}
        self._compiling: dict[str, _Grammar] = {}
        self._ready: dict[str, _Grammar] = {}
        self._unused: OrderedDict[str, None] = OrderedDict()  # of those that are ready
        self._sent_vocabulary = False

    @property
    def has_work(self) -> bool:
        """Whether there is something to tell the workers, or to ask them."""
        return bool(self._compiling or (self._unsent and self._room()))

    def held(self) -> list[Request]:
        """Any thread may call this."""
        grammars = [*self._unsent.values(), *self._compiling.values()]
        return [request for grammar in grammars for request in list(grammar.requests)]

    def add(self, request: Request) -> bool:
        """True if the request may be queued now. Otherwise `note_compiled` will return it."""
        if (text := request.settings.grammar) is None:
            return True
        grammar = self._find(text) or self._unsent.setdefault(text, _Grammar(self._ranks))
        grammar.requests[request] = None
        self._unused.pop(text, None)
        return text in self._ready

    def remove(self, request: Request) -> None:
        if (text := request.settings.grammar) is None or not (grammar := self._find(text)):
            return
        grammar.requests.pop(request, None)
        if not grammar.requests:
            self._unsent.pop(text, None)
            if text in self._ready:
                self._unused[text] = None

    def next_update(self, vocabulary: Vocabulary) -> GrammarUpdate:
        new = list(itertools.islice(self._unsent, self._room()))
        self._compiling |= {text: self._unsent.pop(text) for text in new}
        excess = len(self._ready) + len(self._compiling) - self._capacity
        dropped = [self._unused.popitem(last=False)[0] for _ in range(excess)]
        for text in dropped:
            del self._ready[text]
        is_first, self._sent_vocabulary = not self._sent_vocabulary, True
        return GrammarUpdate(vocabulary if is_first else None, new, dropped)

    def note_compiled(self, by_rank: Iterable[list[str]]) -> list[Request]:
        """Takes what each rank has finished, and returns the requests that may now be queued."""
        released: list[Request] = []
        for text in itertools.chain.from_iterable(by_rank):
            grammar = self._compiling[text]
            grammar.ranks_compiling -= 1
            if not grammar.ranks_compiling:
                self._ready[text] = self._compiling.pop(text)
                released += grammar.requests
                if not grammar.requests:
                    self._unused[text] = None
        return released

    def forget(self) -> list[Request]:
        """The workers are new, and have no grammars. Returns the requests that are held again."""
        known = self._ready | self._compiling | self._unsent
        self._unsent = {
            text: _Grammar(self._ranks, grammar.requests)
            for text, grammar in known.items()
            if grammar.requests
        }
        self._ready, self._compiling, self._sent_vocabulary = {}, {}, False
        self._unused.clear()
        return self.held()

    def _find(self, text: str) -> _Grammar | None:
        return self._ready.get(text) or self._compiling.get(text) or self._unsent.get(text)

    def _room(self) -> int:
        return self._capacity - len(self._ready) - len(self._compiling) + len(self._unused)
