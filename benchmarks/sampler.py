"""From a batch of logits to its ordered results: a real worker's step, with the model cut out."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor

from benchmarks.figures import OURS, Figure, Options, alternate, seconds
from benchmarks.machine import machine
from benchmarks.memory import peak_megabytes
from benchmarks.workloads import FILTERS, LOGPROBS
from tests.checkpoints import tiny_checkpoint
from tokenshard import SamplingParams
from tokenshard.api.stats import EngineStats
from tokenshard.collectives.columns import span, split
from tokenshard.collectives.group import Group, SoloGroup
from tokenshard.collectives.torch_group import Rendezvous, TorchGroup
from tokenshard.driver.admission import Admission
from tokenshard.driver.startup.settings import prepare
from tokenshard.kernels.cpu import memory
from tokenshard.scheduler.scheduler import Scheduler
from tokenshard.workers.worker import Worker

ROWS, VOCAB, HISTORY = 64, 151_936, 128
BLOCKS = ROWS * 512 // 16
FULL = FILTERS | {"logprobs": LOGPROBS}
FULL_IN_WORDS = "penalty, top-k 50, top-p 0.95, 5 logprobs and mask"
TOP_P = {"top_p": 0.95}
CPU = torch.device("cpu")
TIMES_PER_REPEAT = 5


def logits(peaked: bool) -> Tensor:
    """Normal scores. Top-p 0.95 keeps about 200 tokens of a peaked row, and 74% of a flat one."""
    noise = torch.randn(ROWS, VOCAB, generator=torch.Generator().manual_seed(0))
    return noise * (5 if peaked else 1)


HISTORIES = torch.randint(VOCAB, (ROWS, HISTORY), generator=torch.Generator().manual_seed(1))


class Rank:
    """Decodes a batch. Each step is timed from the moment that the head returns its logits."""

    def __init__(self, folder: str, group: Group, params: dict[str, Any], **settings: Any) -> None:
        settings |= {"tensor_parallel_size": group.size, "max_num_batched_tokens": ROWS * HISTORY}
        model = prepare({"model": folder, "device": "cpu", **settings})
        self._scheduler = Scheduler(model.setup, BLOCKS, EngineStats(kv_blocks=BLOCKS))
        admission = Admission(model, BLOCKS * 16)
        for seed, prompt in enumerate(HISTORIES.tolist()):
            own = SamplingParams(**params, seed=seed, max_tokens=None, return_sampling_mask=True)
            self._scheduler.add(admission.admit(prompt, own).for_core(seed, 1))
        self._group = group
        self._worker = Worker(msgspec.structs.replace(model.setup, undrawable_ids=[]), group, CPU)
        self._worker.allocate_cache(BLOCKS)

    def milliseconds(self, whole: Tensor) -> float:
        mine, starts = span(split(VOCAB, self._group.size), self._group.rank), []

        def head(hidden: Tensor) -> Tensor:
            made = memory.empty(ROWS, mine.stop - mine.start)  # as a head would
            made.copy_(whole[:, mine])
            self._group.all_gather(hidden[:1])  # so that the ranks start together
            starts.append(time.perf_counter())
            return made

        self._worker._model.head.product = head
        self._worker.launch(self._scheduler.plan([]).plan)
        self._worker.collect()
        return 1e3 * (time.perf_counter() - starts[0])


def over_one_read(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        rank, rows = Rank(_checkpoint(folder), SoloGroup(), FULL), logits(peaked=True)
        ours = {OURS: lambda _: rank.milliseconds(rows)}
        times = alternate(ours, 2 * TIMES_PER_REPEAT * options.repeats)
    times["one read of the logits"] = [1e3 * rows.nbytes / machine().bandwidth] * len(times[OURS])
    yield Figure(f"Sampling {ROWS} x {VOCAB:,} with {FULL_IN_WORDS}", "ms", times, at_most=4)


def one_rank(options: Options) -> Iterator[Figure]:
    one_read = 1e3 * ROWS * VOCAB * 4 / machine().bandwidth
    cases = [
        (FULL_IN_WORDS, FULL, True, _top_k_first, 10),
        ("top-p 0.95 and mask, on peaked rows", TOP_P, True, _processors, 30),
        ("top-p 0.95 and mask, on flat rows", TOP_P, False, _processors, 30),
    ]
    with tempfile.TemporaryDirectory() as folder:
        _checkpoint(folder)
        for name, params, peaked, peer, target in cases:
            rank, rows = Rank(folder, SoloGroup(), params), logits(peaked)
            contenders = {
                peer.__doc__: lambda _, peer=peer, rows=rows: 1e3 * seconds(peer, rows.clone()),
                OURS: lambda _, rank=rank, rows=rows: rank.milliseconds(rows),
            }
            times = alternate(contenders, TIMES_PER_REPEAT * options.repeats)
            title = f"Sampling {ROWS} x {VOCAB:,} with {name}"
            yield Figure(title, "ms", times, at_least=target, limit=one_read)


def two_ranks(options: Options) -> Iterator[Figure]:
    """Two processes with a thread each, over gloo."""
    context, rendezvous = multiprocessing.get_context("spawn"), Rendezvous("127.0.0.1")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, context) as pool:
        shared = _checkpoint(folder), rendezvous.url, TIMES_PER_REPEAT * options.repeats
        ranks = [pool.submit(_compare_layouts, rank, *shared) for rank in range(2)]
        (times, peaks), _ = (rank.result() for rank in ranks)
    name = f"{ROWS} x {VOCAB:,} logits to ordered results at TP 2"
    yield Figure(name, "ms", times, at_least=1.7)
    yield Figure(f"{name}: a rank's peak memory", "MB", peaks, at_most=0.7)


def _compare_layouts(rank: int, folder: str, url: str, repeats: int) -> tuple[Any, Any]:
    torch.set_num_threads(1)
    group = TorchGroup(url, rank=rank, size=2, host="127.0.0.1", device=CPU, timeout=120)
    rows = logits(peaked=True)
    ranks = {
        label: Rank(folder, group, FULL, enable_batch_sharded_sampling=label == "sharded")
        for label in ("replicated", "sharded")
    }
    timed = {label: lambda _, r=r: r.milliseconds(rows) for label, r in ranks.items()}
    times = alternate(timed, repeats)
    peaks = {
        label: lambda _, r=ranks[label]: peak_megabytes(lambda: r.milliseconds(rows))
        for label in reversed(ranks)
    }
    return times, alternate(peaks, 3)


def _checkpoint(folder: str) -> str:
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return tiny_checkpoint(folder, vocab_size=VOCAB, **heads, **shape)


def _top_k_first(scores: Tensor) -> object:
    """torch.topk first"""
    normaliser, best = scores.logsumexp(dim=1, keepdim=True), scores.topk(LOGPROBS)
    seen, penalty = scores.gather(1, HISTORIES), FILTERS["repetition_penalty"]
    scores.scatter_(1, HISTORIES, torch.where(seen > 0, seen / penalty, seen * penalty))
    values, ids = scores.topk(FILTERS["top_k"])
    probabilities = values.softmax(dim=1)
    dropped = probabilities.cumsum(dim=1) - probabilities >= FILTERS["top_p"]
    tokens = ids.gather(1, probabilities.masked_fill(dropped, 0).multinomial(1))
    return tokens, best.values - normaliser, ids.masked_fill(dropped, VOCAB).sort(dim=1)


def _processors(scores: Tensor) -> object:
    """transformers"""
    kept = transformers.TopPLogitsWarper(TOP_P["top_p"])(HISTORIES, scores)
    return kept.softmax(dim=1).multinomial(1), kept.isfinite()
