"""Runs lm-evaluation-harness against a server and on its own transformers back end, and compares.

    tokenshard serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python benchmarks/lm_eval/compare.py  # where lm_eval[api,hf] is installed

Exits with 1 if the two disagree.
"""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

TASKS = ["facts_choose", "facts_greedy", "facts_generate"]
TOLERANCE = 1e-3  # nats per answer: the two back ends sum float32 in different orders


def evaluate(back_end: str, **options: Any) -> dict[str, Any]:
    tasks = TaskManager(include_path=".", include_defaults=False)
    return lm_eval.simple_evaluate(
        back_end, options, TASKS, batch_size=8, device="cpu", task_manager=tasks, bootstrap_iters=0
    )


def scores(run: dict[str, Any]) -> dict[str, float]:
    return {
        f"{task} {name.split(',')[0]}": value
        for task in TASKS
        for name, value in run["results"][task].items()
        if "," in name and "stderr" not in name
    }


def responses(run: dict[str, Any], *tasks: str) -> Iterator[Any]:
    for task in tasks:
        for sample in sorted(run["samples"][task], key=lambda sample: sample["doc_id"]):
            yield from (response for [response] in sample["resps"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    os.chdir(Path(__file__).parent)  # the tasks name their data by a relative path

    url = f"{args.url}/v1/completions"
    ours = evaluate(
        "local-completions", model=args.model, base_url=url, tokenizer_backend="huggingface"
    )
    theirs = evaluate("hf", pretrained=args.model, dtype="float32")

    agree = True
    print(f"{'':28}{'tokenshard':>14}{'transformers':>14}")
    for name, expected in scores(theirs).items():
        score = scores(ours)[name]
        agree &= math.isclose(score, expected, rel_tol=TOLERANCE if "perplexity" in name else 0)
        print(f"{name:28}{score:14.6f}{expected:14.6f}")

    def paired(*tasks: str) -> list[tuple[Any, Any]]:
        return list(zip(responses(ours, *tasks), responses(theirs, *tasks), strict=True))

    scored, texts = paired(*TASKS[:2]), paired(TASKS[2])
    gap = max(abs(a[0] - b[0]) for a, b in scored)
    same_flags, same_texts = sum(a[1] == b[1] for a, b in scored), sum(a == b for a, b in texts)
    print(f"largest gap in {len(scored)} log-likelihoods: {gap:.1e}")
    print(f"same is_greedy: {same_flags} of {len(scored)} ({sum(a[1] for a, _ in scored)} true)")
    print(f"same text: {same_texts} of {len(texts)}")
    agree &= gap < TOLERANCE and (same_flags, same_texts) == (len(scored), len(texts))
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    main()
