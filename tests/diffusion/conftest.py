import pytest

from tests.diffusion.gemma import CONVERGING, tiny_gemma
from tests.ranks import PLAINEST, threaded_driver


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    return tiny_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="session")
def plain(gemma):
    """It runs one sequence at a time, on one rank."""
    with threaded_driver(gemma, diffusion_config=CONVERGING, **PLAINEST) as driver:
        yield driver
