"""SkyRL's sender without SkyRL. tests/clients has its real worker and client."""

from types import SimpleNamespace

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.ranks import run
from tests.server.harness import GENERATE, serving, start_engine
from tests.updates import PROMPT, tensors_of
from tokenshard import ConfigError, WeightUpdateError
from tokenshard.training.skyrl import TrainerEngine

CONFIG = {"weight_sync_backend": "nccl", "model_dtype": "float32"}
CONFIG |= {"fp8_weight_sync_mode": None, "speculative_config": None}


def trainer_engine(tensors, urls, rank=0, colocate_all=False, **config):
    """Also returns the iterator that the engine must exhaust."""
    remaining = iter(tensors.items())
    metadata = [SimpleNamespace(name=n, dtype=t.dtype, shape=t.shape) for n, t in tensors.items()]
    source = SimpleNamespace(metadata=metadata, iter_full=lambda: remaining)
    return remaining, TrainerEngine(
        ie_cfg=SimpleNamespace(**CONFIG | config),
        colocate_all=colocate_all,
        rank=rank,
        source_factory=lambda dtype, backend: source,
        server_urls=urls,
    )


def test_one_rank_sends_to_every_server_and_all_ranks_gather(checkpoint, tmp_path):
    tensors, params = tensors_of(tiny_checkpoint(tmp_path, seed=1)), {"seed": 1, "max_tokens": 8}
    with (
        start_engine(checkpoint) as first,
        start_engine(checkpoint) as second,
        serving(first, enable_admin_routes=True) as one,
        serving(second, enable_admin_routes=True) as other,
    ):
        urls = [one.server.url, other.server.url]
        for rank in 0, 1:
            remaining, engine = trainer_engine(tensors, urls, rank)
            engine.send_weights()
            assert not list(remaining)
        (expected,) = run(str(tmp_path), [PROMPT], params)[0].outputs
        for client in one, other:
            reply = client.ok(GENERATE, {"token_ids": PROMPT, "sampling_params": params})
            assert reply["choices"][0]["token_ids"] == expected.token_ids
            assert client.get("/weight_info").json() == {"weight_version": "1"}

        remaining, engine = trainer_engine(tensors, urls[:1] * 2)
        with pytest.raises(WeightUpdateError, match="named twice"):
            engine.send_weights()
        assert not list(remaining)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("colocate_all", True),
        ("weight_sync_backend", "delta"),
        ("fp8_weight_sync_mode", "blockwise"),
        ("speculative_config", {"method": "mtp"}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        trainer_engine({}, [], **{name: value})
