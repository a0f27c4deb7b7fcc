"""Weights to update an engine with, and ways to tell which weights it serves."""

import torch
from safetensors.torch import load_file

from tests.compare import assert_same
from tests.ranks import run
from tokenshard import SamplingParams

PROMPT = list(range(20, 84))
PARAMS = SamplingParams(
    seed=1, max_tokens=6, ignore_eos=True, logprobs=2, return_sampling_mask=True
)
V_PROJ = "model.layers.0.self_attn.v_proj.weight"
NORM = "model.norm.weight"


def tensors_of(folder):
    return load_file(f"{folder}/model.safetensors")


def unversioned(results):
    for result in results:
        for choice in result.outputs:
            choice.weight_versions = None
    return results


def assert_serves(driver, folder):
    assert_same(
        unversioned(driver.generate([PROMPT], PARAMS)), unversioned(run(folder, [PROMPT], PARAMS))
    )


def through_one_buffer(folder):
    buffer = torch.empty(100_000)
    for name, tensor in tensors_of(folder).items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


SOURCES = {
    "folder": lambda folder, ranks: folder,
    "dict": lambda folder, ranks: tensors_of(folder),
    "numpy": lambda folder, ranks: [(n, t.float().numpy()) for n, t in tensors_of(folder).items()],
    "generator": lambda folder, ranks: through_one_buffer(folder),
}
