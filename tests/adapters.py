"""Random LoRA adapters of tiny checkpoints, as PEFT saves them."""

import warnings

import numpy as np
import peft
import torch

from tests.checkpoints import oracle
from tests.ranks import executor_of
from tokenshard.models import model_names
from tokenshard.weights.peft import locations

RANDOM = {"all": 3, "some": 5}  # the ranks of the adapters that `load_random` loads


def peft_model(model, seed=0, **config):
    """`model` is a folder. B is not zero, as it is before training, so the adapter matters."""
    base = oracle(model)
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    if base.config.model_type == "nemotron_h":  # PEFT refuses its Mamba layers' out_proj.
        settings["exclude_modules"] = ["out_proj"]
    with warnings.catch_warnings(
        action="ignore"
    ):  # PEFT warns of tied heads and of GPT-2's layout.
        policy = peft.get_peft_model(base, peft.LoraConfig(**settings)).requires_grad_(False)
    for name, parameter in policy.named_parameters():
        if ".lora_" in name:
            parameter.normal_(std=0.1)
    return policy


def tensors_of(policy):
    """A live model's adapter, and its config."""
    tensors = {name: p for name, p in policy.named_parameters() if ".lora_" in name}
    return tensors, policy.peft_config["default"]


def saved(policy, folder):
    with warnings.catch_warnings(action="ignore"):  # It says when it saves the embedding too.
        policy.save_pretrained(folder)
    return str(folder)


def load(driver, name, policy, version=None):
    tensors, config = tensors_of(policy)
    return driver.load_lora(name, tensors, version, config=config)


def load_random(driver):
    """Load `RANDOM` without PEFT, which opens no quantised checkpoint.

    One adapter has every weight that can take one. The other has half of them, but not the head.
    """
    mapper, modules = model_names(driver.engine.model.setup.spec), {}
    for name, shape in executor_of(driver)._workers[0]._adapter_slots.shapes.items():
        place = locations(mapper, name, shape)[0]
        for expert in range(shape[0]):
            module = place.name.replace(".experts.0.", f".experts.{expert}.")
            modules[module.removesuffix(".weight")] = place.shape
    generator = torch.Generator().manual_seed(0)
    for name, rank in RANDOM.items():
        chosen = modules if name == "all" else sorted(modules.keys() - {"lm_head"})[::2]
        tensors = {}
        for module in chosen:
            outputs, inputs = modules[module]
            for half, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                tensors[f"{module}.lora_{half}.weight"] = (
                    torch.randn(shape, generator=generator) / 16
                )
        driver.load_lora(name, tensors, "default", {"r": rank, "lora_alpha": 4})


def distance(result, policy):
    """The largest difference of a result's logprobs from PEFT's. It needs all its logits."""
    choice = result.outputs[0]
    expected = policy(torch.tensor([result.prompt_token_ids + choice.token_ids[:-1]])).logits[0]
    ours = torch.from_numpy(np.concatenate([result.prompt_logits, choice.sample_logits]))
    return float((ours.log_softmax(1) - expected.log_softmax(1)).abs().max())
