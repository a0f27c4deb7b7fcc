"""Whole requests on one rank, with default settings, in turns with other CPU engines."""

import contextlib
import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.engines import ENGINES, Engine, LlamaCpp, OpenVINO, Settings, Tokenshard
from benchmarks.figures import OURS, Figure, Options, alternate, short
from benchmarks.machine import machine
from benchmarks.peers import Peers
from benchmarks.workloads import LONG, ROLLOUTS, STREAM, WORKLOADS, Workload
from tokenshard.capture.divergence import compare

TARGETS = {ROLLOUTS: 1.3, STREAM: 1.25, LONG: 1.1}  # over the faster of these two:
TARGET_PEERS = LlamaCpp, OpenVINO
# Each keeps its workload's balance of prefill and decoding, at a fraction of its cost.
TRIALS = {
    ROLLOUTS: ROLLOUTS.shrunk(8),
    STREAM: STREAM.shrunk(4),
    LONG: dataclasses.replace(LONG.shrunk(4), prompts=1),
}
KLD_TOKENS = 1024


class Contender(NamedTuple):
    engine: Engine
    settings: Settings

    @property
    def label(self) -> str:
        return f"{self.engine.name} {self.settings['precision']}"


def throughput(options: Options) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(contextlib.closing(e)) for e in _engines(options)]
        kld = None
        for engine in engines:
            if isinstance(engine, Tokenshard) and "bfloat16" in engine.options["precision"]:
                kld = _bfloat16_kld(engine, KLD_TOKENS // options.shrink)
        for name in options.workloads:
            yield _measure(engines, WORKLOADS[name], options, kld)


def _engines(options: Options) -> Iterator[Engine]:
    peers = Peers(options.peers.resolve())
    precisions: dict[str, list[str]] = {}
    for choice in options.engines or ("tokenshard", "llama.cpp", "openvino"):
        name, _, precision = choice.partition(":")
        precisions.setdefault(name, []).extend([precision] if precision else [])
    for name, chosen in precisions.items():
        engine = ENGINES[name](options.model, peers, machine().threads)
        if engine.is_set_up():
            engine.options["precision"] = chosen or engine.precisions()
            yield engine
            continue
        problem = f"{engine.name} is not set up for {options.model} in {options.peers}"
        if options.engines:
            raise SystemExit(f"{problem}. `make peers` sets it up.")
        print(f"{problem}, so it is LEFT OUT. `make peers` sets it up.", flush=True)


def _measure(
    engines: list[Engine], full: Workload, options: Options, kld: Mapping[str, float] | None
) -> Figure:
    workload, trial = full.shrunk(options.shrink), TRIALS[full].shrunk(options.shrink)
    contenders = {c.label: c for engine in engines for c in _contenders(engine, trial)}
    turns = {
        label: functools.partial(_rate, contender, workload, "repeat")
        for label, contender in contenders.items()
    }
    rates = alternate(turns, options.repeats, warm_up=False)  # The trials have warmed them up.

    ranked = sorted(rates, key=lambda label: -statistics.median(rates[label]))
    ours = [label for label in ranked if label.startswith(OURS)]
    theirs = [label for label in ranked if label not in ours]
    order = [*ours[:1], *theirs[:1], *ours[1:], *theirs[1:]]  # The ratio is of the first two.
    notes = [f"The fastest peer is {theirs[0]}." if theirs else "No peer ran."]
    if len(order) > 1:
        notes.append(f"The ratio is {order[0]} over {order[1]}.")
    if kld:
        notes.append(
            f"{OURS} in bfloat16 has a mean KL of {kld['mean']:.2g} nats from float32, and the "
            f"same top token at {kld['same_top_token']:.1%} of {kld['tokens']:,} positions."
        )
    if workload.sampled and ours:
        notes.append(f"{OURS} returns 5 logprobs and a mask for each token.")
    notes += filter(None, (engine.caveat(workload) for engine in engines))
    judged = ours and options.shrink == 1 and set(TARGET_PEERS) <= set(map(type, engines))
    return Figure(
        workload.name + (f", shrunk {options.shrink} times" if options.shrink > 1 else ""),
        "output tokens/s",
        {label: rates[label] for label in order},
        at_least=TARGETS[full] if judged else None,
        limit=workload.output_tokens / _least_seconds(options.model, workload),
        notes=notes,
        details={
            "workload": dataclasses.asdict(workload),
            "fastest_peer": theirs[0] if theirs else None,
            "settings": {label: contenders[label].settings for label in order},
            "versions": {engine.name: engine.version() for engine in engines},
            "bfloat16_kld": kld,
        },
    )


def _contenders(engine: Engine, trial: Workload) -> list[Contender]:
    """Tokenshard in each of its precisions, or a peer with the settings that win a trial."""
    if not isinstance(engine, Tokenshard):
        return [Contender(engine, best_settings(engine, trial))]
    contenders = [Contender(engine, {"precision": p}) for p in engine.options["precision"]]
    for contender in contenders:
        _rate(contender, trial, "warm-up", 1)
    return contenders


def best_settings(engine: Engine, trial: Workload) -> Settings:
    """Varies one option at a time and keeps what is faster, which takes few runs."""
    best = {name: values[0] for name, values in engine.options.items()}
    best_rate = _rate(Contender(engine, best), trial, "trial", 1)
    changes = [{name: value} for name, values in engine.options.items() for value in values[1:]]
    for number, change in enumerate(changes, start=2):
        if (rate := _rate(Contender(engine, best | change), trial, "trial", number)) > best_rate:
            best, best_rate = best | change, rate
    return best


def _rate(contender: Contender, workload: Workload, stage: str, number: int) -> float:
    engine, settings = contender
    rate = workload.output_tokens / engine.seconds(settings, workload, f"{stage} {number}")
    others = "".join(f", {key} {value}" for key, value in settings.items() if key != "precision")
    who = contender.label + others
    print(f"{workload.name}, {stage} {number}: {short(rate)} tokens/s from {who}", flush=True)
    return rate


def _bfloat16_kld(engine: Tokenshard, tokens: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        paths = {dtype: Path(folder, f"{dtype}.npy") for dtype in ("float32", "bfloat16")}
        for dtype, path in paths.items():
            engine.save_logits({"precision": dtype}, max(2, tokens), path)
        reference, candidate = (torch.from_numpy(np.load(path)) for path in paths.values())
    figures = compare(reference, candidate, torch.zeros(len(reference)))
    same = figures["reference_top"] == figures["candidate_top"]
    mean = figures["kld"].mean().item()
    return {"mean": mean, "same_top_token": same.float().mean().item(), "tokens": len(same)}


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
