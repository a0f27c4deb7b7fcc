from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import Gate, eventually, serving, start_service


@pytest.fixture(scope="package")
def service(checkpoint):
    with start_service(checkpoint, max_output_bytes=64 * 2**20) as service:
        yield service


@pytest.fixture(scope="package")
def client(service):
    with serving(service, enable_admin_routes=True) as client:
        yield client


@pytest.fixture
def background():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


@pytest.fixture
def gate(service, monkeypatch, background):  # after `background`, so that it opens before the join
    gate = Gate(service.engine.executor, monkeypatch)
    yield gate
    gate.open()
    eventually(lambda: not (stats := service.engine.stats()).running and not stats.waiting)
