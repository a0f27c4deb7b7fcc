"""What turns any of TRL's trainers from vLLM to Tokenshard."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from transformers import Trainer
from trl.generation import vllm_client, vllm_generation

from tokenshard.api.errors import ConfigError
from tokenshard.training.remote import RemoteServer
from tokenshard.training.seeds import Seeds
from tokenshard.training.server_weights import ServerWeights
from tokenshard.training.trl.client import Client
from tokenshard.training.trl.colocate import start_engine
from tokenshard.training.trl.generation import Generation

logger = logging.getLogger(__name__)


class Plug(Trainer):
    """Stands before one of TRL's trainers among a class's bases, and takes its arguments too.

    In colocate mode, `engine_kwargs` are further settings of the engine. `api_key` is for the
    servers of the policy and the teacher, and defaults to TOKENSHARD_API_KEY or VLLM_API_KEY.
    `sender_host` is this machine's address as a server's workers see it, and defaults to the
    interface that reaches them.
    """

    args: Any  # Each of TRL's configs adds fields of its own.
    vllm_generation: Generation

    def __init__(
        self,
        *args: Any,
        engine_kwargs: Mapping[str, Any] | None = None,
        api_key: str | None = None,
        sender_host: str | None = None,
        **options: Any,
    ) -> None:
        if options.pop("exact", False):
            raise ConfigError("exact=True is for GRPOTrainer and GMPOTrainer")
        self._engine_kwargs, self._api_key = engine_kwargs or {}, api_key
        self._sender_host = sender_host
        with replacing(type(self), self._replacements()):
            super().__init__(*args, **options)

    def train(self, *args: Any, **options: Any) -> Any:
        """Also leaves a server awake with the final weights, which TRL would never send."""
        result = super().train(*args, **options)
        if self.args.use_vllm and self.args.vllm_mode == "server":
            self.vllm_generation.publish()
        return result

    def evaluate(self, *args: Any, **options: Any) -> Any:
        """Outside training, this too leaves a server awake."""
        result = super().evaluate(*args, **options)
        sleeps = self.args.use_vllm and self.vllm_generation.enable_sleep_mode
        if sleeps and self.args.vllm_mode == "server" and not self.is_in_train:
            self.vllm_generation.publish()
        return result

    def _replacements(self) -> dict[str, Any]:
        return {
            "VLLMGeneration": lambda **settings: Generation(self._client, **settings),
            "VLLMClient": self._teacher,
            "is_vllm_available": lambda min_version=None: True,
        }

    @functools.cached_property
    def _client(self) -> Client:
        """Starts or reaches the engine. Every process does so at the same point."""
        args, accelerator = self.args, self.accelerator
        seed = (getattr(args, "generation_kwargs", None) or {}).get("seed", args.seed)
        seeds = Seeds(seed, accelerator.process_index, lambda: self.state.global_step)
        if args.vllm_mode == "colocate":
            server, sends = start_engine(self, self._engine_kwargs)
        else:
            server, sends = self._connect(), accelerator.is_main_process
        weights = ServerWeights([server], accelerator.device, self._sender_host) if sends else None
        return Client(server, weights, seeds)

    def _connect(self) -> RemoteServer:
        args = self.args
        if args.vllm_mode != "server":
            raise ConfigError(f'vllm_mode is {args.vllm_mode!r}, not "colocate" or "server"')
        if self._engine_kwargs:
            raise ConfigError("engine_kwargs are for colocate mode; give them to the server")
        if args.vllm_group_port != type(args).vllm_group_port:
            logger.warning("vllm_group_port has no effect: each weight transfer takes free ports")
        url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
        server = RemoteServer(url, self._api_key)
        server.wait_until_healthy(args.vllm_server_timeout)
        return server

    def _teacher(self, base_url: str, connection_timeout: float) -> Client:
        server = RemoteServer(base_url, self._api_key)
        server.wait_until_healthy(connection_timeout)
        return Client(server, None, None)


class MultiTurnPlug(Plug):
    """For trainers with tools, whose processes may each take a different number of turns."""

    def _generate(self, *args: Any, **options: Any) -> Any:
        with self.vllm_generation.awake() if self.args.use_vllm else contextlib.nullcontext():
            return super()._generate(*args, **options)


@contextlib.contextmanager
def replacing(trainer: type, replacements: Mapping[str, Any]) -> Iterator[None]:
    """Replaces these names wherever the trainer's constructors may look them up.

    TRL has no argument for its backend. Some constructors read their own module's names, and
    others import them as they run.
    """
    bases = {base.__module__ for base in trainer.__mro__ if base.__module__.startswith("trl.")}
    with contextlib.ExitStack() as stack:
        for module in vllm_client, vllm_generation, *map(sys.modules.get, bases):
            for name in replacements.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, replacements[name]))
        yield
