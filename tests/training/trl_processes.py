"""One of a trainer's two processes, as torchrun starts it: CHECKPOINT FOLDER RUN [URL]."""

import sys

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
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


def main(checkpoint, folder, run, url=None):
    lora = LoraConfig(r=4, target_modules="all-linear")
    if run == "ddp":
        assert_trains_with_tools(checkpoint, url, folder, per_device_train_batch_size=2, **SLEEP)
    elif run == "fsdp":
        allow_fsdp_on_the_cpu()
        sharded = {"fsdp": True, "fsdp_config": {"version": 2}}
        for settings in {"peft_config": lora}, {"beta": 0.1}:
            trainer = train_exactly(checkpoint, url, folder, **sharded | settings)
            assert all(isinstance(tensor, DTensor) for tensor in trainer.model.parameters())
    else:
        trainer = train_exactly(checkpoint, url, folder, vllm_tensor_parallel_size=2)
        assert len(trainer.vllm_generation.vllm_client.server.get("/info")["workers"]) == 2
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
