"""CPU time and peak memory at a usual size and at ten times it. Needs Linux.

The model is tiny and its vocabulary is Qwen's size, so the figures are the engine's own.
"""

import argparse
import gc
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.figures import Figure, Options
from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tokenshard import Driver, EngineConfig
from tokenshard.cli.batch import run_batch
from tokenshard.cli.reply_files import ReplyFile, write_reply
from tokenshard.cli.request_files import read_entries
from tokenshard.workers.devices import return_free_memory

VOCAB = 151_936
PARAMS = {"seed": 1, "ignore_eos": True, "top_k": 20, "logprobs": 5, "return_sampling_mask": True}
LINEAR, FLAT = 11, 1.5  # The most that ten times the size may cost, with room for noise.


def prompt_length(driver: Driver, tokens: int) -> None:
    driver.generate([_ids(tokens)], PARAMS | {"max_tokens": 1, "prompt_logprobs": 5})


def output_length(driver: Driver, tokens: int) -> None:
    for _ in driver.submit(_ids(8), PARAMS | {"max_tokens": tokens, "stop": "never drawn"}):
        pass


def choices(driver: Driver, n: int) -> None:
    driver.generate([_ids(64)], PARAMS | {"n": n, "logit_bias": dict.fromkeys(_ids(15_000), 1.0)})


def tables(driver: Driver, size: int) -> None:
    tables = {"logit_bias": dict.fromkeys(_ids(size), 1.0), "allowed_token_ids": _ids(size)}
    driver.generate([_ids(64)], PARAMS | tables | {"n": 16})


def file_length(driver: Driver, lines: int) -> None:
    with tempfile.TemporaryFile() as source, ReplyFile(Path(os.devnull)) as output:
        source.writelines(b'{"prompt": "Line %d"}\n' % line for line in range(lines))
        source.seek(0)
        defaults = PARAMS | {"max_tokens": 4}
        for entry, result in run_batch(driver.engine, read_entries(source), defaults):
            if failure := write_reply(output, entry, result, fingerprint=""):
                raise RuntimeError(failure.message)


@dataclass(frozen=True)
class Axis:
    name: str
    run: Callable[[Driver, int], None]
    usual: int
    time_ratio: float | None = LINEAR
    memory_ratio: float = LINEAR


AXES = [
    # Attention grows with the square of a prompt, so its time has no target.
    Axis("Prompt tokens, each scored", prompt_length, 1_000, time_ratio=None),
    Axis("Output tokens, in a cumulative stream", output_length, 400),
    Axis("n, with a logit_bias of 15,000 ids", choices, 32),
    Axis("Ids in logit_bias and in allowed_token_ids", tables, 15_000),
    Axis("Lines in a file", file_length, 400, memory_ratio=FLAT),
]


def scaling(_: Options | None = None, scale: float = 1) -> Iterator[Figure]:
    """Each size runs once, since CPU time and memory vary little."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"device": "cpu", "executor": "inline", "num_kv_blocks": 2048}
        config = EngineConfig(_checkpoint(Path(folder)), max_num_seqs=64, **settings)
        with Driver(config) as driver:
            for axis in AXES:
                usual = max(2, round(scale * axis.usual))
                axis.run(driver, usual)  # This compiles kernels and fills caches.
                seconds, memory = {}, {}
                for size in 10 * usual, usual:
                    seconds[f"{size:,}"], memory[f"{size:,}"] = _measure(driver, axis, size)
                yield Figure(axis.name, "CPU s", seconds, at_most=axis.time_ratio)
                yield Figure(axis.name, "peak MiB above rest", memory, at_most=axis.memory_ratio)


def _measure(driver: Driver, axis: Axis, size: int) -> tuple[list[float], list[float]]:
    driver.reset_prefix_cache()
    gc.collect()
    return_free_memory(torch.device("cpu"))
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak to what is resident now.
    resting, start = _peak_mib(), time.process_time()
    axis.run(driver, size)
    # Less than a MiB is the allocator's noise, of which a ratio would say nothing.
    return [time.process_time() - start], [max(1, _peak_mib() - resting)]


def _peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _ids(count: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(range(2, VOCAB)), count))


def _checkpoint(folder: Path) -> str:
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_checkpoint(folder, vocab_size=VOCAB, max_position_embeddings=2**14, **shape)
    # The engine never draws an id that the tokenizer lacks, so each gets a made-up word.
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"Ġw{token}": token for token in range(TOKENIZER_SIZE, VOCAB)}
    path.write_text(json.dumps(tokenizer))
    return str(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1, help="a share of every size; the targets need 1"
    )
    for figure in scaling(scale=parser.parse_args().scale):
        print(figure, flush=True)
