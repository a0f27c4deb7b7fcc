"""Progress through a long run: a bar on a terminal, and elsewhere a line now and then."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich import progress

from tokenshard.cli.terminal import printable, stderr

logger = logging.getLogger(__name__)

_LOG_INTERVAL = 30  # seconds


@contextlib.contextmanager
def meter(
    label: str, summary: Callable[[], str] | None = None, draw: bool = True
) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a function to call with how many items are done, and their total if it is known.

    `summary` gives the text of a log line, and the caller then logs the final line itself. Without
    `summary`, each line counts a capture's windows, and the final line is logged here.
    """
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),  # A model's name is not markup.
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.MofNCompleteColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        disable=not (draw and stderr.is_terminal),
    )
    task, logged = bar.add_task(printable(label), total=None), time.monotonic()

    def update(done: int, total: int | None) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total)
        is_last = done == total and not summary
        if not stderr.is_terminal and (is_last or time.monotonic() > logged + _LOG_INTERVAL):
            logged = time.monotonic()
            logger.info(summary() if summary else f"{label}: {done} of {total} windows")

    with bar:
        yield update
