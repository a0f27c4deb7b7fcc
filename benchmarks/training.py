"""One forward and backward pass of exact training, beside transformers' own."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch
import torch.nn.functional as F

from benchmarks import workloads
from benchmarks.figures import OURS, Figure, Options, alternate, seconds
from benchmarks.memory import peak_megabytes
from tokenshard import Driver, EngineConfig, SamplingParams
from tokenshard.training import make_exact, pad_rollouts

# The rollouts have one length, so that leaving out padding gains nothing.
MICRO_BATCH = workloads.Workload("A micro-batch", 4, 32, 96, sampled=True)
PEER, MASKED = "transformers", f"{OURS}, masks"


def step(options: Options) -> Iterator[Figure]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        times, peaks = pool.submit(measure, options.model, options.repeats).result()
    name = "Forward and backward in float32"
    for ours, target in (OURS, 1.15), (MASKED, 1.0):
        yield Figure(name, "s", {ours: times[ours], PEER: times[PEER]}, at_most=target)
    peaks = {label: peaks[label] for label in (OURS, PEER, MASKED)}
    yield Figure(f"{name}: peak memory beyond the weights", "MB", peaks, at_most=1.0)


def measure(
    model: str, repeats: int, workload: workloads.Workload = MICRO_BATCH
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    params = SamplingParams(**workload.params(), seed=0, return_sampling_mask=True)
    with Driver(EngineConfig(model, device="cpu", executor="inline", num_kv_blocks=64)) as driver:
        masked = pad_rollouts(driver.generate(workload.fresh(0), params))
    del driver
    raw = replace(masked, mask_ids=None, mask_offsets=None, sampling_settings=())
    policy = workloads.load_transformers(model).train()
    plain, new = policy.forward, workload.new_tokens
    make_exact(policy)

    def theirs() -> torch.Tensor:
        """Like ours, this makes logits for the completions alone."""
        logits = plain(raw.input_ids[:, :-1], logits_to_keep=new, use_cache=False).logits
        return -F.cross_entropy(logits.flatten(0, 1), raw.input_ids[:, -new:].flatten())

    def ours_with_masks() -> torch.Tensor:
        logprobs = masked.logprobs_under(policy)
        assert torch.equal(logprobs, masked.sampling_logprobs)
        return logprobs

    def run(label: str) -> None:
        passes[label]().sum().backward()
        policy.zero_grad()

    passes = {OURS: lambda: raw.logprobs_under(policy), MASKED: ours_with_masks, PEER: theirs}
    times = alternate({k: lambda _, k=k: seconds(run, k) for k in passes}, repeats)
    peaks = {label: [peak_megabytes(lambda k=label: run(k))] for label in passes}
    return times, peaks
