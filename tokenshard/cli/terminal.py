"""Writing to a terminal. Text from users and models is shown, never interpreted."""

import logging
import re

from rich.console import Console

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """`text` with control characters, other than tab and newline, spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class LogHandler(logging.Handler):
    """Logs through the console that draws progress, so that the two do not garble each other."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        stderr.print(label + printable(self.format(record)), soft_wrap=True)
