"""What the engine spends outside the model: outputs, idle workers, the driver, queue, start-up."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks import traces
from benchmarks.figures import OURS, Figure, Options, alternate, seconds
from benchmarks.workloads import FILTERS, LOGPROBS, ROLLOUTS, tokenshard_seconds
from tests.checkpoints import tiny_checkpoint
from tokenshard import Driver, EngineConfig, Placement, SamplingParams

RUNNING = 256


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
    with (
        tempfile.TemporaryDirectory() as folder,
        traces.profiled(
            tiny_checkpoint(folder), stages, Placement(cpus_per_worker=1), max_num_seqs=RUNNING
        ) as driver,
    ):
        for repeat in range(options.repeats):
            driver.generate(_short_prompts(RUNNING, repeat), _params(128))
        middle = time.time()
        for repeat in range(options.repeats):
            # A handle may be streamed at any time, so each of its records is delivered at once.
            handles = [driver.submit(p, _params(128)) for p in _short_prompts(RUNNING, repeat)]
            for handle in handles:
                handle.result()
    name = f"Driver time per step of {RUNNING} requests with masks and logprobs"
    yield _time_per_step(name, traces.within(stages, 0, middle), options.repeats, at_most=1.5)
    streams = traces.within(stages, middle, time.time())
    yield _time_per_step(f"{name}, as streams", streams, options.repeats, at_most=None)


def _time_per_step(
    name: str, stages: list[traces.Stage], repeats: int, at_most: float | None
) -> Figure:
    by_name: dict[str, list[float]] = {"plan": [], "launch": [], "deliver": []}
    for stage in stages:
        if stage.name in by_name and stage.sequences == stage.tokens == RUNNING:
            by_name[stage.name].append(1e3 * stage.seconds)
    steps = [sum(parts) for parts in zip(*by_name.values(), strict=True)]
    size = len(steps) // repeats
    means = [statistics.mean(steps[i * size :][:size]) for i in range(repeats)]
    note = ", ".join(f"{stage} {statistics.mean(ms):.2f}" for stage, ms in by_name.items())
    return Figure(name, "ms", {OURS: means}, at_most=at_most, notes=[note])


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
    command = [sys.executable, "-m", "tokenshard", "generate", options.model, "--device", "cpu"]
    command += ["--prompt", "Hello", "--max-tokens", "1"]
    run = {OURS: lambda _: seconds(subprocess.run, command, check=True, capture_output=True)}
    name = "From starting the command to its exit after one token, with warm caches"
    yield Figure(name, "s", alternate(run, options.repeats), at_most=10)


def _short_prompts(count: int, repeat: int) -> list[list[int]]:
    return [[2 + repeat % 200, 2 + i % 200, 2 + i // 200, 7, 8, 9] for i in range(count)]


def _params(tokens: int) -> SamplingParams:
    return SamplingParams(
        **FILTERS, max_tokens=tokens, ignore_eos=True, logprobs=LOGPROBS, return_sampling_mask=True
    )
