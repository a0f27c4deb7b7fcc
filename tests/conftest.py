import functools
import gc
import importlib.util
import logging
import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer to the hub
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tests import families, interpreter
from tests.checkpoints import tiny_checkpoint
from tests.kernels.every_kernel import EveryKernel
from tokenshard import Driver, EngineConfig

if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    interpreter.speed_up()
    interpreter.round_to_nearest()


def pytest_addoption(parser):
    parser.addoption("--requests", type=int, default=360, help="for the composition test")
    parser.addoption("--no-job-server", action="store_true", help="for Ray tests that need none")
    parser.addoption("--transformers", help="a folder with another release of it, to compare with")
    parser.addoption("--clients", help="an environment with tests/clients/requirements.txt")
    parser.addoption("--rl-clients", help="a folder with verifiers and SkyRL")
    parser.addoption("--verl", help="a folder with tests/verl_runs/requirements.txt")
    parser.addoption("--first-seed", type=int, default=0, help="for the composition test")
    parser.addoption("--every-kernel", action="store_true", help="fail if a CUDA kernel never ran")


def pytest_configure(config):
    if config.getoption("--every-kernel") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(EveryKernel())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With several test processes, modules stay whole, and those that share Ray clusters together.

    These take the longest, so they start first.
    """
    items.sort(key=lambda item: "integration" not in item.nodeid.partition("::")[0])
    for item in items:
        module = item.nodeid.partition("::")[0]
        shares_ray = "integration" in module and not module.endswith("test_install.py")
        item.add_marker(pytest.mark.xdist_group("ray" if shares_ray else module))


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Closing an engine collects garbage, which need not visit millions of imported objects."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report its frozen objects as leaks.


@pytest.fixture(autouse=True)
def logs_reach_pytest(monkeypatch):
    """A command that runs in this process sets up logging, which must not outlast its test."""
    logger = logging.getLogger("tokenshard")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Gives the checkpoint of a row in the table of families, by the row's name."""

    @functools.cache
    def written(name):
        row = families.TABLE[name]
        return families.TinyModel(name, row.write(tmp_path_factory.mktemp(name)), row)

    return written


@pytest.fixture(scope="module", params=families.names())
def tiny_model(request, tiny_models):
    """Runs a test on each autoregressive row in the table of families."""
    return tiny_models(request.param)


@pytest.fixture(scope="session")
def driver(checkpoint):
    """An engine with default settings, shared by the tests that need nothing special."""
    with Driver(EngineConfig(checkpoint, executor="inline")) as driver:
        yield driver


@pytest.fixture(scope="session")
def smollm():
    with Driver(EngineConfig("HuggingFaceTB/SmolLM2-135M-Instruct", executor="inline")) as driver:
        yield driver
