"""Real TRL in its default mode, and what holds alike in both modes."""

import gc
import socket
from pathlib import Path

import pytest
from peft import LoraConfig

from tests.checkpoints import oracle, tiny_checkpoint
from tests.latents import tiny_latent
from tests.server.harness import start_engine
from tests.training.trl_runs import (
    DIFFERENCE,
    assert_trains_on_policy,
    assert_trains_with_tools,
    logged,
    make_trainer,
    serving_a_trainer,
    tool_checkpoint,
    with_a_trained_norm,
)
from tokenshard import ConfigError, EngineError
from tokenshard.driver.startup import model_files
from tokenshard.training.remote import RemoteServer

SLEEP = {"vllm_enable_sleep_mode": True}
LORA = {"peft_config": LoraConfig(r=32, target_modules="all-linear")}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("policy"))


def rollouts_of(trainer):
    rollouts, reward = [], trainer.reward_funcs[0]

    def recording(completion_ids, **others):
        rollouts.extend(map(tuple, completion_ids))
        return reward(**others)

    trainer.reward_funcs[0] = recording
    trainer.train()
    assert max(logged(trainer, DIFFERENCE)) < 1e-4
    return rollouts


def test_the_seed_alone_decides_the_rollouts_in_either_mode(checkpoint, tmp_path):
    first = rollouts_of(make_trainer(checkpoint, None, tmp_path, seed=1))
    with start_engine(checkpoint) as engine, serving_a_trainer(engine) as server:
        assert rollouts_of(make_trainer(checkpoint, server.base_url, tmp_path, seed=1)) == first
    other = rollouts_of(make_trainer(checkpoint, None, tmp_path, seed=2, data_seed=1))
    assert len({*first, *other}) > 40  # of 48


@pytest.mark.parametrize("settings", [{}, SLEEP | LORA], ids=["plain", "lora and sleep"])
def test_the_difference_is_zero_in_bfloat16(checkpoint, tmp_path, settings):
    trainer = make_trainer(
        checkpoint, None, tmp_path, exact=True, bf16=True, engine={"dtype": "bfloat16"}, **settings
    )
    server, asleep = trainer.vllm_generation.vllm_client.server, set()
    trainer.model.get_decoder().layers[0].register_forward_hook(
        lambda *_: asleep.add(server.get("/is_sleeping")["is_sleeping"])
    )
    trainer.train()
    assert logged(trainer, DIFFERENCE) == [0, 0, 0]
    assert min(logged(trainer, "grad_norm")) > 0
    assert asleep == {"vllm_enable_sleep_mode" in settings}
    assert list(server.get("/info")["loras"]) == ["policy"] * ("peft_config" in settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"exact": True, "engine": {"dtype": "bfloat16"}}], ids=["plain", "exact"]
)
def test_a_routers_bias_comes_back_unrounded_after_sleep(tmp_path, settings):
    checkpoint = tiny_latent(tmp_path / "model", moe_intermediate_size=24)
    assert rollouts_of(make_trainer(checkpoint, None, tmp_path, **SLEEP | settings))


def test_a_server_sleeps_too_and_is_left_awake(checkpoint, tmp_path):
    with start_engine(checkpoint) as engine, serving_a_trainer(engine) as server:
        trainer = make_trainer(checkpoint, server.base_url, tmp_path, **SLEEP)
        assert engine.controls.is_sleeping
        assert_trains_on_policy(trainer, server)
        trainer.evaluate(trainer.train_dataset)
        assert not engine.controls.is_sleeping


def test_a_server_that_another_trainer_left_asleep_is_woken(checkpoint, tmp_path):
    with start_engine(checkpoint) as engine, serving_a_trainer(engine) as server:
        make_trainer(checkpoint, server.base_url, tmp_path, **SLEEP)
        assert rollouts_of(make_trainer(checkpoint, server.base_url, tmp_path, max_steps=1))


@pytest.mark.slow
def test_a_drafter_outlasts_sleep(tmp_path):
    checkpoint = tiny_latent(tmp_path / "model", moe_intermediate_size=24)
    engine = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    assert rollouts_of(
        make_trainer(checkpoint, None, tmp_path, engine=engine, max_steps=1, **SLEEP)
    )


def test_an_adapter_whose_base_is_trained_is_merged_or_refused_at_the_start(checkpoint, tmp_path):
    assert rollouts_of(make_trainer(with_a_trained_norm(checkpoint), None, tmp_path, max_steps=2))
    with pytest.raises(ConfigError, match=r"norm\.weight is trained beside the adapter"):
        make_trainer(with_a_trained_norm(checkpoint), None, tmp_path, engine={"dtype": "bfloat16"})


def test_a_server_of_the_same_hub_name_gets_the_base(checkpoint, tmp_path, monkeypatch):
    """The server has another revision of that name."""
    other = tiny_checkpoint(tmp_path / "other", seed=1)
    monkeypatch.setattr(model_files, "locate", lambda *_: (Path(other), False))
    model = oracle(checkpoint)
    model.name_or_path = "owner/model"
    with (
        start_engine("owner/model", enable_lora=True) as engine,
        serving_a_trainer(engine) as server,
    ):
        adapter = {"peft_config": LoraConfig(r=4, target_modules=["q_proj"])}
        assert rollouts_of(make_trainer(model, server.base_url, tmp_path, max_steps=1, **adapter))


def test_tools_work_with_masks_and_sleep(tmp_path):
    assert_trains_with_tools(tool_checkpoint(tmp_path / "model"), None, tmp_path, **SLEEP)


def test_the_engine_is_private_and_ends_with_its_trainer(checkpoint, tmp_path, monkeypatch):
    with socket.socket() as proxy:  # ours, and not listening
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        trainer = make_trainer(checkpoint, None, tmp_path)
        trainer.vllm_generation.sync_weights()
    server = RemoteServer(trainer.vllm_generation.vllm_client.base_url, None)
    with pytest.raises(ConfigError, match="has an API key"):
        server.get("/info")
    del trainer
    gc.collect()
    with pytest.raises(EngineError, match="cannot reach"):
        server.get("/health")


def test_settings_that_cannot_hold_are_named(checkpoint, tmp_path):
    with pytest.raises(ConfigError, match=r"is 2, and must divide .* which is 1"):
        make_trainer(checkpoint, None, tmp_path, vllm_tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="revision='v2' chooses among"):
        make_trainer(checkpoint, None, tmp_path, model_init_kwargs={"revision": "v2"})
    with pytest.raises(ConfigError, match="dtpye"):
        make_trainer(checkpoint, None, tmp_path, engine={"dtpye": "float32"})
    with pytest.raises(ConfigError, match="engine_kwargs are for colocate mode"):
        make_trainer(checkpoint, None, tmp_path, vllm_mode="server")
    with pytest.raises(ConfigError, match="set use_vllm=True"):
        make_trainer(checkpoint, None, tmp_path, exact=True, use_vllm=False)
