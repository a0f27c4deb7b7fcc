"""What is spent outside the model: outputs, idle workers, driver, server, queue, start-up."""

import compileall
import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch

from benchmarks import traces
from benchmarks.engines import ROOT, Process, environment, failure
from benchmarks.figures import OURS, Figure, Options, alternate, seconds
from benchmarks.workloads import FILTERS, LOGPROBS, ROLLOUTS, tokenshard_seconds
from tests.checkpoints import tiny_checkpoint
from tokenshard import Driver, EngineConfig, Placement, SamplingParams
from tokenshard.server.config import SWITCH_INTERVAL, ServerConfig
from tokenshard.server.server import Server

RUNNING, TOKENS = 256, 128
MSGPACK, JSON = "application/msgpack; version=2", "application/json"

Prompts = list[list[int]]


def outputs(options: Options) -> Iterator[Figure]:
    with Driver(EngineConfig(options.model, device="cpu", executor="inline")) as driver:
        contenders = {
            "on": lambda i: tokenshard_seconds(driver, ROLLOUTS, (i, "on")),
            "off": lambda i: tokenshard_seconds(driver, ROLLOUTS, (i, "off"), outputs=False),
        }
        times = alternate(contenders, 2 * options.repeats)  # the difference is near the noise
    yield Figure("Rollouts with masks and 5 logprobs on, against off", "s", times, at_most=1.03)


def idle(options: Options) -> Iterator[Figure]:
    stages: list[traces.Stage] = []
    periods = []
    with traces.profiled(options.model, stages, executor="ray") as driver:
        for repeat in range(options.repeats + 1):
            start = time.time()
            tokenshard_seconds(driver, ROLLOUTS, repeat)
            periods.append((start, time.time()))
    shares, rates = [], []
    for start, end in periods[1:]:
        busy = [stage for stage in traces.within(stages, start, end) if not stage.on_driver]
        span = busy[-1].start + busy[-1].seconds - busy[0].start
        shares.append(100 * (1 - sum(stage.seconds for stage in busy) / span))
        rates.append(ROLLOUTS.output_tokens / (end - start))
    note = f"{statistics.median(rates):.0f} output tokens/s"
    name = "A Ray worker's idle time between steps of the rollouts"
    yield Figure(name, "%", {OURS: shares}, at_most=5, notes=[note])


def driver_time(options: Options) -> Iterator[Figure]:
    """A tiny model on a one-thread Ray worker, so that the driver has a core, as beside a GPU."""
    stages: list[traces.Stage] = []
    periods = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        traces.profiled(
            tiny_checkpoint(folder), stages, Placement(cpus_per_worker=1), max_num_seqs=RUNNING
        ) as driver,
        _served(driver) as post,
    ):
        fronts = [
            ("from generate", 1.5, lambda prompts: driver.generate(prompts, _params(TOKENS))),
            ("over HTTP", 1.5, post),
            ("as streams", 3, functools.partial(_submit_each, driver)),
            ("as streams over HTTP", 3, functools.partial(post, stream=True)),
        ]
        batches = itertools.count()
        for front, _, run in fronts:
            for _ in range(options.repeats):
                start = time.time()
                _start_together(driver, run, _short_prompts(RUNNING, next(batches)))
                periods[front].append((start, time.time()))
    for front, target, _ in fronts:
        name = f"Driver time per step of {RUNNING} requests with masks and logprobs, {front}"
        runs = [_ms_per_step(traces.within(stages, *period)) for period in periods[front]]
        note = ", ".join(
            f"{stage} {statistics.mean(r[stage] for r in runs):.2f}" for stage in runs[0]
        )
        totals = [sum(run.values()) for run in runs]
        yield Figure(name, "ms", {OURS: totals}, at_most=target, notes=[note])


def server_cpu(options: Options) -> Iterator[Figure]:
    """The process runs the tiny model too, on one thread, since more would spin when idle."""
    with (
        tempfile.TemporaryDirectory() as folder,
        _one_thread(),
        Driver(
            EngineConfig(
                tiny_checkpoint(folder), device="cpu", executor="inline", max_num_seqs=RUNNING
            )
        ) as driver,
        _served(driver) as post,
    ):
        batches = itertools.count()

        def cpu_seconds(run: Callable[[Prompts], object], _repeat: int) -> float:
            prompts, start = _short_prompts(RUNNING, next(batches)), time.process_time()
            run(prompts)
            return time.process_time() - start

        generate = functools.partial(driver.generate, sampling_params=_params(TOKENS))
        for encoding, accept, target in ("MessagePack", MSGPACK, 1.25), ("JSON", JSON, None):
            contenders = {
                "over HTTP": functools.partial(cpu_seconds, functools.partial(post, accept=accept)),
                "Driver.generate": functools.partial(cpu_seconds, generate),
            }
            name = (
                f"CPU time for {RUNNING} unstreamed rollouts with masks and logprobs, as {encoding}"
            )
            yield Figure(name, "s", alternate(contenders, options.repeats), at_most=target)


