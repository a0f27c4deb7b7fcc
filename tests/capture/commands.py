"""Runs the commands as a user does, but without starting a process."""

import contextlib
import gc
import io
import json
import logging
import signal
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from examples.quantisation import sample_text
from tests.ranks import ranks_on_threads
from tokenshard.cli import main

TEXT = sample_text(600)
CONTEXT = 96


class Run(NamedTuple):
    status: int
    out: str
    err: str


def tokenshard(*args, on_launch=lambda plan: None, encoding="utf-8"):
    """Run a command in this process, with its ranks on threads."""
    logger, threads = logging.getLogger("tokenshard"), torch.get_num_threads()
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["tokenshard", *map(str, args)]),
        mock.patch.object(signal, "signal"),
        mock.patch.object(gc, "freeze"),
        mock.patch.multiple(logger, handlers=[], propagate=True),
        mock.patch.multiple(logging.getLogger("uvicorn"), handlers=[], propagate=True),
        ranks_on_threads(on_launch),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exit,
    ):
        main()
    logger.setLevel(logging.NOTSET)
    torch.set_num_threads(threads)
    return Run(exit.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def capture(model, text, folder, *args, **hooks):
    options = f"--context={CONTEXT}", "--shard-tokens=150", "--num-kv-blocks=64"
    return tokenshard(
        "capture", model, "--text", text, "--output", folder, *options, *args, **hooks
    )


def kld(*args, **hooks):
    run = tokenshard("kld", *args, "--json=-", **hooks)
    assert run.status == 0, run.err
    return json.loads(run.out)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
