"""Decoding with LoRA adapters, and with idle slots for them, beside an engine without any."""

import functools
from collections.abc import Iterator

import peft
import torch

from benchmarks.figures import Figure, Options, alternate, seconds
from benchmarks.workloads import Workload, load_transformers
from tokenshard import Driver, EngineConfig, SamplingParams

ADAPTERS, RANK = 4, 16
# The prompts are short, so that decoding, where small products cost most, is nearly all the time.
WORKLOADS = [Workload(f"Batch of {count}", count, 8, 48) for count in (1, ADAPTERS, 32)]
_OWN_ADAPTERS = "each row reads an adapter of its own, in float32, beside weights kept in 16 bits"


def adapters(options: Options) -> Iterator[Figure]:
    def milliseconds(driver: Driver, workload: Workload, names: list, repeat: int) -> float:
        ids = enumerate(workload.fresh(repeat))
        prompts = [{"token_ids": each, "lora": names[i % len(names)]} for i, each in ids]
        driver.reset_prefix_cache()
        elapsed = seconds(driver.generate, prompts, SamplingParams(**workload.params()))
        return 1000 * elapsed / workload.output_tokens

    def engine(**settings: object) -> Driver:
        return Driver(EngineConfig(options.model, device="cpu", executor="inline", **settings))

    with engine(enable_lora=True, max_loras=ADAPTERS) as slots, engine() as plain:
        names = _load(slots, options.model)
        for workload in WORKLOADS:
            runs = {
                f"{min(ADAPTERS, workload.prompts)} of rank {RANK}": (slots, workload, names),
                "idle slots": (slots, workload, [None]),
                "no slots": (plain, workload, [None]),
            }
            contenders = {k: functools.partial(milliseconds, *run) for k, run in runs.items()}
            *own, (label, baseline) = alternate(contenders, options.repeats).items()
            # Idle slots add no work, so their target only allows for the noise of a timing.
            for (name, times), target in zip(own, (1.15, 1.03), strict=True):
                samples, title = (
                    {name: times, label: baseline},
                    f"{workload.name}, adapters: {name}",
                )
                notes = [_OWN_ADAPTERS] * (workload.prompts == ADAPTERS and times is own[0][1])
                yield Figure(title, "ms a token", samples, at_most=target, notes=notes)


def _load(driver: Driver, model: str) -> list[str]:
    """Random adapters of every linear layer but the head."""
    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    tensors = peft.get_peft_model_state_dict(peft.get_peft_model(load_transformers(model), config))
    names = [f"adapter-{index}" for index in range(ADAPTERS)]
    for name in names:
        random = {key: 0.01 * torch.randn_like(tensor) for key, tensor in tensors.items()}
        driver.load_lora(name, random, config=config)
    return names
