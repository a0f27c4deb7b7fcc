"""A KV cache that rounds, as a checkpoint or `kv_cache_dtype` asks."""

import shutil
import tempfile

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.kv_caches import COMPRESSED, FP8, MODELOPT, with_cache_scales
from tests.latents import MTP, TWO_LAYERS, split, tiny_latent
from tests.mixtures import oracle
from tests.ranks import executor_of, run, threaded_driver
from tests.updates import SOURCES, assert_serves, tensors_of
from tokenshard import ConfigError, WeightUpdateError
from tokenshard.api.errors import WorkerError

IDS = [(7 * i * i + 3 * i) % 277 + 2 for i in range(40)]
PARAMS = {"return_prompt_logits": True, "max_tokens": 1}
LAYER = "model.layers.1.self_attn"


@pytest.fixture
def copy(checkpoint, tmp_path):
    """Makes a copy of the tiny Llama with these arguments of `with_cache_scales`."""

    def make(*args, **kwargs):
        folder = shutil.copytree(checkpoint, tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True)
        return with_cache_scales(folder, *args, **kwargs)

    return make


def logits(folder, **settings):
    return run(folder, [IDS], PARAMS, num_kv_blocks=8, **settings)[0].prompt_logits


def declaring(**scheme):
    return COMPRESSED | {"kv_cache_scheme": FP8 | scheme}


@pytest.mark.parametrize(
    ("family", "scheme", "shape"),
    [
        ("llama", {"strategy": "tensor"}, (1,)),
        ("llama", {"strategy": "attn_head"}, (3, 1, 1)),
        ("llama", {"strategy": "token", "dynamic": True}, None),
        ("deepseek_v3", {"strategy": "tensor"}, (1,)),
    ],
    ids=["tensor", "head", "token", "latent"],
)
@torch.no_grad()
def test_logits_are_those_of_compressed_tensors_on_any_ranks(family, scheme, shape, tmp_path):
    is_latent = family == "deepseek_v3"
    folder = (
        tiny_latent(tmp_path, family, num_hidden_layers=2)
        if is_latent
        else tiny_checkpoint(tmp_path)
    )
    model = oracle(folder)
    plain = model(torch.tensor([IDS])).logits[0, :-1].numpy()
    with_cache_scales(folder, declaring(**scheme), ("k_scale", "v_scale") if shape else (), shape)
    config = QuantizationConfig(config_groups={}, kv_cache_scheme=FP8 | scheme)
    apply_quantization_config(model, config)
    scales = {name: t for name, t in tensors_of(folder).items() if name.endswith("_scale")}
    if is_latent:  # The library would give the rotary part the value's scale.
        scales = {name: scales[name.replace("v_scale", "k_scale")] for name in scales}
    model.load_state_dict(scales, strict=False)
    expected = model(torch.tensor([IDS])).logits[0, :-1].numpy()

    # A difference in a last bit may round to another code, so a few rows may differ more.
    got = logits(folder)
    assert np.median(abs(got - expected)) < 1e-5 and np.median(abs(plain - expected)) > 1e-2
    ranks = split(4, 4) if is_latent else {"tensor_parallel_size": 2}
    assert_same(logits(folder, **ranks, block_size=32, max_num_batched_tokens=7), got)
    np.testing.assert_allclose(logits(folder, kv_cache_dtype="unquantized"), plain, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "names", "shape"),
    [
        (MODELOPT, ("k_proj.k_scale", "v_proj.v_scale"), ()),
        (
            {"quant_method": "modelopt", "kv_cache_scheme": FP8},
            ("attn.k_scale", "attn.v_scale"),
            (),
        ),
        (COMPRESSED, ("k_proj.output_scale", "v_proj.output_scale"), (1,)),
        (None, ("k_scale", "v_scale"), (1, 1)),
    ],
)
def test_scales_are_found_in_each_spelling(copy, config, names, shape):
    settings = {} if config else {"kv_cache_dtype": "fp8_e4m3"}
    assert_same(logits(copy(config, names, shape), **settings), logits(copy()))


def with_scales_of(folder, value):
    return edit_weights(folder, lambda t: [t[n].fill_(value) for n in t if n.endswith("_scale")])


def test_one_scale_may_serve_keys_and_values_and_modelopt_leaves_out_scales_of_one(copy):
    expected = logits(with_scales_of(copy(), 1))
    shared = copy({"quant_method": "fp8", "kv_cache_scheme": "static"}, ("kv_scale",))
    assert_same(logits(with_scales_of(shared, 1)), expected)
    assert_same(logits(copy(MODELOPT, ())), expected)


def test_modelopts_latents_have_the_keys_scale_and_an_mtp_layer_needs_none(tmp_path):
    def give_values_the_keys_scale(tensors):
        for name in [name for name in tensors if name.endswith("k_scale")]:
            tensors[name.replace("k_scale", "v_scale")] = tensors[name].clone()

    folder = with_cache_scales(tiny_latent(tmp_path, **TWO_LAYERS), MODELOPT)
    got = logits(folder, speculative_config=MTP)
    edit_weights(folder, lambda t: [t.pop(f"model.layers.2.self_attn.{n}_scale") for n in "kv"])
    edit_weights(with_cache_scales(folder, COMPRESSED, ()), give_values_the_keys_scale)
    assert_same(logits(folder, speculative_config=MTP), got)


