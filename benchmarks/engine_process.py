"""The process that holds one engine with one choice of settings.

It runs in that engine's own environment, and answers each line of JSON on its input with one.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.workloads import Workload


class Tokenshard:
    def __init__(self, model: str, threads: int, settings: Mapping[str, str]) -> None:
        from tokenshard import Driver, EngineConfig

        ranks = int(settings.get("ranks", 1))
        config = EngineConfig(
            model,
            device="cpu",
            executor="ray" if ranks > 1 else "inline",
            tensor_parallel_size=ranks,
            dtype=settings["precision"],
        )
        self._driver = Driver(config)
        self._tokens: list[list[int]] = []
        signal.signal(signal.SIGHUP, _resume_descendants_and_exit)

    def seconds(self, workload: Mapping[str, Any], repeat: str) -> float:
        elapsed, self._tokens = workloads.tokenshard_run(self._driver, Workload(**workload), repeat)
        return elapsed

    def last_tokens(self) -> list[list[int]]:
        return self._tokens

    def save_logits(self, token_ids: list[int], path: str) -> None:
        from tokenshard import SamplingParams

        params = SamplingParams(max_tokens=1, return_prompt_logits=True)
        np.save(path, self._driver.generate([token_ids], params)[0].prompt_logits)


def _resume_descendants_and_exit(*_: object) -> None:
    """If the benchmark dies, the kernel wakes only this process. Ray must run to remove itself."""
    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    os._exit(1)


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
        self._file = model
        self._hints = {
            "INFERENCE_PRECISION_HINT": settings["precision"],
            "KV_CACHE_PRECISION": openvino_cache_type(settings),
            "INFERENCE_NUM_THREADS": threads,
        }
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            model, scheduler, "CPU", self._hints
        )

    def seconds(self, workload: Mapping[str, Any], repeat: str) -> float:
        return workloads.openvino_seconds(self._pipeline, Workload(**workload), repeat)

    def save_logits(self, token_ids: list[int], path: str) -> None:
        """A pipeline returns no logits, so it saves the graph that it builds, and that is run."""
        import openvino
        import openvino_genai

        with tempfile.TemporaryDirectory() as folder:
            (link := Path(folder, "model.gguf")).symlink_to(self._file)  # It saves beside the file.
            openvino_genai.LLMPipeline(link, "CPU", enable_save_ov_model=True)
            (graph,) = Path(folder).rglob("openvino_model.xml")
            model = openvino.Core().compile_model(graph, "CPU", self._hints)
            ids = np.array([token_ids])
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "position_ids": np.arange(ids.size)[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            np.save(path, model.create_infer_request().infer(inputs)["logits"][0])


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
