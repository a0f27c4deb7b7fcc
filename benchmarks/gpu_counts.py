"""Counts what a step of Llama-3-8B launches, by running it on fake CUDA tensors.

It needs no GPU. A call of torch counts as one launch, though a few, such as a sort, make several.
"""

import argparse
import itertools
import json
import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_models import MODELS, Config, write_config
from tests.cuda.fake_gpu import Launch, fake_worker
from tokenshard import SamplingParams
from tokenshard.api.stats import EngineStats
from tokenshard.driver.admission import Admission
from tokenshard.driver.startup.settings import prepare
from tokenshard.scheduler.scheduler import Scheduler
from tokenshard.workers.forward import DECODE_BUCKETS

ROWS, PROMPT, BLOCKS = 64, 512, 2048
MATMUL_ROWS = 1, 64, 65, 256
GREEDY: dict[str, Any] = {"temperature": 0}
SAMPLED: dict[str, Any] = {"top_k": 50, "top_p": 0.95, "logprobs": 5, "return_sampling_mask": True}
MIXED = SAMPLED, SAMPLED | GREEDY, SAMPLED | {"top_k": 0}, GREEDY


class Trace(NamedTuple):
    outside: list[Launch]  # kernels and copies that the host starts one by one
    graphs: list[list[Launch]]  # the launches of each graph that it replays, in order


def trace(config: Config, ranks: int, rows: int, *params: dict[str, Any], prompt: int = 0) -> Trace:
    """Rank 0's fourth step, in which `rows` sequences that take `params` in turn decode.

    Their lengths differ, so some get a new KV block. A `prompt` of so many tokens may join them.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_config(config, Path(folder))
        sizes = {"tensor_parallel_size": ranks, "max_num_seqs": rows + bool(prompt)}
        model = prepare({"model": folder, **sizes})
    scheduler = Scheduler(model.setup, BLOCKS, EngineStats(kv_blocks=BLOCKS))
    admission, turns = Admission(model, scheduler.states.max_tokens), itertools.cycle(params)

    def add(index: int, length: int) -> None:
        request = admission.admit([index] * length, SamplingParams(**next(turns)))
        scheduler.add(request.for_core(index, 1))

    for row in range(rows):
        add(row, 1 + (13 + row) % model.setup.config.block_size)
    with fake_worker(model.setup, only_largest_graph=True) as (gpu, worker):
        worker.allocate_cache(BLOCKS)
        for step in range(4):
            if prompt and step == 3:
                add(rows, prompt)
            gpu.launches, gpu.replayed = [], []
            worker.launch(scheduler.plan([]).plan)
            worker.collect()
        return Trace(gpu.launches, gpu.replayed)


def fewest_matmul_programs(config: Config, rows: int) -> int:
    """Over a layer's projections at TP 8, with the rows padded as an engine pads them."""
    padded = next(bucket for bucket in DECODE_BUCKETS if bucket >= rows)
    forward = trace(config | {"num_hidden_layers": 1}, 8, padded, GREEDY).graphs[0]
    return min(math.prod(launch.grid) for launch in forward if launch.name == "_multiply")


def counts(config: Config) -> dict[str, dict[str, int]]:
    kinds = {"greedy": [GREEDY], "sampled": [SAMPLED], "mixed": MIXED}
    steps = {name: trace(config, 1, ROWS, *params) for name, params in kinds.items()}
    steps["with_prompt"] = trace(config, 1, ROWS, SAMPLED, prompt=PROMPT)
    tp1, tp8 = steps["greedy"], trace(config, 8, ROWS, GREEDY)
    return {
        "launches_outside_graphs": {name: len(step.outside) for name, step in steps.items()},
        "graphs_replayed": {name: len(step.graphs) for name, step in steps.items()},
        "launches_in_later_graphs": {n: sum(map(len, s.graphs[1:])) for n, s in steps.items()},
        "graph_kernels": {"tp1": len(tp1.graphs[0]), "tp8": len(tp8.graphs[0])},
        "fewest_matmul_programs": {str(n): fewest_matmul_programs(config, n) for n in MATMUL_ROWS},
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_counts", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the counts here")
    arguments = parser.parse_args(argv)
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    logging.getLogger("tokenshard").setLevel(logging.ERROR)  # It would miss a tokenizer.
    report = json.dumps(counts(MODELS["Llama-3-8B"]), indent=2)
    print(report)
    if arguments.json:
        arguments.json.write_text(report + "\n")


if __name__ == "__main__":
    main()
