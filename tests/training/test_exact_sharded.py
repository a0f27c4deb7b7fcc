"""Exact training under DDP and FSDP2, in two processes that have different batches."""

import os
import subprocess
import sys

import pytest
import torch

from tests.checkpoints import oracle
from tests.mixtures import tiny_mixture
from tests.ranks import threaded_driver
from tests.training.exact_runs import (
    PROMPTS,
    SMALL,
    assert_same_gradients,
    differing,
    gradients,
    replayed,
    roll_out,
    trainable_adapter,
)
from tokenshard.training import engine_weights, make_exact

pytestmark = pytest.mark.xdist_group("sharded trainer")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    model = tiny_mixture(folder / "model", "qwen3_moe")
    with threaded_driver(model, **SMALL) as driver:
        batches = [roll_out(driver, prompts=PROMPTS[:1]), roll_out(driver, prompts=PROMPTS[1:] * 2)]
    for rank, batch in enumerate(batches):
        torch.save(batch, folder / f"{rank}.in")
    command = sys.executable, "-m", "tests.training.sharded_trainer", folder
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return model, batches, [torch.load(folder / f"{rank}.out") for rank in "01"]


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "own groups", "adapter"])
def test_the_bits_are_one_ranks_and_the_gradients_the_mean_of_transformers(run, kind):
    model, batches, results = run
    plain, policy = (trainable_adapter(model) if kind == "adapter" else oracle(model) for _ in "ab")
    first, second = (gradients(plain, replayed(plain, batch)) for batch in batches)
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    for batch, result in zip(batches, results, strict=True):
        alone = batch.logprobs_under(make_exact(policy)).detach()
        assert differing(result[kind]["logprobs"], alone) == 0
        assert kind == "adapter" or differing(alone, batch.sampling_logprobs) == 0
        assert_same_gradients(result[kind]["gradients"], mean)
        sent = dict(engine_weights(policy))
        torch.testing.assert_close(result[kind]["weights"], sent, rtol=0, atol=0)


def test_mixed_precision_with_checkpointing_has_the_bits_of_a_bfloat16_policy(run):
    model, batches, results = run
    policy = make_exact(oracle(model), "bfloat16")
    for batch, result in zip(batches, results, strict=True):
        assert differing(result["mixed"]["logprobs"], batch.logprobs_under(policy).detach()) == 0
        sent = dict(engine_weights(policy))
        torch.testing.assert_close(result["mixed"]["weights"], sent, rtol=0, atol=0)
        assert "cast_forward_inputs=False" in result["refusal"]
