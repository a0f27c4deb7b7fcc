"""One rank of a trainer under DDP or FSDP2. It saves what it computes, for the test to judge.

python -m tests.training.sharded_trainer FOLDER RANK
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tests.checkpoints import oracle
from tests.training.exact_runs import gradients, trainable_adapter
from tokenshard.training import engine_weights, make_exact

MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def shard(policy, own_groups=False, **options):
    options["mesh"] = init_device_mesh("cpu", (2,))
    outer = [policy.get_input_embeddings(), policy.get_output_embeddings()] if own_groups else []
    for module in *policy.get_decoder().layers, *outer:
        fully_shard(module, **options)
    return fully_shard(policy, **options)


def run(policy, batch):
    logprobs = batch.logprobs_under(policy)
    found = gradients(policy, logprobs)
    return {
        "logprobs": logprobs.detach(),
        "gradients": {
            name.removeprefix("module."): g.full_tensor() if isinstance(g, DTensor) else g
            for name, g in found.items()
        },
        "weights": dict(engine_weights(policy)),
    }


def main(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, batch = folder / "model", torch.load(folder / f"{rank}.in", weights_only=False)
    checkpointed = make_exact(oracle(model).train(), "bfloat16")
    checkpointed.activation_checkpointing_enable()
    policies = {
        "ddp": torch.nn.parallel.DistributedDataParallel(make_exact(oracle(model))),
        "fsdp": shard(make_exact(oracle(model))),
        "own groups": shard(make_exact(oracle(model)), own_groups=True),
        "adapter": shard(make_exact(trainable_adapter(model))),
        "mixed": shard(checkpointed, mp_policy=MIXED),
    }
    results = {name: run(policy, batch) for name, policy in policies.items()}
    try:
        casting = MixedPrecisionPolicy(torch.bfloat16)
        batch.logprobs_under(shard(make_exact(oracle(model), "bfloat16"), mp_policy=casting))
    except ValueError as error:
        results["refusal"] = str(error)
    torch.save(results, folder / f"{rank}.out")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
