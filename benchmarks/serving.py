"""Streamed completions over HTTP: `tokenshard serve` in turns with llama.cpp's server."""

import contextlib
import functools
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from benchmarks import throughput
from benchmarks.engines import Process, Server, Tokenshard
from benchmarks.figures import Figure, Options, alternate, short
from benchmarks.throughput import Contender
from benchmarks.workloads import ROLLOUTS, Workload

USERS = 8
LOAD = Workload("Streamed load", 3 * USERS, 128, 64)
RATE = f"{USERS} users' streams"
PERCENTILES = {"median": 50, "99th percentile": 99}


def serving(options: Options) -> Iterator[Figure]:
    load = LOAD.shrunk(options.shrink)
    contenders = {contender.label: contender for contender in _contenders(options)}
    if not contenders:
        raise SystemExit("The serving part needs tokenshard or llama.cpp among --engines.")
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def turn(label: str, server: Server, client: Process, repeat: int) -> float:
        rate, latencies = _run(server, client, load, repeat)
        for name, milliseconds in latencies.items():
            samples[name][label].append(milliseconds)
        print(f"{load.name}, repeat {repeat}: {short(rate)} tokens/s from {label}", flush=True)
        return rate

    with contextlib.ExitStack() as stack:
        turns = {}
        for label, (engine, settings) in contenders.items():
            server = engine.server(settings, USERS, load.prompt_tokens + 2 * load.new_tokens)
            stack.callback(server.close)
            command = [sys.executable, "-m", "benchmarks.http_client", server.url]
            client = stack.enter_context(contextlib.closing(Process("The HTTP client", command)))
            _run(server, client, load.shrunk(4), "warm-up")
            turns[label] = functools.partial(turn, label, server, client)
        rates = alternate(turns, options.repeats, warm_up=False)

    ours, theirs = throughput.ranked(rates)
    order = [*ours[:1], *theirs, *ours[1:]]  # The ratio is of the first two.
    details = {
        "workload": asdict(load) | {"users": USERS},
        "settings": {label: contenders[label].settings for label in order},
    }
    for name, values in {RATE: rates, **samples}.items():
        unit = "output tokens/s" if name == RATE else "ms"
        ordered = {label: values[label] for label in order}
        yield Figure(options.title(name), unit, ordered, details=details)


def _contenders(options: Options) -> Iterator[Contender]:
    """llama.cpp's server gets the settings that win its trial of the rollouts."""
    trial = throughput.TRIALS[ROLLOUTS].shrunk(options.shrink)
    for engine in throughput.chosen_engines(options, ["tokenshard", "llama.cpp"]):
        if isinstance(engine, Tokenshard):
            yield from (Contender(engine, {"precision": p}) for p in engine.options["precision"])
        else:
            yield Contender(engine, throughput.best_settings(engine, trial))


def _run(
    server: Server, client: Process, load: Workload, repeat: object
) -> tuple[float, dict[str, float]]:
    """The output tokens a second, and each latency in milliseconds."""
    bodies = _bodies(load, repeat)
    with server.turn():
        result = client.call("stream", bodies=bodies, users=USERS)
    waits = {
        "Time to the first token": [wait for request in result["waits"] for wait in request[:1]],
        "Time between tokens": [wait for request in result["waits"] for wait in request[1:]],
    }
    latencies = {
        f"{name}, {statistic}": 1e3 * float(np.percentile(values, percentile))
        for name, values in waits.items()
        for statistic, percentile in PERCENTILES.items()
    }
    return sum(body["max_tokens"] for body in bodies) / result["seconds"], latencies


def _bodies(load: Workload, repeat: object) -> list[dict[str, Any]]:
    """The answers differ in length, so that new prompts arrive while others are decoded."""
    source, half = random.Random(f"{load} {repeat}"), load.new_tokens // 2
    return [
        load.params()
        | {"prompt": prompt, "max_tokens": load.new_tokens + source.randint(-half, half)}
        for prompt in load.fresh(repeat)
    ]
