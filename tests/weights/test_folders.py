"""A folder gives its current weights, or an error that says what is wrong with it."""

import base64
import codecs
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import edit_config, tiny_checkpoint, with_only_tekken
from tests.compare import assert_same
from tests.latents import tiny_latent
from tests.ranks import threaded_driver
from tests.updates import tensors_of
from tests.weights.folders import answer
from tokenshard import ConfigError, WeightUpdateError
from tokenshard.driver.startup.model_files import ModelFiles
from tokenshard.weights.checkpoint import open_checkpoint

NORM = "model.norm.weight"
INDEX = "model.safetensors.index.json"


def norm_of(folder):
    with open_checkpoint(str(folder), None) as checkpoint:
        return checkpoint.read(NORM, (72,), (slice(None),))


def test_new_shards_beside_an_old_single_file_are_refused_with_both_named(folder):
    tiny_checkpoint(folder, seed=1, shard="200KB")
    both = r"two different sets.*model\.safetensors, and the shards model-00001-of"
    with pytest.raises(ConfigError, match=both):
        norm_of(folder)
    (folder / INDEX).unlink()  # as after a save that was cut short
    with pytest.raises(ConfigError, match=both):
        norm_of(folder)


def test_loaded_weights_are_no_views_of_their_file(folder):
    path = folder / "model.safetensors"
    with threaded_driver(str(folder)) as driver:
        expected, norm = answer(driver), norm_of(folder)
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        assert_same(answer(driver), expected)
        assert norm.any()


def test_two_sets_with_the_same_weights_load(folder, tensors):
    tiny_checkpoint(folder, shard="200KB")
    assert torch.equal(norm_of(folder), tensors[NORM])


def test_an_index_whose_shards_are_gone_is_passed_over(tmp_path, tensors):
    tiny_checkpoint(tmp_path, seed=1, shard="200KB")
    index = (tmp_path / INDEX).read_bytes()
    tiny_checkpoint(tmp_path)
    (tmp_path / INDEX).write_bytes(index)
    assert torch.equal(norm_of(tmp_path), tensors[NORM])


def test_the_index_decides_between_shards_of_two_saves(tmp_path, tensors):
    tiny_checkpoint(tmp_path, shard="200KB")
    save_file({NORM: torch.ones(72)}, tmp_path / "model-00001-of-00009.safetensors")
    assert torch.equal(norm_of(tmp_path), tensors[NORM])


