"""verl's own trainer, with FSDP2 on two of Ray's GPUs that are really the CPU."""

import contextlib
import json
import os
import subprocess
import sys

import pandas as pd
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.integration.clusters import ROOT, SharedCluster
from tests.integration.processes import kill_family

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SETTINGS = """
    algorithm.adv_estimator=grpo
    data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=8
    data.dataloader_num_workers=0 data.filter_overlong_prompts=False
    @model.use_remove_padding=False +@model.override_config.attn_implementation=eager
    @actor.strategy=fsdp2 @actor.use_torch_compile=False @actor.optim.lr=1e-2
    @actor.fsdp_config.use_torch_compile=False
    +@actor.fsdp_config.mixed_precision.param_dtype=fp32
    @actor.ppo_mini_batch_size=4 @actor.ppo_micro_batch_size_per_gpu=4
    @rollout.name=tokenshard @rollout.tensor_model_parallel_size=2 @rollout.dtype=float32
    @rollout.n=2 @rollout.temperature=0.8 @rollout.log_prob_micro_batch_size_per_gpu=4
    +@rollout.engine_kwargs.tokenshard.device=cpu
    @rollout.max_num_seqs=8 @rollout.max_num_batched_tokens=256 @rollout.agent.num_workers=1
    +@rollout.engine_kwargs.tokenshard.num_kv_blocks=128
    reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.n_gpus_per_node=2 trainer.total_training_steps=3 trainer.val_before_train=False
    trainer.logger=[file] trainer.device=cpu trainer.resume_mode=disable
"""
ADAPTER_AND_TOOLS = """
    @model.lora_rank=4 @model.lora_alpha=8
    @rollout.multi_turn.enable=True @rollout.agent.default_agent_loop=tool_agent
"""


@pytest.fixture
def verl(pytestconfig):
    if not (folder := pytestconfig.getoption("--verl")):
        pytest.skip("needs --verl, which `make test-slow` gives")
    return folder


@pytest.mark.parametrize("extra", ["", ADAPTER_AND_TOOLS], ids=["full", "adapter-and-tool-agent"])
def test_three_steps_agree_with_the_trainer(verl, tmp_path, extra):
    # The trainer would give some probability to ids that the tokenizer lacks.
    model = tiny_checkpoint(tmp_path / "model", vocab_size=280, pad_token_id=1)
    rows = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": f"Count to {n}."}],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": n},
        }
        for n in range(12)
    ]
    pd.DataFrame(rows).to_parquet(data := tmp_path / "prompts.parquet")
    files = f"""@model.path={model} data.train_files={data} data.val_files={data}
        reward.custom_reward_function.path={ROOT / "tests/verl_runs/task.py"}"""
    arguments = (SETTINGS + extra + files).replace("@", "actor_rollout_ref.").split()
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), verl, *sys.path]),
        "VERL_USE_EXTERNAL_MODULES": "tests.verl_runs.on_cpu",
        "VERL_ENGINE_DEVICE": "cuda",
        "VERL_FILE_LOGGER_PATH": str(tmp_path / "steps.jsonl"),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "GLOO_SOCKET_IFNAME": "lo",
        # verl builds its model on the meta device, for which transformers 5.27 would seek kernels.
        "USE_HUB_KERNELS": "0",
        # Ray would start a process for each of the many CPUs that verl reserves and never uses.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_raylet_start_wait_time_s": "120",
        "RAY_worker_register_timeout_seconds": "300",
    }
    with contextlib.ExitStack() as stack:
        cluster = SharedCluster(stack, takes_jobs=False, cpus=12, gpus=2, **variables)
        trainer = subprocess.Popen(
            [sys.executable, "-m", "verl.trainer.main_ppo", *arguments],
            env=cluster.environment | {"RAY_ADDRESS": cluster.address},
            cwd=tmp_path,
        )
        stack.callback(kill_family, trainer)
        assert trainer.wait() == 0
    steps = [json.loads(line)["data"] for line in (tmp_path / "steps.jsonl").open()]
    assert [step["training/global_step"] for step in steps] == [1, 2, 3]
    assert all(step["actor/grad_norm"] > 0 for step in steps)
    assert max(step["training/rollout_probs_diff_max"] for step in steps) < 1e-4
