"""Tokenshard on this machine's CPU, beside its peers. benchmarks/README.md gives the method."""

import argparse
import dataclasses
import json
from pathlib import Path

import transformers

from benchmarks import (
    chart,
    drafts,
    experts,
    features,
    hybrid,
    loading,
    lora,
    overheads,
    peers,
    quantised,
    sampler,
    scaling,
    serving,
    throughput,
    training,
    updates,
)
from benchmarks.engines import ENGINES
from benchmarks.figures import Options
from benchmarks.machine import machine
from benchmarks.workloads import MODELS, WORKLOADS

PARTS = {
    "throughput": throughput.throughput,
    "tensor-parallel": throughput.tensor_parallel,
    "quantised": quantised.beside_peers,
    "serving": serving.serving,
    "start-up": overheads.start_up,
    "granite": experts.dense_rollouts,
    "experts": experts.rollouts,
    "hybrid": hybrid.rollouts,
    "mamba": hybrid.mamba_rollouts,
    "int4": quantised.int4,
    "outputs": overheads.outputs,
    "sampler": sampler.over_one_read,
    "sampler-peers": sampler.one_rank,
    "sharding": sampler.two_ranks,
    "idle": overheads.idle,
    "driver": overheads.driver_time,
    "server": overheads.server_cpu,
    "queue": overheads.queue,
    "loading": loading.for_each_tensor,
    "scaling": scaling.scaling,
    "speculation": features.speculation,
    "draft-model": drafts.chat_answer,
    "grammars": features.grammars,
    "lora": lora.adapters,
    "replay": features.replay,
    "weights": features.weights,
    "update": updates.from_another_process,
    "kld": features.kld,
    "training": training.step,
    "training-experts": training.step,
}
# These parts run for each of --models. The others run for the first.
EVERY_MODEL = "throughput", "tensor-parallel", "quantised", "serving", "start-up"
PARTS_OF_OPTION = {
    "engines": ("throughput", "quantised", "serving"),
    "workloads": ("throughput", "tensor-parallel", "quantised"),
    "shrink": ("throughput", "tensor-parallel", "quantised", "serving"),
    "chart": ("throughput",),
    "baseline": ("start-up",),
}
# These parts run once, whatever --models says.
OWN_MODELS = {
    "granite": experts.DENSE_MODEL,
    "experts": experts.MODEL,
    "hybrid": hybrid.MODEL,
    "mamba": hybrid.MAMBA_MODEL,
    "int4": quantised.MODEL,
    "draft-model": drafts.MODEL,
    "loading": loading.MODEL,
    "update": updates.MODEL,
    "training-experts": experts.MODEL,
}


def main() -> None:
    arguments = _arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(machine(), flush=True)
    result = {"machine": dataclasses.asdict(machine()), "figures": []}
    for model in arguments.models:
        first = model == arguments.models[0]
        for part in (part for part in arguments.only if first or part in EVERY_MODEL):
            options = Options(
                OWN_MODELS.get(part, model),
                arguments.repeats,
                arguments.peers,
                arguments.engines,
                arguments.workloads or list(WORKLOADS),
                arguments.shrink or 1,
                arguments.baseline,
            )
            print(f"\n== {part}: {options.model}", flush=True)
            for figure in PARTS[part](options):
                print(f"\n{figure}\n", flush=True)
                about = {"part": part, "model": options.model, "value": figure.value}
                result["figures"].append(about | dataclasses.asdict(figure))
                if arguments.json:  # after each figure, so that an interruption loses none
                    arguments.json.write_text(json.dumps(result, indent=1) + "\n")
    if arguments.chart:
        chart.save([arguments.json], arguments.chart)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART",
                        help=", ".join(PARTS))  # fmt: skip
    parser.add_argument("--models", nargs="+", default=MODELS,
                        help=f"all but the first: {', '.join(EVERY_MODEL)}")  # fmt: skip
    parser.add_argument("--repeats", type=_positive, default=3)
    parser.add_argument("--json", type=_new_file, metavar="FILE", help="write every repeat here")
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, metavar="FOLDER",
                        help="what `make peers` set up")  # fmt: skip
    parser.add_argument("--baseline", type=_checkout, metavar="FOLDER",
                        help="another checkout, whose start-up is timed in turns")  # fmt: skip

    group = parser.add_argument_group("the parts that run whole requests")
    engines = [
        choice
        for name, engine in ENGINES.items()
        for choice in (name, *(f"{name}:{precision}" for precision in engine.PRECISIONS))
    ]
    group.add_argument("--engines", nargs="+", choices=engines, default=(), metavar="ENGINE",
                       help=f"{', '.join(engines)}; by default, all but transformers")  # fmt: skip
    group.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    group.add_argument("--shrink", type=_positive, metavar="N",
                       help="divide all lengths by N, to check the set-up")  # fmt: skip
    group.add_argument("--chart", type=_new_file, metavar="PNG", help="draw what --json wrote")

    arguments = parser.parse_args()
    for name, parts in PARTS_OF_OPTION.items():
        if getattr(arguments, name) and not set(parts) & set(arguments.only):
            parser.error(f"--{name} needs the part {' or '.join(parts)}")
    if arguments.chart and not arguments.json:
        parser.error("--chart needs --json")
    return arguments


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _checkout(text: str) -> Path:
    if not Path(text, "tokenshard", "__main__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a checkout of Tokenshard")
    return Path(text).resolve()


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file's name in a folder that exists")
    return path


if __name__ == "__main__":
    main()
