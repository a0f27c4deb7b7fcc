"""Progress through a capture's windows: a bar on a terminal, and elsewhere a line now and then."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich import progress

from tokenshard.cli.terminal import stderr

logger = logging.getLogger(__name__)

_LOG_INTERVAL = 30  # seconds


@contextlib.contextmanager
def meter(label: str) -> Iterator[Callable[[int, int], None]]:
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    bar = progress.Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal
    )
    task, logged = bar.add_task(label, total=None), time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total)
        if not stderr.is_terminal and time.monotonic() > logged + _LOG_INTERVAL:
            logged = time.monotonic()
            logger.info("%s: %d of %d windows", label, done, total)

    with bar:
        yield update
