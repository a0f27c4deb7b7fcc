import pytest

from examples.quantisation import quantise
from tests.capture.commands import TEXT, capture


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def reference(checkpoint, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    run = capture(checkpoint, text, folder)
    assert run.status == 0, run.err
    return folder


@pytest.fixture(scope="session")
def int8(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    quantise(checkpoint, folder, {"type": "int", "num_bits": 8, "strategy": "channel"})
    return folder
