"""What the docs of a release showed to programs.

A line may leave these lists only with its upgrade step in CHANGELOG.md.
"""

from pathlib import Path

import pytest
from starlette.testclient import TestClient

from tests.compat import interface
from tokenshard.server.app import build_app
from tokenshard.server.config import ServerConfig

RELEASED = Path(__file__).with_name("released")


def released(name):
    return (RELEASED / name).read_text().splitlines()


@pytest.mark.parametrize(
    ("name", "current"), [("python.txt", interface.python_names), ("flags.txt", interface.flags)]
)
def test_no_released_name_parameter_field_or_flag_is_gone(name, current):
    assert sorted(set(released(name)) - set(current())) == []


def test_only_names_that_the_docs_show_are_listed_for_a_release():
    shown = [
        "Driver.pause(mode at 0)",
        "EngineConfig.dtype.BFLOAT16 = 'bfloat16'",
        "Scores.ranks",
        "tokenshard generate --no-enforce-eager",
        "tokenshard kld --min-context",
    ]
    hidden = ["Driver.pause(clear_cache=)", "tokenshard.Scores", "tokenshard kld --worst"]
    docs = "Driver.pause(mode) EngineConfig(dtype=bfloat16).ranks enforce_eager --min-context"
    assert interface.documented(shown + hidden, docs) == shown


def test_no_released_route_is_gone(driver):
    client = TestClient(build_app(driver.engine, ServerConfig(enable_admin_routes=True)))
    for method, path in map(str.split, released("routes.txt")):
        # No route takes TRACE, so the answer lists the route's methods and nothing is run.
        assert method in client.request("TRACE", path).headers.get("allow", ""), path
