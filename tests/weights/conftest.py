import shutil

import pytest
from safetensors.torch import load_file

from tokenshard.weights.stored import StoredTensor


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A copy of the tiny checkpoint that a test may change."""
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture
def tensors(checkpoint):
    return {name: t.clone() for name, t in load_file(f"{checkpoint}/model.safetensors").items()}


@pytest.fixture
def fetched(monkeypatch):
    """How many elements of each stored tensor have been read."""
    counts, index = {}, StoredTensor.__getitem__

    def counted(self, part):
        tensor = index(self, part)
        counts[self.name] = counts.get(self.name, 0) + tensor.numel()
        return tensor

    monkeypatch.setattr(StoredTensor, "__getitem__", counted)
    return counts
