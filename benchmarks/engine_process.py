"""The process that holds one engine with one choice of settings.

It runs in that engine's own environment, and answers each line of JSON on its input with one.
"""

import json
import os
import sys
from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

from benchmarks import workloads
from benchmarks.workloads import Workload


class Tokenshard:
    def __init__(self, model: str, threads: int, settings: Mapping[str, str]) -> None:
        from tokenshard import Driver, EngineConfig

        dtype = settings["precision"]
        self._driver = Driver(EngineConfig(model, device="cpu", executor="inline", dtype=dtype))

    def seconds(self, workload: Mapping[str, Any], repeat: str) -> float:
        return workloads.tokenshard_seconds(self._driver, Workload(**workload), repeat)

    def save_logits(self, tokens: int, path: str) -> None:
        """The text is the start of the Python language reference, since KL needs real text."""
        import numpy as np

        from tokenshard import SamplingParams

        text = "\n".join(topics[name] for name in sorted(topics))[: 4 * tokens]
        params = SamplingParams(max_tokens=1, return_prompt_logits=True)
        np.save(path, self._driver.generate(text, params)[0].prompt_logits)


class Transformers:
    def __init__(self, model: str, threads: int, settings: Mapping[str, str]) -> None:
        self._model = workloads.load_transformers(model, settings["precision"])

    def seconds(self, workload: Mapping[str, Any], repeat: str) -> float:
        return workloads.transformers_seconds(self._model, Workload(**workload), repeat)


class OpenVINO:
    def __init__(self, model: str, threads: int, settings: Mapping[str, str]) -> None:
        import openvino_genai

        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 2048  # GB, and tokens a step
        # Left alone, it would quantise its cache to 8 bits.
        hints = {
            "INFERENCE_PRECISION_HINT": settings["precision"],
            "KV_CACHE_PRECISION": openvino_cache_type(settings),
            "INFERENCE_NUM_THREADS": threads,
        }
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", hints)

    def seconds(self, workload: Mapping[str, Any], repeat: str) -> float:
        return workloads.openvino_seconds(self._pipeline, Workload(**workload), repeat)


def openvino_cache_type(settings: Mapping[str, str]) -> str:
    """Only float32 arithmetic has a choice of cache. A 16-bit type is the cache's too."""
    return settings["cache"] if settings["precision"] == "f32" else settings["precision"]


def main() -> None:
    # Whatever an engine prints goes to standard error, so that it cannot pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    kinds = {kind.__name__: kind for kind in (Tokenshard, Transformers, OpenVINO)}
    engine = kinds[sys.argv[1]](**json.loads(sys.argv[2]))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(**arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
