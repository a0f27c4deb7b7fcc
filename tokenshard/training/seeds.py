"""Seeds for a trainer's rollouts, which make its run repeatable."""

import collections
import hashlib
from collections.abc import Callable


class Seeds:
    """Seeds that follow from the run's seed, the process, the step and the prompt.

    So they depend neither on the order in which requests arrive, nor on where a run was resumed.
    """

    def __init__(self, seed: int, process: int, step: Callable[[], int]) -> None:
        self._root, self.step = (seed, process), step
        self._counted_step, self._taken = -1, collections.Counter[int]()

    def take(self, prompt: object, n: int) -> int:
        """The first of `n` consecutive seeds that this prompt has not had in this step."""
        if (step := self.step()) != self._counted_step:
            self._counted_step = step
            self._taken.clear()
        digest = hashlib.blake2b(repr((self._root, step, prompt)).encode(), digest_size=6)
        first = int.from_bytes(digest.digest())
        self._taken[first] += n
        return first + self._taken[first] - n