def test_an_index_may_list_the_single_file_among_others(folder, tensors):
    save_file({NORM: tensors.pop(NORM) + 1}, folder / "norm.safetensors")
    save_file(tensors, folder / "model.safetensors")
    files = dict.fromkeys(tensors, "model.safetensors") | {NORM: "norm.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    assert norm_of(folder).mean() > 1.5


def test_the_config_may_name_the_weights(folder, tensors):
    save_file(tensors | {NORM: torch.ones(72)}, folder / "trained.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "trained.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(norm_of(folder), torch.ones(72))


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model-00001-of-00001.safetensors"])
def test_weights_under_other_names_are_pointed_out(folder, name):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(ConfigError, match=f"only safetensors are read.*Load {name}"):
        norm_of(folder)


def test_an_adapter_beside_the_weights_is_refused(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"adapter_config\.json.*merge_and_unload"):
        norm_of(folder)


def test_an_adapter_folder_is_refused_as_a_model_and_as_an_update(checkpoint, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file({"q_proj.lora_A.weight": torch.ones(2, 72)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ConfigError, match="holds a PEFT adapter"):
        threaded_driver(str(tmp_path))
    refusal = pytest.raises(WeightUpdateError, match="holds a PEFT adapter")
    with threaded_driver(checkpoint) as driver, refusal:
        driver.update_weights(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model-00001-of-00009.safetensors"])
def test_newer_weights_that_are_never_read_are_refused_unless_they_are_the_same(name, tmp_path):
    same = tensors_of(tiny_checkpoint(tmp_path / "whole", dtype=torch.bfloat16))
    folder = tiny_checkpoint(tmp_path / "sharded", dtype=torch.bfloat16, shard="100KB")
    path = tmp_path / "sharded" / name

    def save_later(tensors):
        (torch.save if name.endswith(".bin") else save_file)(tensors, path)
        os.utime(path, (path.stat().st_mtime + 1,) * 2)

    save_later(same)
    with threaded_driver(folder) as driver:
        assert driver.update_weights(folder) == "1"
        save_later(same | {NORM: same[NORM] + 1})
        with pytest.raises(WeightUpdateError, match=f"from model-00001.*newer {name}"):
            driver.update_weights(folder)
        with pytest.raises(ConfigError, match=f"from model-00001.*newer {name}"):
            threaded_driver(folder)
        path.write_bytes(b"torn")
        with pytest.raises(ConfigError, match=f"newer {name}"):
            threaded_driver(folder)
        os.utime(path, (0, 0))
        assert driver.update_weights(folder) == "2"


def test_files_may_start_with_a_byte_order_mark(tmp_path):
    def chat():
        tokenizer = ModelFiles(str(tmp_path)).load_tokenizer(None)
        text = tokenizer.render_chat([{"role": "user", "content": "the tea"}])
        return tokenizer.encode(text, True), norm_of(tmp_path).tolist()

    tiny_checkpoint(tmp_path, shard="200KB")
    expected = chat()
    for path in *tmp_path.glob("*.json"), tmp_path / "chat_template.jinja":
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert chat() == expected


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    model = with_only_tekken(tiny_checkpoint(tmp_path, "mistral"))
    tokenizer = ModelFiles(model).load_tokenizer(None)
    assert tokenizer.encode("the", False) == [3 + 256, 3 + ord("e")]


@pytest.mark.parametrize("classes", [{"AutoTokenizer": ["mine.Mine", None]}, ["mine.Mine", None]])
def test_a_tokenizer_with_code_of_its_own_is_refused_unless_another_is_given(
    folder, checkpoint, classes
):
    files = ModelFiles(edit_config(folder, "tokenizer_config.json", auto_map=classes))
    with pytest.raises(ConfigError, match=r"code of its own.*mine\.Mine"):
        files.load_tokenizer(None)
    assert files.load_tokenizer(checkpoint).encode("the", False)


def with_kimis_tokenizer(folder, module="tokenization_kimi"):
    pieces = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b"aB", b"34", b"xyz"]
    pieces += [b"a" + "月".encode()[:1], b"12"]
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    Path(folder, "tiktoken.model").write_text("".join(lines))
    Path(folder, "tokenizer.json").unlink()
    named = {264: "[BOS]", 265: "[EOS]", 267: "<|im_end|>", 270: "<think>", 519: "[PAD]"}
    settings = {
        "added_tokens_decoder": {
            id_: {"content": text, "special": text != "<think>"} for id_, text in named.items()
        },
        "additional_special_tokens": ["<|im_end|>"],
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "pad")},
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("model_type", "module"),
    [
        ("kimi_k2", "tokenization_kimi"),
        ("deepseek_v3", "moonshotai/Moonlight-16B-A3B--tokenization_moonshot"),
    ],
)
def test_kimis_tokenizer_gives_the_ids_of_tiktoken(tmp_path, model_type, module):
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    model = edit_config(tiny_latent(tmp_path, "deepseek_v3"), model_type=model_type, auto_map=code)
    tokenizer = ModelFiles(with_kimis_tokenizer(model, module)).load_tokenizer(None)
    for text, ids in {
        "abcd": [258, *b"d"],  # The pair of the lower rank is joined first.
        "xyz": [261],  # A whole word needs no pairs that lead to it.
        "aB a月": [*"aB a月".encode()],  # A word ends before a capital, and before Chinese.
        "1234": [263, *b"34"],  # Digits come in threes.
        "<think>a<|im_end|>[PAD]": [270, *b"a", 267, 519],
    }.items():
        assert (tokenizer.encode(text, True), tokenizer.decode(ids)) == (ids, text)
    assert tokenizer.decode([264, 270, 267], skip_special_tokens=True) == "<think>"
    assert tokenizer.eos_token_ids == [265] and not tokenizer.missing_ids(520)
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "<s>user: Hi</s>"


def test_kimis_tokenizer_is_refused_if_its_ranks_are_cut_short_or_missing(folder):
    files, ranks = ModelFiles(with_kimis_tokenizer(folder)), Path(folder, "tiktoken.model")
    ranks.write_text("".join(ranks.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(ConfigError, match="do not follow the 263 ranks"):
        files.load_tokenizer(None)
    ranks.unlink()
    with pytest.raises(ConfigError, match=r"tiktoken\.model.*No such file"):
        files.load_tokenizer(None)


def test_mistrals_own_layout_is_refused_as_such(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"params\.json.*own layouts"):
        ModelFiles(str(tmp_path))
