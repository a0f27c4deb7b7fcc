"""Real TRL with `exact=True`, and with adapters, against real servers on loopback."""

import contextlib

import pytest
import torch
from peft import LoraConfig

from examples import exact_training
from tests.checkpoints import oracle
from tests.mixtures import tiny_mixture
from tests.server.harness import start_engine
from tests.training.trl_runs import DIFFERENCE, ascii_share, logged, make_trainer, serving_a_trainer
from tokenshard import ConfigError

LORA = {"r": 4, "target_modules": "all-linear"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It has ids that its tokenizer lacks, and experts of a width that transformers can group."""
    return tiny_mixture(tmp_path_factory.mktemp("policy"), "qwen3_moe", moe_intermediate_size=24)


@contextlib.contextmanager
def server_of(checkpoint, **settings):
    with start_engine(checkpoint, **settings) as engine, serving_a_trainer(engine) as server:
        yield server


def versions(server):
    models = server.get("/v1/models").json()["data"]
    return server.get("/weight_info").json()["weight_version"], [m["id"] for m in models[1:]]


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.1, "router_aux_loss_coef": 0.01, "entropy_coef": 0.01},
        {"top_p": 1.0, "top_k": 0},
        {"top_p": 1.0, "top_k": 0, "generation_kwargs": {"min_tokens": 2, "logit_bias": {7: 3.0}}},
        {"peft_config": LoraConfig(**LORA), "beta": 0.1},
    ],
    ids=["masks", "no masks", "constraints", "lora"],
)
def test_the_difference_is_zero_at_every_step_in_bfloat16(checkpoint, tmp_path, settings):
    is_peft = "peft_config" in settings
    with server_of(checkpoint, dtype="bfloat16", enable_lora=is_peft) as server:
        trainer = make_trainer(
            checkpoint, server.base_url, tmp_path, exact=True, bf16=True, **settings
        )
        trainer.train()
        assert versions(server) == (("default", ["policy"]) if is_peft else ("step 3", []))
    assert logged(trainer, DIFFERENCE) == [0, 0, 0]
    assert min(logged(trainer, "grad_norm")) > 0
    if "beta" in settings:  # The reference has the engine's bits too.
        first, *later = logged(trainer, "kl")
        assert first == 0 < min(later)


def test_a_penalty_passes_the_first_check(checkpoint, tmp_path):
    """TRL takes one only without its correction, and then asks for no masks and logs no gap."""
    settings = {"repetition_penalty": 1.3, "vllm_importance_sampling_correction": False}
    with server_of(checkpoint) as server:
        trainer = make_trainer(checkpoint, server.base_url, tmp_path, exact=True, **settings)
        assert trainer.train().global_step == 3


def test_the_entropy_and_the_balancing_loss_are_trls_own(checkpoint, tmp_path):
    ids = torch.arange(5, 29).view(2, 12)
    real = torch.arange(12) >= torch.tensor([[0], [3]])
    with server_of(checkpoint) as server:
        trainers = [
            make_trainer(checkpoint, server.base_url, tmp_path, exact=e) for e in (True, False)
        ]
    ours, theirs = (
        trainer._get_per_token_logps_and_entropies(trainer.model, ids, real, 6, None, True, True)
        for trainer in trainers
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_first_pass_that_differs_stops_the_run(checkpoint, tmp_path):
    with server_of(checkpoint, hf_overrides={"rms_norm_eps": 1e-4}) as server:
        trainer = make_trainer(checkpoint, server.base_url, tmp_path, exact=True)
        with pytest.raises(
            ConfigError, match=r"\d+ of the first \d+ logprobs differ.*hf_overrides"
        ):
            trainer.train()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"numerics": "fast"}, "computes in fast float32"),
        ({"kv_cache_dtype": "fp8"}, "rounds its KV cache"),
        ({"quantization": "int8"}, "quantises its weights"),
    ],
)
def test_a_server_of_other_arithmetic_is_refused(checkpoint, tmp_path, settings, cause):
    with server_of(checkpoint, **settings) as server, pytest.raises(ConfigError, match=cause):
        make_trainer(checkpoint, server.base_url, tmp_path, exact=True)


def test_an_adapter_is_never_merged_into_16_bits(checkpoint, tmp_path):
    with server_of(checkpoint, dtype="bfloat16") as server:
        with pytest.raises(ConfigError, match="--enable-lora --max-lora-rank 4"):
            make_trainer(checkpoint, server.base_url, tmp_path, peft_config=LoraConfig(**LORA))
        dora = LoraConfig(r=4, target_modules=["q_proj"], use_dora=True)
        with pytest.raises(ConfigError, match="use_dora"):
            make_trainer(checkpoint, server.base_url, tmp_path, peft_config=dora)


def test_a_server_without_the_base_gets_it_once_and_unmerged(checkpoint, tmp_path):
    config = LoraConfig(**LORA, init_lora_weights=False)  # A merged adapter would count twice.
    with server_of(checkpoint, enable_lora=True, load_format="dummy") as server:
        trainer = make_trainer(checkpoint, server.base_url, tmp_path, peft_config=config, top_k=9)
        trainer.train()
        assert versions(server) == ("step 0", ["policy"])
    assert max(logged(trainer, DIFFERENCE)) < 1e-4
    frozen = trainer.model.unload().state_dict()
    torch.testing.assert_close(frozen, oracle(checkpoint).state_dict(), rtol=0, atol=0)


def test_the_example_has_no_difference_where_transformers_has(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(exact_training, "without_e", lambda text: ascii_share([text])[0])
    history = exact_training.train(checkpoint, steps=2, rate=1e-3)
    assert all(row["exact"] == 0 < row["transformers"] for row in history)
    exact_training.plot(history, str(tmp_path / "plot.png"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
