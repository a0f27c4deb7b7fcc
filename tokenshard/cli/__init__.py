"""Internal. The `tokenshard` command.

This module and the package's own import next to nothing, so that `main` is in charge of Ctrl-C
from the first milliseconds.
"""

import os
import signal
import sys

_ABORTED = "\nAborted!"


def main() -> None:
    # Nothing needs cleaning up yet, and an interrupted import can fail with any exception.
    interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if interruptible:
        signal.signal(signal.SIGINT, _abort)
    from tokenshard.cli.commands import run

    try:
        if interruptible:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        print(_ABORTED, file=sys.stderr)
        sys.exit(1)


def _abort(*_: object) -> None:
    print(_ABORTED, file=sys.stderr, flush=True)
    os._exit(1)
