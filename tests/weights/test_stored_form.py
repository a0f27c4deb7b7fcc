"""Quantised weights stay small in a running engine, and give the bits of their float32 values."""

import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import edit_weights
from tests.compare import assert_same
from tests.driver.faults import Killer
from tests.mixtures import tiny_mixture
from tests.nvfp4 import NVFP4_MIXTURE, nvfp4_copy, tiny_nvfp4
from tests.ranks import executor_of, threaded_driver
from tests.weights.folders import answer, quantised_products
from tokenshard import WeightUpdateError
from tokenshard.workers import devices
from tokenshard.workers.maintenance import Maintenance

K_PROJ = "model.layers.0.self_attn.k_proj.weight"
PRODUCTS = 3 * 4  # in each layer: qkv, o, and the gate with up and down of experts or an MLP


class Model:
    """A tiny mixture in NVFP4, and the same weights as float32."""

    def __init__(self, folder, seed):
        source = tiny_mixture(folder / "source", seed=seed, **NVFP4_MIXTURE)
        self.quantised, self.floats = str(folder / "nvfp4"), str(folder / "floats")
        self.tensors = nvfp4_copy(source, self.quantised)
        edit_weights(shutil.copytree(source, self.floats), lambda t: t.update(self.tensors))
        with engine(self.floats) as driver:
            self.expected = answer(driver)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("old"), seed=0)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("new"), seed=1)


def engine(model, ranks=1, **settings):
    return threaded_driver(model, tensor_parallel_size=ranks, num_kv_blocks=32, **settings)


@pytest.mark.parametrize("ranks", [1, 3])
def test_any_tp_size_gives_the_bits_of_the_dequantised_model(old, ranks):
    with engine(old.quantised, ranks) as driver:
        assert len(quantised_products(driver)) == PRODUCTS
        assert_same(answer(driver), old.expected)


def test_a_product_holds_little_more_than_the_checkpoint_stores(tmp_path):
    widths = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    model = tiny_nvfp4(tmp_path, **heads, **widths)
    tensors = load_file(f"{model}/model.safetensors")
    stored = sum(tensor.nbytes for name, tensor in tensors.items() if "proj" in name)
    with engine(model) as driver:
        held = sum(product._panels.nbytes for product in quantised_products(driver))
    assert stored < held < 1.02 * stored


def test_fast_numerics_may_cut_a_row_inside_a_group(old):
    """Three ranks cut the experts' 32 inputs at odd places, and attention's at multiples of 8."""
    with engine(old.quantised, 3, numerics="fast") as driver:
        assert 0 < len(quantised_products(driver)) < PRODUCTS
        logits = answer(driver)[0].prompt_logits
    torch.testing.assert_close(logits, old.expected[0].prompt_logits, atol=1e-4, rtol=0)


def test_sleep_and_recovery_bring_the_stored_form_back(old):
    with engine(old.quantised, 2) as driver:
        for level in 1, 2, None:
            if level:
                driver.sleep(level)
                driver.wake_up()
            else:
                Killer(driver).kill()
            assert_same(answer(driver), old.expected)
            assert len(quantised_products(driver)) == PRODUCTS
        assert driver.stats().restarts == 1


def test_a_folder_of_the_same_format_is_written_in_place_and_backed_up_small(old, new):
    with engine(old.quantised, 2) as driver:
        before, executor = quantised_products(driver), executor_of(driver)
        back_up = executor.back_up  # Ray pickles a backup.
        executor.back_up = lambda names: pickle.loads(pickle.dumps(back_up(names)))
        updates, norm = driver.engine.updates, "model.norm.weight"
        updates.begin()
        updates.stage(new.quantised)
        # With a second source, rebuilt ranks cannot just read the folder.
        updates.stage({norm: load_file(f"{new.floats}/model.safetensors")[norm]})
        updates.finish(None)
        assert_same(answer(driver), new.expected)
        assert quantised_products(driver) == before

        Killer(driver).kill()
        assert_same(answer(driver), new.expected)
        assert (driver.stats().restarts, len(quantised_products(driver))) == (1, PRODUCTS)


def test_floats_replace_quantised_weights_if_there_is_room(old, new, monkeypatch):
    with engine(old.quantised, 2) as driver:
        with monkeypatch.context() as patch:
            patch.setattr(devices, "free_bytes", lambda device: 1000)
            with pytest.raises(WeightUpdateError, match=rf"quantised weights, such as {K_PROJ}"):
                driver.update_weights({K_PROJ: new.tensors[K_PROJ]})
            driver.update_weights(old.quantised)

        driver.update_weights({K_PROJ: old.tensors[K_PROJ]})  # which widens q and v with it
        assert len(quantised_products(driver)) == PRODUCTS - 1
        assert_same(answer(driver), old.expected)
        driver.update_weights(new.floats)
        assert quantised_products(driver) == []
        assert_same(answer(driver), new.expected)
        driver.update_weights(old.quantised)
        assert len(quantised_products(driver)) == PRODUCTS
        assert_same(answer(driver), old.expected)


@pytest.mark.parametrize("numerics", ["exact", "fast"])
def test_a_backup_shares_no_memory_with_the_weights(old, new, numerics):
    """Backups are not copies, and weights that were asleep take the staged tensors as new."""
    tensors = load_file(f"{old.floats}/model.safetensors")
    with engine(old.floats, numerics=numerics) as driver:
        expected, killer = answer(driver), Killer(driver)
        driver.sleep(2)
        driver.update_weights(tensors)
        driver.wake_up()
        killer.fatal_methods.append(Maintenance.check_staged)
        with pytest.raises(WeightUpdateError, match="send it again"):
            driver.update_weights(new.floats)
        assert_same(answer(driver), expected)
