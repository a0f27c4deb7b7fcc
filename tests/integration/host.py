"""A program that embeds the executor. It reports on itself as JSON, and then waits to be killed."""

import contextlib
import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import ray

from tests.integration.clusters import ROOT
from tests.integration.processes import eventually, kill_family
from tests.integration.scripted import Act, InOrderActor, plan, worker_setup
from tokenshard.executors.ray import RayExecutor, ranks


@contextlib.contextmanager
def running_host(thread, environment):
    """The program's process and its report. `thread` is where it starts the executor."""
    command = [sys.executable, "-m", __name__, thread]
    with subprocess.Popen(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE) as host:
        try:
            report = json.loads(host.stdout.readline())  # so nothing else was printed first
            frozen = psutil.Process(report["workers"][0])
            eventually(lambda: frozen.status() == psutil.STATUS_STOPPED)
            yield host, report
        finally:
            kill_family(host)


def settings():
    """What belongs to the host. /proc shows the handlers that C code installs, too."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    loggers = [logging.getLogger(), logging.getLogger("ray")]
    return {
        "environment": dict(os.environ),
        "signals": [repr(signal.getsignal(number)) for number in range(1, 32)],
        "caught": int(status["SigCgt"], 16) % 2**31,
        "faulthandler": faulthandler.is_enabled(),
        "logging": [(lg.level, [(id(h), id(h.formatter)) for h in lg.handlers]) for lg in loggers],
    }


def main():
    ranks.RankActor = InOrderActor
    setup = worker_setup(device="cpu")
    before = settings()
    if sys.argv[1] == "thread":
        with ThreadPoolExecutor(1) as short_lived:
            executor = short_lived.submit(RayExecutor, setup).result()
    else:
        executor = RayExecutor(setup)
    executor.allocate_cache(1)
    executor.launch(plan(1))
    executor.collect()
    executor.launch(plan(2, Act.FREEZE))  # the hardest state to be cleared up from
    report = {
        "before": before,
        "after": settings(),
        "workers": [worker.pid for worker in executor.workers],
        "address": ray.get_runtime_context().gcs_address,
    }
    print(json.dumps(report), flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
