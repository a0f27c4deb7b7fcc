"""What holds for every row of the table of families."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.capture.commands import TEXT, capture, kld
from tests.checkpoints import edit_config
from tests.compare import assert_same
from tests.families import TABLE
from tests.gathered_blocks import reading_blocks
from tests.kv_caches import MODELOPT
from tests.ranks import PLAINEST, executor_of, run, threaded_driver
from tests.workers.oracle import EVERYTHING, PROMPT
from tokenshard import InvalidRequestError
from tokenshard.capture.logits import Replay
from tokenshard.capture.reader import Capture
from tokenshard.driver.startup.settings import prepare
from tokenshard.models import FAMILIES, model_names
from tokenshard.protocol.kv_cache import Scaling
from tokenshard.training import follow_routes

PARAMS = replace(EVERYTHING, max_tokens=5)
BATCH = [PROMPT[:9], PROMPT, PROMPT[45:]]


def usual(tiny_model):
    has_experts = tiny_model.spec.routing is not None
    return {"num_kv_blocks": 64, "max_num_seqs": 4, "enable_return_routed_experts": has_experts}


def speculation(tiny_model):
    method = "mtp" if tiny_model.row.has_mtp else "ngram"
    return {"speculative_config": {"method": method, "num_speculative_tokens": 2}}


@pytest.fixture(scope="module")
def reference(tiny_model):
    return tiny_model.oracle().requires_grad_(False)


@pytest.fixture(scope="module")
def alone(tiny_model):
    """The prompt's result on the plainest engine."""
    settings = usual(tiny_model) | PLAINEST | {"enforce_eager": True}
    return run(tiny_model.folder, [PROMPT], PARAMS, **settings)[0]


@pytest.fixture(scope="module")
def split(tiny_model):
    """An engine that has little in common with the plainest."""
    settings = usual(tiny_model) | speculation(tiny_model) | {"max_num_batched_tokens": 33}
    with threaded_driver(tiny_model.folder, tensor_parallel_size=3, **settings) as driver:
        yield driver


def assert_close(result, reference):
    choice = result.outputs[0]
    expected = reference(torch.tensor([result.prompt_token_ids + choice.token_ids[:-1]])).logits[0]
    ours = torch.from_numpy(np.concatenate([result.prompt_logits, choice.sample_logits]))
    np.testing.assert_allclose(ours.log_softmax(1), expected.log_softmax(1), atol=2e-4, rtol=0)


def test_every_family_has_a_row():
    # A wrapper's row also stands for its decoder, which is all that transformers may save again.
    assert {name.removesuffix("_text") for name in FAMILIES} <= {r.family for r in TABLE.values()}


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[1] / "docs/models.md").read_text()
    assert not [name for name in FAMILIES if f"`{name.removesuffix('_text')}`" not in manual]


def test_logprobs_are_those_of_transformers(alone, reference):
    assert_close(alone, reference)


def test_the_bits_are_the_same_in_a_batch_in_chunks_on_three_ranks_and_from_the_cache(split, alone):
    assert_same(split.generate(BATCH, PARAMS)[1], alone)
    (cached,) = split.generate(
        [PROMPT], replace(PARAMS, prompt_logprobs=None, return_prompt_logits=False)
    )
    assert cached.num_cached_tokens == 64
    assert_same(cached.outputs, alone.outputs)


def test_transformers_follows_the_routes(tiny_model, alone, reference):
    if not tiny_model.spec.routing:
        assert alone.outputs[0].routed_experts is None
        return
    routes, ids = alone.outputs[0].routed_experts[: len(PROMPT)], torch.tensor([PROMPT])
    own = reference(ids).logits
    with follow_routes(reference, routes):
        torch.testing.assert_close(reference(ids).logits, own, atol=2e-4, rtol=0)
    with follow_routes(reference, np.roll(routes, 1, axis=0)):
        assert not torch.allclose(reference(ids).logits, own, atol=2e-3, rtol=0)


def test_images_are_refused_by_name(split):
    part = {"type": "image_url", "image_url": {"url": "data:,"}}
    for prompt, name in [
        ([{"role": "user", "content": [part]}], "image_url"),
        ({"prompt": "What is this?", "multi_modal_data": {"image": "a cat"}}, "multi_modal_data"),
    ]:
        with pytest.raises(InvalidRequestError, match=name):
            split.generate(prompt, PARAMS)


@pytest.mark.parametrize("names", ["in memory", "on disk"])
def test_an_update_reaches_every_weight(tiny_model, split, alone, reference, names):
    files = Path(tiny_model.folder).glob("*.safetensors")
    on_disk = {name: tensor for file in files for name, tensor in load_file(file).items()}
    split.sleep(2)  # The engine now holds no weights, and refuses an update that lacks one.
    split.update_weights(on_disk if names == "on disk" else reference.state_dict(), "default")
    split.wake_up()
    (result,) = split.generate([PROMPT[:20]], replace(PARAMS, max_tokens=1))
    assert_same(result.prompt_logits, alone.prompt_logits[:19])