@contextlib.contextmanager
def _served(driver: Driver) -> Iterator[Callable[..., None]]:
    """Serves the driver as `tokenshard serve` would. Gives a call that runs a batch of rollouts."""
    with contextlib.closing(Server(ServerConfig(port=0))) as server:
        server.serve(driver.engine)
        command = [sys.executable, "-m", "benchmarks.http_client", server.url]
        with contextlib.closing(Process("The HTTP client", command)) as client:

            def post(prompts: Prompts, accept: str = MSGPACK, stream: bool = False) -> None:
                common = {"sampling_params": msgspec.to_builtins(_params(TOKENS)), "stream": stream}
                bodies = [{"token_ids": prompt} | common for prompt in prompts]
                usual = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH_INTERVAL)
                try:
                    client.call("generate", bodies=bodies, accept=accept)
                finally:
                    sys.setswitchinterval(usual)

            yield post


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _submit_each(driver: Driver, prompts: Prompts) -> None:
    """A handle may be streamed at any time, so each of its records is delivered at once."""
    for handle in [driver.submit(prompt, _params(TOKENS)) for prompt in prompts]:
        handle.result()


def _start_together(driver: Driver, run: Callable[[Prompts], object], prompts: Prompts) -> None:
    """Holds the engine until all the requests have come, so that every step has all of them."""
    driver.pause("keep", clear_cache=False)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run, prompts)
        while driver.stats().waiting < len(prompts) and not running.done():
            time.sleep(0.01)
        driver.resume()
        running.result()


def _ms_per_step(stages: list[traces.Stage]) -> dict[str, float]:
    """The driver's time in each stage, without its waits and the steps that prefill."""
    own = [s for s in stages if s.on_driver and s.name != "wait" and s.tokens <= s.sequences]
    steps = sum(stage.name == "launch" for stage in own)
    times: dict[str, float] = defaultdict(float)
    for stage in own:
        times[stage.name] += 1e3 * stage.seconds / steps
    return times


def queue(options: Options) -> Iterator[Figure]:
    """A tiny model, so that the queue is what takes the time."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Driver(EngineConfig(tiny_checkpoint(folder), device="cpu", executor="inline")) as driver,
    ):
        contenders = {
            f"{count:,} requests": lambda i, count=count: seconds(
                driver.generate, _short_prompts(count, i), _params(8)
            )
            for count in (20_000, 2_000)
        }
        times = alternate(contenders, options.repeats)
    yield Figure("Ten times the requests queued", "s", times, at_most=11)


def start_up(options: Options) -> Iterator[Figure]:
    """A first run starts from an empty kernel cache, and a later one from what the first left."""
    checkouts = {OURS: ROOT} | ({"Baseline": options.baseline} if options.baseline else {})
    later: dict[str, list[float]] = {label: [] for label in checkouts}

    def first_and_later(label: str, _repeat: int) -> float:
        with tempfile.TemporaryDirectory() as cache:
            first, second = (_to_first_token(checkouts[label], options.model, cache) for _ in "12")
        later[label].append(second)
        return first

    for checkout in checkouts.values():  # An installed package comes with its bytecode.
        compileall.compile_dir(checkout / "tokenshard", quiet=2)
    turns = {label: functools.partial(first_and_later, label) for label in checkouts}
    first = alternate(turns, options.repeats, warm_up=False)
    name = "From starting the command to its first token"
    if options.baseline:
        first_target, later_target, note = 0.5, 0.5, f"The baseline is {options.baseline}."
    else:
        first_target, later_target, note = None, 10, "--baseline times another checkout too."
    yield Figure(f"{name}, in a first run", "s", first, at_most=first_target, notes=[note])
    yield Figure(f"{name}, in a later run", "s", later, at_most=later_target, notes=[note])


def _to_first_token(checkout: Path, model: str, kernel_cache: str) -> float:
    # Without -P, Python would import the package of the working directory.
    command = [sys.executable, "-P", "-u", "-m", "tokenshard", "generate", model]
    command += ["--device", "cpu", "--prompt", "Hello", "--max-tokens", "1"]
    variables = environment(checkout) | {"NUMBA_CACHE_DIR": kernel_cache}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=variables) as child:
            printed = child.stdout.read(1)  # Standard output has nothing before the result.
            elapsed = time.perf_counter() - start
            child.stdout.read()
        if child.returncode or not printed:
            log.seek(0)
            raise failure(f"`tokenshard generate` of {checkout}", log.read())
    return elapsed


def _short_prompts(count: int, repeat: int) -> Prompts:
    return [[2 + repeat % 200, 2 + i % 200, 2 + i // 200, 7, 8, 9] for i in range(count)]


def _params(tokens: int) -> SamplingParams:
    return SamplingParams(
        **FILTERS, max_tokens=tokens, ignore_eos=True, logprobs=LOGPROBS, return_sampling_mask=True
    )
