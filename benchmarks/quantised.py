"""An int4 model beside the bfloat16 one that it was made from."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from benchmarks import workloads
from benchmarks.figures import Figure, Options, alternate
from examples.quantisation import SCHEMES, quantise
from tokenshard import Driver, EngineConfig
from tokenshard.workers.devices import return_free_memory

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# The usual stream at a quarter of its lengths, since this model reads twelve times as much.
STREAM = replace(workloads.STREAM, prompt_tokens=32, new_tokens=16)
# The cache and the activations count with the weights, so they are as small as the stream allows.
SMALL = {"max_model_len": 64, "num_kv_blocks": 4, "max_num_seqs": 1, "max_num_batched_tokens": 64}


def int4(options: Options) -> Iterator[Figure]:
    def start(model: str) -> Driver:
        return Driver(EngineConfig(model, device="cpu", executor="inline", **SMALL))

    with tempfile.TemporaryDirectory() as folder:
        quantise(options.model, Path(folder), SCHEMES["int4"] | {"group_size": 128})
        with start(folder) as quantised, start(options.model) as original:
            drivers = {"int4": quantised, "bfloat16": original}
            contenders = {
                label: lambda i, driver=driver: workloads.tokenshard_seconds(driver, STREAM, i)
                for label, driver in drivers.items()
            }
            times = alternate(contenders, options.repeats)
            sizes = {label: [_weight_bytes(driver) / 2**30] for label, driver in drivers.items()}
    rates = {label: [STREAM.output_tokens / t for t in values] for label, values in times.items()}
    yield Figure("Memory of the weights", "GiB", sizes, at_most=0.4)
    yield Figure(STREAM.name, "output tokens/s", rates, at_least=1.8)


def _weight_bytes(driver: Driver) -> int:
    """How far the process shrinks when the engine drops its weights."""
    return_free_memory(torch.device("cpu"))
    before = psutil.Process().memory_info().rss
    driver.sleep(level=2)
    return before - psutil.Process().memory_info().rss