@pytest.mark.parametrize(
    ("config", "names", "named"),
    [
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4"}, ("k_scale", "v_scale"), "is NVFP4"),
        (declaring(type="int"), ("k_scale", "v_scale"), "'type': 'int'"),
        (declaring(symmetric=False), ("k_scale", "v_scale"), "'symmetric': False"),
        (declaring(dynamic=True, strategy="group", group_size=4), (), "'strategy': 'group'"),
        (MODELOPT, ("k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias"), r"k_proj\.k_bias"),
    ],
)
def test_another_kind_of_cache_is_refused_unless_the_setting_replaces_it(
    copy, checkpoint, config, names, named
):
    folder = copy(config, names)
    with pytest.raises(ConfigError, match=f"{named}.*set kv_cache_dtype to unquantized"):
        logits(folder)
    for dtype in "unquantized", "fp8":
        assert_same(logits(folder, kv_cache_dtype=dtype), logits(checkpoint, kv_cache_dtype=dtype))


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (None, "has no tensor .*v_scale"),
        (torch.zeros(1), "v_scale holds a scale that is not positive"),
        (torch.full((1,), torch.inf), "v_scale holds a scale that is not positive and finite"),
        (torch.ones(2), r"v_scale has shape \[2\], but the layer caches 3 KV heads"),
    ],
)
def test_a_bad_scale_is_refused_by_name(copy, scale, message):
    def spoil(tensors):
        del tensors[f"{LAYER}.v_scale"]
        tensors |= {} if scale is None else {f"{LAYER}.v_scale": scale}

    with pytest.raises(ConfigError, match=message):
        logits(edit_weights(copy(), spoil))


def test_each_dtype_rounds_more_than_the_one_before(checkpoint):
    exact = logits(checkpoint)
    assert_same(logits(checkpoint, kv_cache_dtype="float32"), exact)
    errors = [
        abs(logits(checkpoint, kv_cache_dtype=dtype) - exact).mean()
        for dtype in ("float16", "bfloat16", "fp8")
    ]
    assert 0 < errors[0] < errors[1] / 4 < errors[2] / 16 < 0.05


def test_twice_as_many_tokens_fit_as_in_16_bits(tmp_path):
    def block_bytes(**settings):
        with threaded_driver(folder, num_kv_blocks=8, **settings) as driver:
            return executor_of(driver)._workers[0]._states.bytes_for(1)

    folder = tiny_checkpoint(tmp_path, head_dim=128, num_hidden_layers=1)
    wide = block_bytes(kv_cache_dtype="float16")
    assert block_bytes(kv_cache_dtype="fp8") == wide / 256 * (128 + 4)
    with_cache_scales(folder)
    assert block_bytes() == wide / 2


@pytest.mark.parametrize("source", ["folder", "dict"])
def test_an_update_brings_new_scales_and_sleep_keeps_them(copy, source):
    first, second = copy(), copy(MODELOPT, ("k_proj.k_scale", "v_proj.v_scale"), (), seed=1)
    with threaded_driver(first, tensor_parallel_size=2, num_kv_blocks=16) as driver:
        assert_serves(driver, first)
        driver.update_weights(SOURCES[source](second, 2))
        assert_serves(driver, second)
        driver.sleep(level=1)
        driver.wake_up()
        assert_serves(driver, second)
        driver.sleep(level=2)
        driver.wake_up(["weights"])
        driver.update_weights(SOURCES[source](first, 2))
        driver.wake_up()
        assert_serves(driver, first)


def test_rebuilt_ranks_have_the_scales_of_the_last_update(copy):
    def fail(plan):
        if failures:
            raise failures.pop()

    second, failures = copy(seed=1), []
    scales = {name: t for name, t in tensors_of(second).items() if name.endswith("_scale")}
    with threaded_driver(copy(), fail, tensor_parallel_size=2, num_kv_blocks=16) as driver:
        driver.update_weights(scales)
        failures.append(WorkerError("rank 1 died"))
        assert_serves(driver, second)
        assert driver.stats().restarts == 1


def test_an_update_keeps_the_scales_that_it_lacks_and_cannot_change_the_scheme(copy, checkpoint):
    folder = copy()
    with threaded_driver(folder, num_kv_blocks=16) as driver:
        with pytest.raises(WeightUpdateError, match="k_scale holds a scale that is not positive"):
            driver.update_weights({f"{LAYER}.k_scale": torch.tensor(-1.0)})
        with pytest.raises(WeightUpdateError, match="is unquantized, but the engine's is fp8"):
            driver.update_weights(checkpoint)
        driver.update_weights(tensors_of(checkpoint))
        assert_serves(driver, folder)
    with threaded_driver(folder, num_kv_blocks=16, load_format="dummy") as driver:
        driver.update_weights(folder)
        assert_serves(driver, folder)
    with (
        threaded_driver(copy(MODELOPT, ()), num_kv_blocks=16) as driver,
        pytest.raises(WeightUpdateError, match=r"has no tensor .*k_scale"),
    ):
        driver.update_weights({f"{LAYER}.k_scale": torch.tensor(0.5)})
