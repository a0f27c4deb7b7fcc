"""`tokenshard serve`."""

import contextlib
import logging
import os
import resource
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from tokenshard.api.config import API_KEY_VARIABLES, EngineConfig
from tokenshard.api.errors import EngineError
from tokenshard.cli import SUMMARIES
from tokenshard.cli.flags import flags_of
from tokenshard.cli.loading import loading
from tokenshard.cli.settings import SettingsParser, one_model
from tokenshard.cli.terminal import printable, stderr
from tokenshard.server.config import SWITCH_INTERVAL, ServerConfig
from tokenshard.server.throughput import ThroughputLog

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine
    from tokenshard.server.server import Server

logger = logging.getLogger(__name__)


def parser() -> SettingsParser:
    parser = SettingsParser("serve", "MODEL [OPTIONS]", SUMMARIES["serve"])
    parser.add_settings(*flags_of(EngineConfig), *flags_of(ServerConfig))
    return parser


def run(options: Namespace) -> int:
    settings, config = one_model(options), _server_config(options.server)
    _set_up_process()

    from tokenshard.server.server import Server

    with contextlib.closing(Server(config)) as server:
        logger.info("listening on port %d; requests wait until the model is loaded", server.port)
        with stderr.status("Starting the workers"):
            with loading():  # A taken port is reported before torch loads.
                from tokenshard.driver.engine import Engine
                from tokenshard.driver.startup.settings import prepare

                model = prepare(settings)
            engine = Engine(model)
        with contextlib.closing(engine):
            _serve(server, engine, config)
    return 0


def _server_config(given: dict[str, Any]) -> ServerConfig:
    # An empty variable counts as a key, and is refused later. Skipping it would open the server.
    keys = [given.get("api_key"), *map(os.environ.get, API_KEY_VARIABLES)]
    given["api_key"] = next((key for key in keys if key is not None), None)
    return ServerConfig(**given)


def _set_up_process() -> None:
    sys.setswitchinterval(SWITCH_INTERVAL)
    with contextlib.suppress(ValueError, OSError):  # Each client takes a file descriptor.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _serve(server: "Server", engine: "Engine", config: ServerConfig) -> None:
    """Serve until a signal arrives. Raises EngineError if the engine fails for good."""
    try:
        server.serve(engine)
        # Scripts wait for this line, so it has no prefix and comes at any log level.
        stderr.print(printable(f"serving {engine.model.name} at {server.url}"), soft_wrap=True)
        throughput = ThroughputLog(engine.stats, config.log_stats_interval)
        while not server.wait(0.5):
            engine.check_alive()
            throughput.log_if_due()
        raise EngineError("the HTTP server has stopped")
    except KeyboardInterrupt:
        with contextlib.suppress(KeyboardInterrupt):  # A second signal ends the wait.
            logger.info("draining: requests have %g s to finish", config.drain_timeout)
            if server.drain(config.drain_timeout):
                return
        logger.warning("aborting the %d requests that have not finished", engine.abort())
