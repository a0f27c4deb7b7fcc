"""Rollouts from Granite, with experts and without, beside transformers."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import traces, workloads
from benchmarks.figures import OURS, Figure, Options, alternate

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DENSE_MODEL = "ibm-granite/granite-4.0-350m"
# The usual batch at a quarter of its lengths, since these models read far more in a step.
ROLLOUTS = replace(workloads.ROLLOUTS, prompt_tokens=32, new_tokens=16)


def rollouts(options: Options) -> Iterator[Figure]:
    yield short_rollouts("Rollouts with experts", options.model, options.repeats, target=4.0)


def dense_rollouts(options: Options) -> Iterator[Figure]:
    yield short_rollouts("Rollouts of Granite 4.0", options.model, options.repeats, target=4.0)


def short_rollouts(name: str, model: str, repeats: int, target: float) -> Figure:
    peer = workloads.load_transformers(model)
    stages: list[traces.Stage] = []
    with traces.profiled(model, stages, executor="inline") as driver:
        contenders = {
            OURS: lambda i: workloads.tokenshard_seconds(driver, ROLLOUTS, i),
            "transformers": lambda i: workloads.transformers_seconds(peer, ROLLOUTS, i),
        }
        times = alternate(contenders, repeats)
    rates = {label: [ROLLOUTS.output_tokens / t for t in values] for label, values in times.items()}
    return Figure(name, "output tokens/s", rates, at_least=target, notes=[traces.breakdown(stages)])
