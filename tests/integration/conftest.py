import contextlib

import pytest
import ray
import torch
from ray._private import auto_init_hook

from tests.integration.clusters import ROOT, SharedCluster, assert_nothing_is_left
from tests.integration.processes import eventually, family
from tokenshard.executors.ray import guest
from tokenshard.executors.ray.connection import connect


@pytest.fixture(scope="package", autouse=True)
def _no_other_ray():
    """Never join a developer's own cluster, nor let a stray call start a default one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", "local")
        patch.setattr(auto_init_hook, "enable_auto_connect", False)
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    return request.param


@pytest.fixture(scope="module")
def _private_connection():
    before = set(family(None))
    with connect() as cluster:
        assert cluster.is_private
        yield
    assert not ray.is_initialized()
    eventually(lambda: set(family(None)) <= before)


@pytest.fixture
def private_ray(_private_connection):
    """One private Ray for a module's drivers to share."""
    yield
    assert_nothing_is_left()


@pytest.fixture(scope="package")
def _shared_cluster(pytestconfig):
    with contextlib.ExitStack() as stack:
        yield SharedCluster(stack, takes_jobs=not pytestconfig.getoption("--no-job-server"))


@pytest.fixture(scope="module")
def _shared_connection(_shared_cluster):
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(ROOT):  # which Ray puts on the workers' path, for the tests' actors
            stack.enter_context(guest.connected(_shared_cluster.address, _shared_cluster.token))
        yield _shared_cluster


@pytest.fixture
def cluster(_shared_connection):
    """A running cluster that this process has joined, as an orchestrator would have."""
    yield _shared_connection
    assert_nothing_is_left()
