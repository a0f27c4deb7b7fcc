"""Reads a command line as the command does, and runs nothing."""

from unittest import mock

from tests.capture.commands import tokenshard
from tokenshard.cli.commands import choose


def parsed(command, *args):
    """The options, or None if they were refused, and what was printed."""
    with mock.patch.object(choose([command]), "run", return_value=0) as run:
        status, _, err = tokenshard(command, *args)
    assert status == (0 if run.called else 2), err
    return run.call_args.args[0] if run.called else None, err
