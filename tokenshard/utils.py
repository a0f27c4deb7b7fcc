"""Small helpers that the standard library lacks."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def cdiv(total: int, size: int) -> int:
    """`total / size`, rounded up."""
    return -(-total // size)


class LastResult(Generic[T]):
    """Like an `lru_cache` of one entry, for arguments that cannot be hashed and never change.

    A decode step mostly has the rows of the step before, so what follows from them can be kept.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._last: tuple[tuple[Any, ...], T] | None = None

    def __call__(self, *arguments: Any) -> T:
        if self._last is None or self._last[0] != arguments:
            self._last = arguments, self._function(*arguments)
        return self._last[1]
