"""Quantised models beside the 16-bit ones that they were made from, and beside the peers'."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import torch

from benchmarks import throughput, workloads
from benchmarks.engines import Engine, LlamaCpp, OpenVINO, Tokenshard
from benchmarks.figures import Figure, Options, alternate
from benchmarks.peers import CHECKPOINTS, QUANTISED_GGUF
from benchmarks.throughput import Contender
from benchmarks.workloads import Workload
from examples.quantisation import SCHEMES, quantise
from tokenshard import Driver, EngineConfig
from tokenshard.workers.devices import return_free_memory

WEIGHTS = {Tokenshard: CHECKPOINTS, LlamaCpp: QUANTISED_GGUF, OpenVINO: ["Q8_0"]}
# The faster of our two kinds of int8, over llama.cpp's Q8_0.
TARGETS = {workloads.ROLLOUTS: 2.2, workloads.STREAM: 1.5, workloads.LONG: 2.0}
INT8, TARGET_PEER = ("int8", "W8A8"), "llama.cpp Q8_0"

# The `int4` part has a larger model, in which the 16-bit embeddings are a small share.
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# The usual stream at a quarter of its lengths, since this model reads twelve times as much.
STREAM = replace(workloads.STREAM, prompt_tokens=32, new_tokens=16)
# The cache and the activations count with the weights, so they are as small as the stream allows.
SMALL = {"max_model_len": 64, "num_kv_blocks": 4, "max_num_seqs": 1, "max_num_batched_tokens": 64}


def beside_peers(options: Options) -> Iterator[Figure]:
    originals = list(throughput.chosen_engines(options, ["tokenshard", "llama.cpp", "openvino"]))
    ours = next((engine for engine in originals if isinstance(engine, Tokenshard)), None)
    if ours is None:
        raise SystemExit("The quantised part needs tokenshard among --engines.")
    engines = [ours, *(e.quantised(weights) for e in originals for weights in WEIGHTS[type(e)])]
    with contextlib.ExitStack() as stack:
        for engine in engines:
            stack.callback(engine.close)
        kld = throughput.kld_from_float32(ours, throughput.KLD_TOKENS // options.shrink)
        klds: dict[str, dict[str, float]] = {}
        for full in map(workloads.WORKLOADS.get, options.workloads):
            trial = throughput.TRIALS[full].shrunk(options.shrink)
            contenders = {c.label: c for c in (_fastest(engine, trial) for engine in engines)}
            klds |= {label: kld(c) for label, c in contenders.items() if label not in klds}
            yield _measure(contenders, full, options, klds)


def _fastest(engine: Engine, trial: Workload) -> Contender:
    """A peer has one contender. Tokenshard has one for each dtype, which are now warm to try."""
    first, *others = throughput.contenders_of(engine, trial)
    return Contender(engine, throughput.best_settings(engine, trial)) if others else first


def _measure(
    contenders: dict[str, Contender],
    full: Workload,
    options: Options,
    klds: dict[str, dict[str, float]],
) -> Figure:
    workload = full.shrunk(options.shrink)
    rates = throughput.rates_in_turns(contenders, workload, options.repeats)
    ours, theirs = throughput.ranked(rates)
    int8 = next(label for label in ours if contenders[label].engine.weights in INT8)
    original = next(label for label in ours if not contenders[label].engine.weights)
    second = TARGET_PEER if TARGET_PEER in theirs else original
    order = list(dict.fromkeys([int8, second, *ours, *theirs]))  # The ratio is of the first two.
    notes = [f"The ratio is {int8} over {second}. {original} has the 16-bit weights."]
    notes += [
        f"{label} has {throughput.ratio(rates, label, original):.2f} times the 16-bit speed, "
        f"and a mean KL of {klds[label]['mean']:.2g}."
        for label in order
    ]
    notes.append(f"KL is in nats from the float32 model, at {klds[int8]['tokens']:,} positions.")
    notes += filter(None, dict.fromkeys(c.engine.caveat(workload) for c in contenders.values()))
    return Figure(
        options.title(workload.name),
        "output tokens/s",
        {label: rates[label] for label in order},
        at_least=TARGETS[full] if second == TARGET_PEER and options.shrink == 1 else None,
        notes=notes,
        details={
            "workload": asdict(workload),
            "settings": {label: contenders[label].settings for label in order},
            "versions": {c.engine.name: c.engine.version() for c in contenders.values()},
            "kld": {label: klds[label] for label in order},
        },
    )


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
