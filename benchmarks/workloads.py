"""The end-to-end workloads, and how each engine is asked to run one.

OpenVINO's own environment imports this module too, so each function imports its engine itself.
"""

import random
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from benchmarks.figures import seconds

if TYPE_CHECKING:
    from tokenshard import Driver

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
FILTERS = {"top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
LOGPROBS = 5
PLAIN_IDS = range(300, 30_000)  # in any real vocabulary, and not special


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

    def shrunk(self, factor: int) -> "Workload":
        """The same batch with shorter sequences, which still have a step of decoding."""
        prompt, new = (max(2, n // factor) for n in (self.prompt_tokens, self.new_tokens))
        return replace(self, prompt_tokens=prompt, new_tokens=new)

    def fresh(self, repeat: object) -> list[list[int]]:
        """Prompts that no cache has seen, the same for every engine in a repeat."""
        source = random.Random(f"{self} {repeat}")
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
WORKLOADS = {"rollouts": ROLLOUTS, "stream": STREAM, "long": LONG}


def tokenshard_seconds(
    driver: "Driver", workload: Workload, repeat: object, outputs: bool = True
) -> float:
    return tokenshard_run(driver, workload, repeat, outputs)[0]


def tokenshard_run(
    driver: "Driver", workload: Workload, repeat: object, outputs: bool = True
) -> tuple[float, list[list[int]]]:
    """The seconds, and each choice's tokens."""
    from tokenshard import SamplingParams

    masks = workload.sampled and outputs
    params = SamplingParams(**workload.params(outputs), return_sampling_mask=masks, seed=1)
    prompts, start = workload.fresh(repeat), time.perf_counter()
    choices = [c for result in driver.generate(prompts, params) for c in result.outputs]
    elapsed = time.perf_counter() - start
    assert sum(len(choice.token_ids) for choice in choices) == workload.output_tokens
    assert not masks or all(len(choice.sampling_mask.token_ids) for choice in choices)
    return elapsed, [list(choice.token_ids) for choice in choices]


def load_transformers(model: str, dtype: str = "float32") -> Any:
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    peer.generation_config.eos_token_id = None
    return peer


def transformers_seconds(peer: Any, workload: Workload, repeat: object) -> float:
    import torch

    prompts = torch.tensor(workload.fresh(repeat))
    options: dict[str, Any] = {"do_sample": workload.sampled, "num_return_sequences": workload.n}
    if workload.sampled:
        options |= FILTERS | {"temperature": 1.0, "output_logits": True, "output_scores": True}

    @torch.inference_mode()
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


def openvino_seconds(pipeline: Any, workload: Workload, repeat: object) -> float:
    import numpy as np
    import openvino
    import openvino_genai

    options: dict[str, Any] = {"max_new_tokens": workload.new_tokens, "ignore_eos": True}
    if workload.sampled:
        options |= FILTERS | {"do_sample": True, "num_return_sequences": workload.n}
    prompts = [openvino.Tensor(np.array([prompt])) for prompt in workload.fresh(repeat)]
    configs = [openvino_genai.GenerationConfig(**options)] * len(prompts)

    def run() -> None:
        results = pipeline.generate(prompts, configs)
        samples = [sample for result in results for sample in result.m_generation_ids]
        assert sum(map(len, samples)) == workload.output_tokens

    return seconds(run)
