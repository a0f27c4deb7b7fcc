"""Whole requests with default settings, in turns with other CPU engines, and on two ranks."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import transformers

from benchmarks.engines import ENGINES, Engine, LlamaCpp, OpenVINO, Settings, Text, Tokenshard
from benchmarks.figures import OURS, Figure, Options, alternate, short
from benchmarks.machine import machine
from benchmarks.peers import Peers
from benchmarks.workloads import LONG, ROLLOUTS, STREAM, WORKLOADS, Workload
from examples.quantisation import sample_text
from tokenshard.capture.divergence import compare
from tokenshard.kernels import has_bfloat16_instructions

TARGETS = {ROLLOUTS: 1.7, STREAM: 1.25, LONG: 1.3}  # over the faster of these two:
TARGET_PEERS = LlamaCpp, OpenVINO
SHARES_OF_LIMIT = {STREAM: 0.92}  # One stream waits for memory, as the peers' does.
TENSOR_PARALLEL_TARGETS = {ROLLOUTS: 0.8, STREAM: 0.6}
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
        return self.engine.label(self.settings)


def throughput(options: Options) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(contextlib.closing(e)) for e in chosen_engines(options)]
        kld = None
        for engine in engines:
            if isinstance(engine, Tokenshard) and "bfloat16" in engine.options["precision"]:
                kld = _bfloat16_kld(engine, KLD_TOKENS // options.shrink)
        for name in options.workloads:
            yield _measure(engines, WORKLOADS[name], options, kld)


def tensor_parallel(options: Options) -> Iterator[Figure]:
    """Both sides have all the cores: two ranks on a private Ray divide them."""
    default = {"precision": "float32"}
    sides = {"TP 2 on Ray": default | {"ranks": "2"}, "TP 1, inline": default}
    engine = Tokenshard(options.model, Peers(options.peers), machine().threads)
    tokens: dict[int, list[list[int]]] = {}

    def turn(settings: Settings, workload: Workload, repeat: int) -> float:
        measured = rate(Contender(engine, settings), workload, "repeat", repeat)
        drawn = engine.last_tokens(settings)
        if drawn != tokens.setdefault(repeat, drawn):
            raise SystemExit(f"{workload.name}: TP 2 and TP 1 gave different tokens.")
        return measured

    with contextlib.closing(engine):
        for full in map(WORKLOADS.get, options.workloads):
            workload = full.shrunk(options.shrink)
            for settings in sides.values():
                rate(Contender(engine, settings), TRIALS[full].shrunk(options.shrink), "warm-up", 1)
            tokens.clear()
            turns = {side: functools.partial(turn, sides[side], workload) for side in sides}
            yield Figure(
                options.title(workload.name),
                "output tokens/s",
                alternate(turns, options.repeats, warm_up=False),
                at_least=TENSOR_PARALLEL_TARGETS.get(full) if options.shrink == 1 else None,
                notes=["Both ran in float32, and gave the same tokens in every repeat."],
                details={"workload": dataclasses.asdict(workload)},
            )


def chosen_engines(options: Options, names: Sequence[str] = tuple(ENGINES)) -> Iterator[Engine]:
    """Those of `names` that the options choose."""
    peers = Peers(options.peers.resolve())
    precisions: dict[str, list[str]] = {}
    for choice in options.engines or ("tokenshard", "llama.cpp", "openvino"):
        name, _, precision = choice.partition(":")
        if name in names:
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
    contenders = {c.label: c for engine in engines for c in contenders_of(engine, trial)}
    rates = rates_in_turns(contenders, workload, options.repeats)

    ours, theirs = ranked(rates)
    order = [*ours[:1], *theirs[:1], *ours[1:], *theirs[1:]]  # The ratio is of the first two.
    notes = [f"The fastest peer is {theirs[0]}." if theirs else "No peer ran."]
    if len(order) > 1:
        notes.append(f"The ratio is {order[0]} over {order[1]}.")
    if theirs and (default := f"{OURS} float32") in ours[1:]:
        notes.append(f"In float32, the default, it is {ratio(rates, default, theirs[0]):.2f}.")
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
        options.title(workload.name),
        "output tokens/s",
        {label: rates[label] for label in order},
        at_least=TARGETS[full] if judged else None,
        limit=workload.output_tokens / _least_seconds(options.model, workload),
        or_share_of_limit=SHARES_OF_LIMIT.get(full),
        notes=notes,
        details={
            "workload": dataclasses.asdict(workload),
            "fastest_peer": theirs[0] if theirs else None,
            "settings": {label: contenders[label].settings for label in order},
            "versions": {engine.name: engine.version() for engine in engines},
            "bfloat16_kld": kld,
        },
    )


def rates_in_turns(
    contenders: Mapping[str, Contender], workload: Workload, repeats: int
) -> dict[str, list[float]]:
    turns = {
        label: functools.partial(rate, contender, workload, "repeat")
        for label, contender in contenders.items()
    }
    return alternate(turns, repeats, warm_up=False)  # The trials have warmed them up.


def ranked(rates: Mapping[str, list[float]]) -> tuple[list[str], list[str]]:
    """Tokenshard's labels and the peers', each with the fastest first."""
    labels = sorted(rates, key=lambda label: -statistics.median(rates[label]))
    ours = [label for label in labels if label.startswith(OURS)]
    return ours, [label for label in labels if label not in ours]


def ratio(rates: Mapping[str, list[float]], first: str, second: str) -> float:
    return statistics.median(a / b for a, b in zip(rates[first], rates[second], strict=True))


def contenders_of(engine: Engine, trial: Workload) -> list[Contender]:
    """Tokenshard in each of its precisions, or a peer with the settings that win a trial."""
    if not isinstance(engine, Tokenshard):
        return [Contender(engine, best_settings(engine, trial))]
    contenders = [Contender(engine, {"precision": p}) for p in engine.options["precision"]]
    for contender in contenders:
        rate(contender, trial, "warm-up", 1)
    return contenders


def best_settings(engine: Engine, trial: Workload) -> Settings:
    """Varies one option at a time and keeps what is faster, which takes few runs."""
    best = {name: values[0] for name, values in engine.options.items()}
    best_rate = rate(Contender(engine, best), trial, "trial", 1)
    changes = [{name: value} for name, values in engine.options.items() for value in values[1:]]
    for number, change in enumerate(changes, start=2):
        if (tried := rate(Contender(engine, best | change), trial, "trial", number)) > best_rate:
            best, best_rate = best | change, tried
    return best


def rate(contender: Contender, workload: Workload, stage: str, number: int) -> float:
    engine, settings = contender
    measured = workload.output_tokens / engine.seconds(settings, workload, f"{stage} {number}")
    others = "".join(f", {key} {value}" for key, value in settings.items() if key != "precision")
    who = contender.label + others
    print(f"{workload.name}, {stage} {number}: {short(measured)} tokens/s from {who}", flush=True)
    return measured


def _bfloat16_kld(engine: Tokenshard, tokens: int) -> dict[str, float]:
    return kld_from_float32(engine, tokens)(Contender(engine, {"precision": "bfloat16"}))


def kld_from_float32(engine: Tokenshard, tokens: int) -> Callable[[Contender], dict[str, float]]:
    """Gives a call that compares a contender with the engine in float32, on about `tokens` tokens.

    The text is the start of the Python language reference, since KL needs real text.
    """
    string = sample_text(4 * max(4, tokens))
    text = Text(string, transformers.AutoTokenizer.from_pretrained(engine.model)(string).input_ids)
    reference = torch.from_numpy(engine.logits({"precision": "float32"}, text))

    def kld(contender: Contender) -> dict[str, float]:
        candidate = torch.from_numpy(contender.engine.logits(contender.settings, text))
        figures = compare(reference, candidate, torch.zeros(len(reference)))
        same = figures["reference_top"] == figures["candidate_top"]
        mean = figures["kld"].mean().item()
        return {"mean": mean, "same_top_token": same.float().mean().item(), "tokens": len(same)}

    return kld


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
    flops = best.flops * (2 if has_bfloat16_instructions() else 1)  # They take pairs of values.

    def step(rows: int, logits_rows: int, context: float) -> float:
        multiplies = rows * (body + 2 * depth * queries * context) + logits_rows * head
        return max(2 * multiplies / flops, read)

    length, streams = workload.prompt_tokens, workload.prompts * workload.n
    prefill = step(workload.prompts * length, workload.prompts, length / 2)
    return prefill + sum(step(streams, streams, length + i) for i in range(1, workload.new_tokens))
