"""The end-to-end workloads, and how each engine is asked to run one."""

import json
import random
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.figures import seconds
from tokenshard import Driver, SamplingParams

FILTERS = {"top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
LOGPROBS = 5
PLAIN_IDS = range(300, 30_000)  # in any real vocabulary, and not special

_RUN = random.getrandbits(32)


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    n: int = 1
    sampled: bool = False  # under FILTERS, with logprobs and masks; else greedy, with neither

    @property
    def output_tokens(self) -> int:
        return self.prompts * self.n * self.new_tokens

    def fresh(self, repeat: object) -> list[list[int]]:
        """Prompts that no cache has seen, the same for every engine in a repeat."""
        source = random.Random(f"{_RUN} {self} {repeat}")
        return [source.choices(PLAIN_IDS, k=self.prompt_tokens) for _ in range(self.prompts)]

    def params(self, outputs: bool = True) -> dict[str, Any]:
        """As both Tokenshard and vLLM name them."""
        common = {"n": self.n, "max_tokens": self.new_tokens, "ignore_eos": True}
        if not self.sampled:
            return common | {"temperature": 0.0}
        return common | FILTERS | ({"logprobs": LOGPROBS} if outputs else {})


ROLLOUTS = Workload("Rollouts", 8, 128, 64, n=4, sampled=True)
STREAM = Workload("One greedy stream", 1, 128, 64)
LONG = Workload("Long prompts", 4, 2048, 32)


def tokenshard_seconds(
    driver: Driver, workload: Workload, repeat: object, outputs: bool = True
) -> float:
    masks = workload.sampled and outputs
    params = SamplingParams(**workload.params(outputs), return_sampling_mask=masks)
    prompts = workload.fresh(repeat)

    def run() -> None:
        choices = [c for result in driver.generate(prompts, params) for c in result.outputs]
        assert sum(len(choice.token_ids) for choice in choices) == workload.output_tokens
        assert not masks or all(len(choice.sampling_mask.token_ids) for choice in choices)

    return seconds(run)


def load_transformers(model: str) -> Any:
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    return peer


@torch.inference_mode()
def transformers_seconds(peer: Any, workload: Workload, repeat: object) -> float:
    prompts = torch.tensor(workload.fresh(repeat))
    options: dict[str, Any] = {"do_sample": workload.sampled, "num_return_sequences": workload.n}
    if workload.sampled:
        options |= FILTERS | {"temperature": 1.0, "output_logits": True, "output_scores": True}

    def run() -> None:
        output = peer.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=workload.new_tokens,
            return_dict_in_generate=True,
            **options,
        )
        assert output.sequences[:, workload.prompt_tokens :].numel() == workload.output_tokens
        for logits, scores in zip(output.logits or (), output.scores or (), strict=True):
            logits.log_softmax(dim=1).topk(LOGPROBS)
            scores.isfinite().nonzero()

    return seconds(run)


def vllm_seconds(
    interpreter: str, model: str, workloads: Sequence[Workload], repeats: int
) -> list[list[float]]:
    """Per workload and repeat. vLLM runs afterwards and alone, since its idle threads spin."""
    jobs = [
        {"params": w.params(), "repeats": [w.fresh(repeat) for repeat in range(repeats + 1)]}
        for w in workloads
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps({"model": model, "jobs": jobs}))
        command = [interpreter, Path(__file__).with_name("vllm_peer.py"), path]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise SystemExit(f"vLLM failed:\n{done.stdout[-4000:]}")
        return [times[1:] for times in json.loads(path.read_text())]