def test_each_slice_of_a_rank_is_a_view_of_transformers_tensors(tiny_model, split, reference):
    tensors = reference.state_dict()
    mapper, shapes = model_names(tiny_model.spec), {n: t.shape for n, t in tensors.items()}
    for parameter in executor_of(split)._workers[1]._weights._parameters:
        places = mapper.locate(parameter.parts, shapes)
        views = [places[part].of(tensors[places[part].name]) for part in parameter.parts]
        assert torch.equal(torch.cat(views), parameter.read().float()), parameter.parts[0].name


@pytest.fixture
def calibrated(tiny_model, tmp_path):
    """A copy with the scales of an FP8 KV cache where ModelOpt puts them."""
    mapper, tensors = model_names(tiny_model.spec), {}
    folder = shutil.copytree(tiny_model.folder, tmp_path / "model")
    for file in folder.glob("*.safetensors*"):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    for name in list(tensors):
        if re.search(r"\.(o_proj|attn\.c_proj)\.weight$", mapper(name) or ""):
            layer = name.rsplit(".", 2)[0]
            tensors |= {f"{layer}.{x}_proj.{x}_scale": torch.tensor(0.03) for x in "kv"}
    save_file(tensors, folder / "model.safetensors")
    return edit_config(folder, quantization_config=MODELOPT)


def test_the_scales_of_a_kv_cache_are_found(calibrated):
    assert prepare({"model": calibrated}).setup.kv_cache.scaling is Scaling.STORED


@pytest.mark.slow
def test_an_fp8_kv_cache_has_the_same_bits_on_two_ranks_with_drafts(tiny_model, calibrated, alone):
    (plain,) = run(calibrated, [PROMPT], PARAMS, **usual(tiny_model) | PLAINEST)
    assert not np.allclose(plain.prompt_logits, alone.prompt_logits, atol=1e-4)
    settings = usual(tiny_model) | speculation(tiny_model) | {"tensor_parallel_size": 2}
    assert_same(run(calibrated, BATCH, PARAMS, **settings)[1], plain)


@pytest.fixture(scope="module")
def captured(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    (text := folder / "text.txt").write_text(TEXT[:80], encoding="utf-8")
    made = capture(tiny_model.folder, text, folder / "capture")
    assert made.status == 0, made.err
    return folder / "capture"


def test_a_capture_stands_for_the_logits_of_transformers(captured, reference):
    stored = Capture(captured)
    (window,) = stored
    ((_, logits),) = Replay(stored, stored.manifest.model.vocab_size)(window)
    expected = reference(torch.tensor([window.token_ids[:-1].tolist()])).logits[0]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_a_model_on_two_ranks_has_no_kl_from_its_capture(tiny_model, captured):
    report = kld(tiny_model.folder, "--reference", captured, "--tensor-parallel-size=2")
    assert (report["max_kld"], report["same_top_token"]) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "chunk"), [(1, 1), (2, 7)])
def test_the_bits_are_the_same_in_small_chunks(tiny_model, alone, ranks, chunk):
    settings = usual(tiny_model) | {"tensor_parallel_size": ranks, "max_num_batched_tokens": chunk}
    assert_same(run(tiny_model.folder, BATCH, PARAMS, **settings)[1], alone)


@pytest.mark.slow
def test_the_bits_are_the_same_if_gathers_stay_in_blocks_as_on_cuda(tiny_model, alone, monkeypatch):
    monkeypatch.setattr("tokenshard.workers.worker.kernels_for", lambda *_: reading_blocks())
    settings = usual(tiny_model) | {"tensor_parallel_size": 3, "enforce_eager": True}
    assert_same(run(tiny_model.folder, [PROMPT], PARAMS, **settings), [alone])


@pytest.mark.slow
def test_fast_numerics_are_as_close_to_transformers(tiny_model, reference):
    settings = usual(tiny_model) | {"numerics": "fast", "tensor_parallel_size": 2}
    assert_close(*run(tiny_model.folder, [PROMPT], PARAMS, **settings), reference)


@pytest.mark.slow
@pytest.mark.parametrize("as_published", [True, False])
def test_a_model_that_transformers_saves_again_is_the_same(
    tiny_model, alone, reference, tmp_path, as_published
):
    """It may leave the wrapper out, stack the experts, or rename a tensor by mistake."""
    reference.save_pretrained(tmp_path, save_original_format=as_published)
    settings = usual(tiny_model) | {"tokenizer": tiny_model.folder, "enforce_eager": True}
    assert_same(run(str(tmp_path), [PROMPT], PARAMS, **settings), [alone])
