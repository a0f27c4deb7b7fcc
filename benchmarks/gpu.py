"""Tokenshard on this machine's GPUs. It needs neither Ray nor a download."""

import argparse
import functools
import importlib.util
import json
import logging
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from benchmarks import vllm_peer
from benchmarks.figures import OURS, Figure, seconds
from benchmarks.gpu_models import MODELS, write_checkpoint
from tests.collectives.processes import LOOPBACK, run_ranks
from tests.gpu.processes import process_driver
from tokenshard import Driver, SamplingParams
from tokenshard.api.params import LogprobsMode
from tokenshard.collectives.symmetric import with_symmetric_memory
from tokenshard.collectives.torch_group import TorchGroup
from tokenshard.driver.startup.settings import prepare
from tokenshard.kernels import kernels_for
from tokenshard.kernels.sampling import History
from tokenshard.protocol.plan import Join, RowKind, SequenceSettings
from tokenshard.sampling.rows import Rows, Segment
from tokenshard.sampling.sampler import BatchSampler
from tokenshard.sampling.settings import SlotSettings
from tokenshard.utils import cdiv

PARAMS = SamplingParams(
    seed=0,
    top_k=50,
    top_p=0.95,
    logprobs=5,
    logprobs_mode=LogprobsMode.RAW_LOGPROBS,
    return_sampling_mask=True,
    ignore_eos=True,
)
BATCH, BATCHES, COMPARED = 64, (1, 64, 128, 256), (64, 256)
GATHERS, GATHERED_ROWS, GATHERED_WIDTH = 129, (1, 64, 512), 4096  # as in a step of Llama-3-8B
HEAD_START = 50_000_000  # GPU cycles, in which the host can queue all of a piece of work


@dataclass(frozen=True)
class Sizes:
    logits: tuple[int, int]
    prompt: int
    long_prompt: int
    steps: int
    probe_bytes: int  # far more than the caches hold


SIZES = {
    "Llama-3-8B": Sizes((128, 131_072), 128, 32_768, 100, 2**31),
    "tiny": Sizes((4, 512), 4, 64, 4, 2**20),
}


