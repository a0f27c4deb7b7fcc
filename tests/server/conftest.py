from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ranks import executor_of
from tests.server.harness import Gate, eventually, serving, start_engine


@pytest.fixture(scope="package")
def engine(checkpoint):
    with start_engine(checkpoint, max_output_bytes=64 * 2**20) as engine:
        yield engine


@pytest.fixture(scope="package")
def client(engine):
    with serving(engine, enable_admin_routes=True) as client:
        yield client


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


@pytest.fixture
def gate(engine, monkeypatch, background):  # after `background`, so that it opens before the join
    gate = Gate(executor_of(engine), monkeypatch)
    yield gate
    gate.open()
    eventually(lambda: not (stats := engine.stats()).running and not stats.waiting)
