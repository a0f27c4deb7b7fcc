"""Whole requests on one rank, with default settings, beside transformers and vLLM."""

import time
from collections.abc import Iterator

import transformers

from benchmarks import traces, workloads
from benchmarks.figures import OURS, Figure, Options, alternate
from benchmarks.machine import machine
from benchmarks.workloads import LONG, ROLLOUTS, STREAM, Workload, tokenshard_seconds
from tokenshard import Driver, EngineConfig

TARGETS = {ROLLOUTS: 4.0, STREAM: 3.5, LONG: 1.5}


def throughput(options: Options) -> Iterator[Figure]:
    peer = workloads.load_transformers(options.model)
    stages: list[traces.Stage] = []
    times, periods = {}, {}
    with traces.profiled(options.model, stages, executor="inline") as driver:
        for workload in TARGETS:
            contenders = {
                OURS: lambda i, w=workload: tokenshard_seconds(driver, w, i),
                "transformers": lambda i, w=workload: workloads.transformers_seconds(peer, w, i),
            }
            start = time.time()
            times[workload] = alternate(contenders, options.repeats)
            periods[workload] = start, time.time()
    if options.vllm:
        theirs = workloads.vllm_seconds(options.vllm, options.model, [*TARGETS], options.repeats)
        for workload, values in zip(TARGETS, theirs, strict=True):
            times[workload]["vLLM"] = values

    for workload, target in TARGETS.items():
        tokens = workload.output_tokens
        yield Figure(
            workload.name,
            "output tokens/s",
            {label: [tokens / t for t in values] for label, values in times[workload].items()},
            at_least=target,
            limit=tokens / _least_seconds(options.model, workload),
            notes=[traces.breakdown(traces.within(stages, *periods[workload]))],
        )


def outputs(options: Options) -> Iterator[Figure]:
    with Driver(EngineConfig(options.model, device="cpu", executor="inline")) as driver:
        contenders = {
            "on": lambda i: tokenshard_seconds(driver, ROLLOUTS, (i, "on")),
            "off": lambda i: tokenshard_seconds(driver, ROLLOUTS, (i, "off"), outputs=False),
        }
        times = alternate(contenders, 2 * options.repeats)  # the difference is near the noise
    yield Figure("Rollouts with masks and 5 logprobs on, against off", "s", times, at_most=1.03)


def _least_seconds(model: str, workload: Workload) -> float:
    """If each step took only the longer of its arithmetic and one read of its weights."""
    config, best = transformers.AutoConfig.from_pretrained(model), machine()
    hidden, depth = config.hidden_size, config.num_hidden_layers
    queries, kv = (
        heads * config.head_dim
        for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    body = depth * hidden * (2 * queries + 2 * kv + 3 * config.intermediate_size)
    head = hidden * config.vocab_size
    read = (body + head) * config.dtype.itemsize / best.bandwidth

    def step(rows: int, logits_rows: int, context: float) -> float:
        multiplies = rows * (body + 2 * depth * queries * context) + logits_rows * head
        return max(2 * multiplies / best.flops, read)

    length, streams = workload.prompt_tokens, workload.prompts * workload.n
    prefill = step(workload.prompts * length, workload.prompts, length / 2)
    return prefill + sum(step(streams, streams, length + i) for i in range(1, workload.new_tokens))
