"""A SIMULATION of data parallelism: each worker sleeps for a GPU's step time in place of computing.

The driver, the scheduler processes and Ray are real, and share this machine's cores. Every replica
gets a full batch of RL rollouts with logprobs and sampling masks. The time is that of the whole
job, from the first request's admission to the last result.
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import psutil

from benchmarks.sleeping_worker import sleeping_actor
from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tokenshard import Driver, EngineConfig, RequestOutputKind, SamplingParams
from tokenshard.executors.ray import ranks
from tokenshard.executors.ray.connection import connect

PROMPT_TOKENS, SAMPLES = 64, 8
TARGET = 7 / 8  # of the ideal speed-up


class Run(NamedTuple):
    seconds: float
    tokens: int
    steps: int  # of all replicas
    driver_cpu: float  # seconds
    scheduler_cpu: float  # of all scheduler processes
    worker_cpu: float


def simulate(model: str, replicas: int, options: argparse.Namespace) -> Run:
    rng = random.Random(0)
    count = replicas * options.batch // SAMPLES
    prompts = [rng.choices(range(2, TOKENIZER_SIZE), k=PROMPT_TOKENS) for _ in range(2 * count)]
    config = EngineConfig(
        model,
        device="cpu",
        executor="ray",
        data_parallel_size=replicas,
        max_num_seqs=options.batch,
        max_model_len=PROMPT_TOKENS + options.tokens,
    )
    with (
        mock.patch.object(ranks, "RankActor", sleeping_actor(options.step_ms / 1e3)),
        Driver(config) as driver,
    ):
        schedulers = [
            process
            for process in psutil.Process().children(recursive=True)
            if process.status() != psutil.STATUS_ZOMBIE
            and "SchedulerActor" in " ".join(process.cmdline())
        ]
        workers = [psutil.Process(worker.pid) for worker in driver.workers]

        def totals() -> tuple[float, ...]:
            stats = driver.stats()
            cpu = [sum(sum(p.cpu_times()[:2]) for p in kind) for kind in (schedulers, workers)]
            now = time.perf_counter()
            return now, stats.generated_tokens, stats.steps, time.process_time(), *cpu

        _generate(driver, prompts[:count], 8, options.stream)
        before = totals()
        received = _generate(driver, prompts[count:], options.tokens, options.stream)
        run = Run(*(end - start for start, end in zip(before, totals(), strict=True)))
    assert received == run.tokens == count * SAMPLES * options.tokens
    return run


def _generate(driver: Driver, prompts: list[list[int]], tokens: int, stream: bool) -> int:
    """Returns how many tokens came back with a mask."""
    params = SamplingParams(
        n=SAMPLES,
        max_tokens=tokens,
        top_k=20,
        logprobs=1,
        return_sampling_mask=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY,
    )

    async def read(prompt: list[int]) -> int:
        items = driver.stream(prompt, params)
        return sum([len(c.sampling_mask) async for item in items for c in item.outputs])

    async def read_all() -> int:
        return sum(await asyncio.gather(*map(read, prompts)))

    if stream:
        return asyncio.run(read_all())
    return sum(len(c.sampling_mask) for r in driver.generate(prompts, params) for c in r.outputs)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.replicas", description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[8], help="besides 1")
    parser.add_argument("--step-ms", type=float, default=40, help="a simulated step")
    parser.add_argument("--batch", type=int, default=256, help="sequences on each replica")
    parser.add_argument("--tokens", type=int, default=300, help="of each sequence")
    parser.add_argument("--stream", action="store_true", help="read every request as it runs")
    options = parser.parse_args(arguments)
    if options.batch < SAMPLES or min(*options.replicas, options.tokens, options.step_ms) <= 0:
        parser.error(f"--batch must be at least {SAMPLES}, and the other numbers above 0")

    print(f"SIMULATION: a step of {options.batch} sequences sleeps for {options.step_ms:g} ms")
    print(f"All processes share {len(os.sched_getaffinity(0))} cores.")
    print("CPU times are in ms for one step of one replica. A lone replica's driver schedules it.")
    print("replicas   tokens/s   speed-up     driver  scheduler     worker  cores busy", flush=True)
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as folder, connect():
        positions = PROMPT_TOKENS + options.tokens
        model = tiny_checkpoint(folder, vocab_size=32_000, max_position_embeddings=positions)
        rates: dict[int, float] = {}
        for replicas in sorted({1, *options.replicas}):
            run = simulate(model, replicas, options)
            rates[replicas] = run.tokens / run.seconds
            cpu = run.driver_cpu, run.scheduler_cpu, run.worker_cpu
            line = f"{replicas:>8}{rates[replicas]:>11,.0f}{rates[replicas] / rates[1]:>10.2f}x"
            line += "".join(f"{1e3 * seconds / run.steps:>11.2f}" for seconds in cpu)
            print(f"{line}{sum(cpu) / run.seconds:>12.2f}", flush=True)
    verdict = "met" if rates[replicas] / rates[1] >= TARGET * replicas else "MISSED"
    print(f"{replicas} replicas at least {TARGET * replicas:g}x one: {verdict}")


if __name__ == "__main__":
    main()
