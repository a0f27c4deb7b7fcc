"""A hub model loads by name as its folder does, and only the files that it needs are fetched."""

import json
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

from tokenshard import EngineConfig
from tokenshard.driver.startup.model_files import ModelFiles
from tokenshard.weights.checkpoint import open_checkpoint


@pytest.fixture
def snapshot(folder, tmp_path, monkeypatch):
    """Where the files of `folder` arrive when they are asked for as those of me/tiny."""
    snapshot = tmp_path / ("b" * 40)

    def snapshot_download(name, revision, cache_dir, **patterns):
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        for file in filter_repo_objects(names, **patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / file, snapshot / file)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return snapshot


@pytest.mark.parametrize("download_dir", [None, "cache"])
@pytest.mark.parametrize("index", ["model.safetensors.index.json", "policy.safetensors.index.json"])
def test_the_shards_that_the_index_names_are_fetched(
    folder, tensors, snapshot, index, download_dir
):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "parts").mkdir()
    shards = {n: "parts/mlp.safetensors" if "mlp" in n else "rest[0].safetensors" for n in tensors}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    (folder / index).write_text(json.dumps({"weight_map": shards}))
    if index.startswith("policy"):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": index}))

    files = ModelFiles("me/tiny", EngineConfig("me/tiny", download_dir=download_dir))
    with open_checkpoint(*files.fetch_weights()) as checkpoint:
        expected = {snapshot / shard for shard in shards.values()}
        assert set(checkpoint.paths) == set(snapshot.rglob("*.safetensors")) == expected


def test_a_second_chat_template_is_fetched(folder, snapshot):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    tokenizer = ModelFiles("me/tiny").load_tokenizer(None)
    assert tokenizer.chat_template([{"type": "function"}]) == "{{ tools }}"