class Bench:
    def __init__(self, model: str, folder: Path, device: torch.device, repeats: int) -> None:
        self._model, self._sizes, self._folder = model, SIZES[model], folder
        self._device, self._repeats = device, repeats
        probe = torch.ones(self._sizes.probe_bytes // 4, device=device)
        self.bandwidth = probe.nbytes / min(self._device_seconds(probe.sum) for _ in range(10))
        self._longest = self._sizes.long_prompt + self._sizes.steps + 1
        config = MODELS[model] | {
            "architectures": ["LlamaForCausalLM"],
            "max_position_embeddings": self._longest,
        }
        self._weight_bytes = write_checkpoint(config, folder, device)
        short, long = [0] * self._sizes.prompt, [0] * self._sizes.long_prompt
        self._loads = {f"batch {n}": [[row, *short[1:]] for row in range(n)] for n in BATCHES}
        mixed = f"batch {BATCH} with one sequence of {len(long):,} tokens"
        self._loads[mixed] = [long, *self._loads[f"batch {BATCH}"][1:]]
        self._exact: dict[str, list[float]] = {}  # by load, at TP 1

    def sampler(self) -> Iterator[Figure]:
        device, (count, vocab) = self._device, self._sizes.logits
        settings = SequenceSettings(
            params=PARAMS,
            prompt_length=1,
            end_ids=[],
            bad_word_ids=[],
            processors=[],
            custom_sampler=False,
        )
        slots = torch.arange(count, device=device)
        ones = torch.ones_like(slots)
        history = History(slots.int()[:, None], slots, ones, ones)
        setup = prepare({"model": str(self._folder), "max_num_seqs": count}).setup
        setup = replace(setup, spec=replace(setup.spec, vocab_size=vocab))
        joins = [Join(slot, [0], 1, 0, slot, 0 if slot else settings) for slot in range(count)]
        by_slot = SlotSettings(setup, device)
        by_slot.update([], joins)
        segment = Segment(by_slot.requests[0], RowKind.SAMPLE, 0, 1)
        sampler = BatchSampler(kernels_for(device), by_slot, setup, device)
        logits = 5 * torch.randn(count, vocab, device=device)

        def sample() -> object:
            return list(sampler(logits, Rows([segment] * count, history, max_length=1)))

        name = f"Sampling {count} x {vocab:,} with top-k 50, top-p 0.95, 5 logprobs and mask"
        on_device = [1e3 * self._device_seconds(sample) for _ in range(1 + 10 * self._repeats)]
        one_read = 1e3 * logits.nbytes / self.bandwidth
        yield Figure(name, "ms", {"device": on_device[1:]}, at_most=0.15, limit=one_read)
        on_host = [1e3 * seconds(sample) for _ in range(self._repeats)]
        yield Figure(f"{name}: launching it", "ms", {"host": on_host})

    def one_rank(self) -> Iterator[Figure]:
        with Driver(self._settings(executor="inline")) as driver:
            for load in self._loads:
                self._exact[load] = times = self._step_times(driver, load)
                yield Figure(self._name(load), "ms a step", {"exact": times})
        alone = self._exact["batch 1"]
        floor = 1e3 * self._weight_bytes / self.bandwidth
        yield Figure(
            f"{self._name('batch 1')}: the time to read the weights, over a step's",
            "ms",
            {"reading the weights": [floor] * len(alone), "a step": alone},
            at_least=0.75,
        )
        with Driver(self._settings(executor="inline", numerics="fast")) as driver:
            for load in (f"batch {n}" for n in COMPARED):
                times = {"exact": self._exact[load], "fast": self._step_times(driver, load)}
                yield Figure(self._name(load), "ms a step", times, at_most=1.1)

    def prompts_and_updates(self) -> Iterator[Figure]:
        """Requests end at different times, so nearly every step admits a prompt."""
        prompts = self._loads[f"batch {max(BATCHES)}"]
        params = [
            replace(PARAMS, max_tokens=1 + row % self._sizes.steps) for row in range(len(prompts))
        ]
        settings = self._settings(executor="inline")
        settings |= {"max_num_seqs": BATCH, "max_num_batched_tokens": 4 * self._sizes.prompt}
        times = {}
        for label in "graphs", "eager":
            with Driver(settings | {"enforce_eager": label == "eager"}) as driver:
                runs = [seconds(driver.generate, prompts, params) for _ in range(1 + self._repeats)]
                times[label] = runs[1:]
                if label == "graphs":
                    files = list(self._folder.glob("*.safetensors"))
                    tensors = {name: t for file in files for name, t in load_file(file).items()}
                    updates = [
                        seconds(driver.update_weights, tensors) for _ in range(self._repeats)
                    ]
        yield Figure(f"{len(prompts)} requests to {self._model}, {BATCH} at a time", "s", times)
        yield Figure(f"Updating {self._model} from the host, with its backup", "s", {OURS: updates})

    def gathers(self, size: int) -> Iterator[Figure]:
        body = functools.partial(_gather_times, repeats=self._repeats)
        for rows, times in run_ranks(body, size, device=self._device.type)[0].items():
            yield Figure(f"An all-gather of {rows} rows in a graph, TP {size}", "µs", times)

    def several_ranks(self, size: int, over_ray: bool) -> Iterator[Figure]:
        variants: dict[str, dict[str, Any]] = {
            "exact": {},
            "fast": {"numerics": "fast"},
            "replicated sampling": {"enable_batch_sharded_sampling": False},
        }
        for label, variant in variants.items():
            settings = self._settings(tensor_parallel_size=size, **variant)
            backend = "nccl" if self._device.type == "cuda" else "gloo"
            driver = Driver(settings) if over_ray else process_driver(backend=backend, **settings)
            with driver:
                for load in (f"batch {n}" for n in COMPARED) if variant else self._loads:
                    name = f"{self._name(load, size)}, {'over' if over_ray else 'without'} Ray"
                    yield Figure(name, "ms a step", {label: self._step_times(driver, load)})

    def beside_vllm(self, python: str) -> Iterator[Figure]:
        """It runs after `one_rank`, on the same weights and prompts, and reports no masks."""
        steps, path = self._sizes.steps, self._folder / "vllm-jobs.json"
        params = {name: getattr(PARAMS, name) for name in ("seed", "top_k", "top_p", "logprobs")}
        params |= {"ignore_eos": True, "detokenize": False}
        jobs = [
            {"params": params | {"max_tokens": tokens}, "repeats": [prompts] * (1 + self._repeats)}
            for prompts in self._loads.values()
            for tokens in (1, 1 + steps)
        ]
        same = "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching"
        engine = {name: self._settings()[name] for name in same} | {"skip_tokenizer_init": True}
        path.write_text(json.dumps({"model": str(self._folder), "engine": engine, "jobs": jobs}))
        torch.cuda.empty_cache()
        subprocess.run([python, vllm_peer.__file__, path], stdout=sys.__stderr__, check=True)
        results = [times[1:] for times in json.loads(path.read_text())]  # The first warms up.
        for load, short, long in zip(self._loads, results[::2], results[1::2], strict=True):
            theirs = [1e3 * (run - statistics.median(short)) / steps for run in long]
            yield Figure(self._name(load), "ms a step", {OURS: self._exact[load], "vLLM": theirs})

    def _name(self, load: str, ranks: int = 1) -> str:
        return f"Decoding {self._model}, {load}, TP {ranks}"

    def _settings(self, **settings: Any) -> dict[str, Any]:
        most, prompt, steps = max(BATCHES), self._sizes.prompt, self._sizes.steps
        return settings | {
            "model": str(self._folder),
            "device": self._device.type,
            "max_num_seqs": most,
            "max_num_batched_tokens": most * prompt,  # so that all sequences decode in step
            "num_kv_blocks": most * cdiv(prompt + steps + 1, 16) + cdiv(self._longest, 16),
            "enable_prefix_caching": False,
        }

    def _step_times(self, driver: Driver, load: str) -> list[float]:
        """Milliseconds of a decode step through a whole engine: a long run less a short one."""
        run, steps = (
            functools.partial(seconds, driver.generate, self._loads[load]),
            self._sizes.steps,
        )
        run(replace(PARAMS, max_tokens=2))  # captures the sampling graph
        prefill = statistics.median(
            run(replace(PARAMS, max_tokens=1)) for _ in range(self._repeats)
        )
        whole = replace(PARAMS, max_tokens=1 + steps)
        return [1e3 * (run(whole) - prefill) / steps for _ in range(self._repeats)]

    def _device_seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes, without the gaps in which it would wait for the host."""
        if self._device.type == "cpu":
            return seconds(work)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def _gather_times(
    group: TorchGroup, device: torch.device, repeats: int
) -> dict[int, dict[str, list[float]]]:
    """One rank's times, by rows and by group."""
    kernels, chosen = kernels_for(device), with_symmetric_memory(group, LOOPBACK, device)
    groups = {"symmetric memory": chosen} if chosen is not group else {}
    groups["NCCL" if group.is_nccl else "gloo"] = group

    def microseconds(rows: int, gather: Callable[[torch.Tensor], torch.Tensor]) -> list[float]:
        block = torch.zeros(rows, GATHERED_WIDTH // group.size // 2, device=device)

        def all_of_them(x: torch.Tensor) -> torch.Tensor:
            return [gather(x) for _ in range(GATHERS)][-1][0]

        [replay] = kernels.record(
            [lambda: kernels.run_torch(all_of_them, block, block.shape[1])], device
        )
        runs = [seconds(lambda: replay(rows)[0, 0].item()) for _ in range(1 + repeats)]
        return [1e6 * run / GATHERS for run in runs[1:]]

    return {
        rows: {label: microseconds(rows, each.all_gather) for label, each in groups.items()}
        for rows in (GATHERED_ROWS if device.type == "cuda" else GATHERED_ROWS[:1])
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--model", choices=SIZES, default="Llama-3-8B", help="its weights: random")
    parser.add_argument("--ranks", type=int, help="for tensor parallelism; by default, every GPU")
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    device, gpus = torch.device(arguments.device), torch.cuda.device_count()
    if device.type == "cuda" and not gpus:
        sys.exit(f"Skipped everything: torch {torch.__version__} finds no GPU.")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.vllm and not shutil.which(arguments.vllm):
        parser.error(f"--vllm: {arguments.vllm} is not a program")
    ranks = arguments.ranks or (gpus if device.type == "cuda" else 1)
    logging.getLogger("tokenshard").setLevel(logging.ERROR)  # it would miss a tokenizer

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.model, Path(folder), device, arguments.repeats)
        name = f"{gpus} x {torch.cuda.get_device_name()}" if device.type == "cuda" else "CPU"
        print(f"{name}, torch {torch.__version__}: reads {bench.bandwidth / 1e9:,.0f} GB/s")
        parts = [bench.sampler(), bench.one_rank(), bench.prompts_and_updates()]
        if arguments.vllm:
            parts.append(bench.beside_vllm(arguments.vllm))
        if ranks < 2:
            print("Skipping tensor parallelism, which needs two GPUs.")
        else:
            parts += [bench.gathers(ranks), bench.several_ranks(ranks, over_ray=False)]
            if importlib.util.find_spec("ray"):
                parts.append(bench.several_ranks(ranks, over_ray=True))
            else:
                print("Skipping the runs over Ray, which is not installed.")
        for part in parts:
            for figure in part:
                print(figure, flush=True)


if __name__ == "__main__":
    main()
