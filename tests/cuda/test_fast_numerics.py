"""Fast numerics on uneven shards. tests/gpu/test_groups.py runs them over gloo and NCCL."""

import pytest
import torch
from safetensors.torch import load_file

from tests import ranks
from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.gpu import workload
from tests.ranks import threaded_driver
from tokenshard import ConfigError

VARIANTS = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
ROW_SPLIT = "model.layers.1.mlp.down_proj.weight"


def exact_logits(model):
    with threaded_driver(model) as driver:
        return workload.logits(driver)


@pytest.mark.parametrize("size", [1, 4])
def test_they_stay_close_to_exact_through_sleep_and_a_partial_update(tmp_path, size):
    model = tiny_checkpoint(tmp_path, dtype=torch.bfloat16, **VARIANTS)
    with threaded_driver(model, numerics="fast", tensor_parallel_size=size) as driver:
        workload.assert_close(workload.logits(driver), exact_logits(model), "float32")
        edit_weights(model, lambda tensors: tensors[ROW_SPLIT].neg_())
        driver.sleep(1)
        driver.wake_up()
        driver.update_weights({ROW_SPLIT: load_file(f"{model}/model.safetensors")[ROW_SPLIT]})
        workload.assert_close(workload.logits(driver), exact_logits(model), "float32")


def test_they_alone_allow_mixed_devices_and_only_with_sharded_sampling(checkpoint, monkeypatch):
    info = ranks.WorkerInfo
    monkeypatch.setattr(ranks, "WorkerInfo", lambda **w: info(**w | {"platform": f"p{w['rank']}"}))

    def start(**settings):
        return threaded_driver(checkpoint, tensor_parallel_size=2, **settings)

    with start(numerics="fast") as driver:
        assert [worker.platform for worker in driver.workers] == ["p0", "p1"]
    with pytest.raises(ConfigError, match=r"exact numerics need one kind of device.* p0, p1"):
        start()
    with pytest.raises(ConfigError, match="unsharded sampling needs one kind of device"):
        start(numerics="fast", enable_batch_sharded_sampling=False)
