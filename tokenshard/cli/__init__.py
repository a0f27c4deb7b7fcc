"""Internal. The `tokenshard` command.

This module and the package's own import next to nothing, so that `main` is in charge of Ctrl-C
from the first milliseconds.
"""

import os
import signal
import sys

# Each command has a module with a `parser()`, and a `run(options)` that returns the exit status.
SUMMARIES = {
    "generate": "Run prompts, or a file of requests, and report each token's numbers.",
    "serve": "Serve a model over HTTP, on token-level and OpenAI routes.",
    "run-batch": "Run a file of requests in OpenAI's batch format.",
    "capture": "Store a model's predictions for a text, for kld or distillation.",
    "kld": "Measure the KL divergence from a capture to one or more models.",
    "export": "Write out the plain logits or the token ids of a capture.",
}
_ABORTED = "\nAborted!"


def main() -> None:
    # Nothing needs cleaning up yet, and an interrupted import can fail with any exception.
    interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if interruptible:
        signal.signal(signal.SIGINT, _abort)
    from tokenshard.cli.commands import choose, run

    command = choose(sys.argv[1:2])
    try:
        if interruptible:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(run(command, sys.argv[2:]))
    except KeyboardInterrupt:
        print(_ABORTED, file=sys.stderr)
        sys.exit(1)


def _abort(*_: object) -> None:
    print(_ABORTED, file=sys.stderr, flush=True)
    os._exit(1)
