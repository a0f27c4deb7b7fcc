"""Wakes the threads and the asyncio tasks that wait for requests."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable

Waiter = threading.Event | asyncio.Future[None]


def wake(waiters: Iterable[Waiter]) -> None:
    """Each event loop is called once. A call for each stream would hand it the GIL each time."""
    by_loop = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        else:
            by_loop[waiter.get_loop()].append(waiter)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # A loop that was closed has no readers left.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():  # Its reader may have given up, or been woken before.
            future.set_result(None)
