"""Each of TRL's other trainers that generate, with the one import changed."""

import contextlib
import importlib

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig

from tests.checkpoints import TOKENIZER_SIZE, oracle, tiny_checkpoint, tiny_tokenizer
from tests.server.harness import start_engine
from tests.training.trl_runs import (
    PROMPTS,
    assert_every_rollout_is_on_policy,
    config_of,
    id_sum,
    plug_options,
    scores_of,
    serving_a_trainer,
)
from tokenshard import ConfigError
from tokenshard.training import trl as plugged

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS * 2]
ANSWERED = [[*chat, {"role": "assistant", "content": "so it is"}] for chat in CHATS]
SHORT = {"max_completion_length": 6}
GROUPS = SHORT | {"num_generations": 4}
REWARD = {"reward_funcs": id_sum}
LORA = {"peft_config": LoraConfig(r=4, target_modules="all-linear")}
SELF_TAUGHT = {"use_teacher_server": True, "teacher_model_kind": "live"}
SELF_TAUGHT |= {"distillation_mode": "sampled_token", "distillation_alpha": 1.0}
PACKAGES = {
    "RLOO": "trl",
    "Distillation": "trl",
    "GMPO": "trl.experimental.gmpo",
    "GOLD": "trl.experimental.gold",
    "IWOPD": "trl.experimental.iw_opd",
    "OnlineDPO": "trl.experimental.online_dpo",
    "SDFT": "trl.experimental.sdft",
    "SDPO": "trl.experimental.sdpo",
    "ServerDistillation": "trl.experimental.server_distillation",
}
QUICK = {("RLOO", "colocate"), ("ServerDistillation", "server"), ("OnlineDPO", "colocate")}


def config_class(name):
    if name == "OnlineDPO" and not trl.__version__.startswith("1.20."):
        pytest.skip("TRL 1.21 removed OnlineDPO, so `make test-oldest-trl` runs this")
    return getattr(importlib.import_module(PACKAGES[name]), f"{name}Config")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("policy"), vocab_size=TOKENIZER_SIZE)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("teacher"), vocab_size=TOKENIZER_SIZE, seed=1)
    with start_engine(folder) as engine, serving_a_trainer(engine) as server:
        yield folder, str(server.base_url)


@contextlib.contextmanager
def url_for(mode, checkpoint, **settings):
    if mode == "colocate":
        yield None
        return
    with start_engine(checkpoint, **settings) as engine, serving_a_trainer(engine) as server:
        yield server.base_url


def make(name, checkpoint, teacher, url, folder, options=(), **changes):
    local, remote = {"teacher_model": teacher[0]}, {"teacher_model_server_url": teacher[1]}
    on_policy = SHORT | {"lmbda": 1.0}
    settings, arguments = {
        "RLOO": (GROUPS, REWARD),
        "GMPO": (GROUPS, REWARD),
        "Distillation": (SHORT, local),
        "GOLD": (on_policy, local),
        "IWOPD": (on_policy | remote | {"use_teacher_server": True}, {}),
        "OnlineDPO": ({"max_new_tokens": 6}, REWARD),
        "SDFT": (GROUPS, {}),
        "SDPO": (GROUPS, REWARD),
        "ServerDistillation": (SHORT | remote, {}),
    }[name]
    columns = {"prompt": CHATS, "privileged_context": ["so it is"] * len(CHATS)}
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    args = config_of(config_class(name), folder, url, **settings | changes)
    return getattr(plugged, f"{name}Trainer")(
        model=oracle(checkpoint) if name == "OnlineDPO" else checkpoint,
        args=args,
        train_dataset=Dataset.from_dict({"messages": ANSWERED} if "lmbda" in settings else columns),
        processing_class=tokenizer,
        **arguments | plug_options(url) | dict(options),
    )


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if (name, mode) in QUICK else pytest.mark.slow)
        for name in PACKAGES
        for mode in ("colocate", "server")
    ],
)
def test_three_steps_are_on_policy(checkpoint, teacher, tmp_path, name, mode):
    with url_for(mode, checkpoint) as url:
        trainer = make(name, checkpoint, teacher, url, tmp_path, vllm_enable_sleep_mode=not url)
        assert_every_rollout_is_on_policy(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(PACKAGES.keys() - {"SDFT", "SDPO"}))
def test_an_adapter_trains_as_an_adapter(checkpoint, teacher, tmp_path, name):
    trainer = make(name, checkpoint, teacher, None, tmp_path, LORA)
    assert_every_rollout_is_on_policy(trainer)
    assert trainer.vllm_generation.vllm_client.model == "policy"


@pytest.mark.parametrize("name", ["SDFT", pytest.param("SDPO", marks=pytest.mark.slow)])
def test_a_policy_that_teaches_itself_is_scored_with_its_adapter(
    checkpoint, teacher, tmp_path, name
):
    ids = [5, 17, 3, 40]
    with url_for("server", checkpoint, enable_lora=True) as url:
        with pytest.raises(ConfigError, match="cannot sleep"):
            make(
                name, checkpoint, teacher, url, tmp_path, vllm_enable_sleep_mode=True, **SELF_TAUGHT
            )
        trainer = make(name, checkpoint, teacher, url, tmp_path, LORA, **SELF_TAUGHT)
        assert_every_rollout_is_on_policy(trainer)
        theirs = trainer.teacher_client.get_sequence_logprobs([ids], [1], 1)["actual_logprobs"]
    assert (torch.tensor(theirs).flatten() - scores_of(trainer.model, ids)).abs().max() < 1e-4


def test_exact_is_refused_where_it_would_do_nothing(checkpoint, teacher, tmp_path):
    with pytest.raises(ConfigError, match="for GRPOTrainer and GMPOTrainer"):
        make("RLOO", checkpoint, teacher, None, tmp_path, {"exact": True})
