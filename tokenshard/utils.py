"""Small helpers that the standard library lacks."""

import contextlib
import gc
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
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


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a while. Unlike `mock.patch.dict`, it leaves the others untouched.

    The host's other threads may be reading or changing the others meanwhile.
    """
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For large imports, which leave little garbage but set off a thousand searches for it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    """A null counts as absent: exported tables and API clients write one for each unset field."""
    return {name: value for name, value in values.items() if value is not None}


def shown(value: Any) -> str:
    """A user's value, abridged for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return f"<a huge {type(value).__name__}>"
