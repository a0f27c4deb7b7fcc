"""One of a trainer's two processes, as torchrun starts it: CHECKPOINT FOLDER RUN URL."""

import itertools
import sys

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from peft import LoraConfig
from torch.distributed.tensor import DTensor

from tests.training.trl_runs import DIFFERENCE, assert_trains_with_tools, logged, make_trainer

SLEEP = {"vllm_enable_sleep_mode": True}


def allow_fsdp_on_the_cpu():
    """accelerate chooses FSDP only for GPUs, though the code that follows runs on gloo too."""
    construct = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **options):
        construct(self, *args, **options)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    AcceleratorState.__init__ = with_fsdp


def train_exactly(checkpoint, url, folder, **settings):
    engine = {"dtype": "bfloat16"}
    trainer = make_trainer(
        checkpoint, url, folder, exact=True, bf16=True, engine=engine, **SLEEP | settings
    )
    trainer.train()
    assert trainer.accelerator.num_processes == 2
    assert logged(trainer, DIFFERENCE) == [0, 0, 0]
    assert min(logged(trainer, "grad_norm")) > 0
    return trainer


def main(checkpoint, folder, run, server):
    if run == "ddp":
        for url in None, server:
            assert_trains_with_tools(
                checkpoint, url, folder, per_device_train_batch_size=2, **SLEEP
            )
        trainer = train_exactly(checkpoint, None, folder, vllm_tensor_parallel_size=2)
        assert len(trainer.vllm_generation.vllm_client.server.get("/info")["workers"]) == 2
    else:
        allow_fsdp_on_the_cpu()
        lora = {"peft_config": LoraConfig(r=4, target_modules="all-linear")}
        for url, settings in itertools.product((None, server), (lora, {"beta": 0.1})):
            sharded = {"fsdp": True, "fsdp_config": {"version": 2}}
            trainer = train_exactly(checkpoint, url, folder, **sharded | settings)
            assert all(isinstance(tensor, DTensor) for tensor in trainer.model.parameters())
            trainer.evaluate(trainer.train_dataset.repeat(2))  # Its passes leave the head whole.
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
