"""Broadcasts a trainer's weights straight to the workers."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral, Real
from typing import Any

import msgspec
import torch
from torch import Tensor

from tokenshard.api.errors import TokenshardError, WeightUpdateError
from tokenshard.collectives import broadcast
from tokenshard.collectives.torch_group import Rendezvous
from tokenshard.protocol.weight_transfer import (
    TransferContents,
    TransferInit,
    WeightBroadcast,
    check_dtype,
)
from tokenshard.training.remote import RemoteServer
from tokenshard.weights.buffers import pack, whole
from tokenshard.weights.peft import plain_config

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Pairs = Iterable[tuple[str, Tensor]]
TensorMetadata = tuple[str, str | torch.dtype, Sequence[int]]  # a name, a dtype and a shape


class WeightSender:
    """Shares memory with the ranks on its `device`, and reaches the others over NCCL or gloo.

    A plain "cuda" is the caller's current device.
    `receivers` is the number of ranks in all the engines that take each broadcast. `host` is this
    machine's address as the ranks see it. With loopback, they must run here, as the same user.
    """

    def __init__(
        self,
        receivers: int,
        host: str = "127.0.0.1",
        device: torch.device | str = "cpu",
        timeout: float = 300.0,
    ) -> None:
        if not isinstance(receivers, int | Integral) or receivers < 1:
            raise WeightUpdateError("receivers must be a whole number, and at least 1")
        if not isinstance(timeout, float | Real) or not 0 < float(timeout) < math.inf:
            raise WeightUpdateError("timeout must be a number of seconds above 0")
        self._timeout = timeout
        with broadcast.as_update_error("setting up the sender"):
            self._device = torch.device(device)
            self._rendezvous = Rendezvous(host)
        if self._device.type == "cuda" and self._device.index is None:
            # The current device belongs to a thread, and another thread does the sending.
            self._device = torch.device("cuda", torch.cuda.current_device())
        address, port = self._rendezvous.url, "0"
        if address.startswith("tcp://"):
            address, _, port = address.removeprefix("tcp://").rpartition(":")
        self._init = TransferInit(
            master_address=address, master_port=int(port), world_size=1 + int(receivers)
        )
        self._store = broadcast.open_store(self._init)
        self._sending: Future[None] | None = None

    def send(self, tensors: NamedTensors) -> WeightBroadcast:
        """Start a broadcast in the background, and return what to pass to `update_weights`.

        Update all the engines at the same time, since each engine waits for the others. Leave
        the tensors unchanged until `wait` has returned.
        """
        self.wait()
        pairs = list(_pairs(tensors))
        offer = self._publish(_contents(_metadata(pairs)))
        if offer.cuda:  # The sending thread reads the tensors on another CUDA stream.
            torch.cuda.synchronize(self._device)
        pool = ThreadPoolExecutor(1, "tokenshard-sender")
        self._sending = pool.submit(self._broadcast, offer, pairs)
        pool.shutdown(wait=False)
        return WeightBroadcast(init_info=self._init, update_info=offer.contents)

    def update_servers(
        self,
        urls: str | Iterable[str],
        tensors: NamedTensors,
        version: str | None = None,
        api_key: str | None = None,
        metadata: Iterable[TensorMetadata] | None = None,
        *,
        lora: str | None = None,
        config: Any = None,
    ) -> None:
        """Update these servers with one broadcast. No server commits until all have staged.

        With `metadata`, which gives each tensor's name, dtype and shape in order, a tensor is
        copied before the next is taken. A sharded trainer can then gather them one at a time.
        With `lora` and PEFT's `config`, the tensors are a LoRA adapter, which takes that name.
        """
        self.wait()
        target = _lora_fields(lora, config)
        pairs: Pairs = _pairs(tensors)
        if metadata is None:
            metadata = _metadata(pairs := list(pairs))
        contents = _contents(metadata)
        with contextlib.ExitStack() as stack:
            with _as_update_error():
                listed = [urls] if isinstance(urls, str) else urls
                servers = [RemoteServer(url, api_key) for url in listed]
                for server in servers:
                    stack.enter_context(server.session)
                self._check_receivers(servers)
                for server in servers:
                    init_info = msgspec.to_builtins(self._init)
                    server.post("/init_weight_transfer_engine", init_info=init_info)
                    server.post("/start_weight_update", **target)
            try:
                self._stage(servers, contents, _as_declared(pairs, contents))
            except BaseException:
                for server in servers:
                    with contextlib.suppress(TokenshardError):
                        server.post("/start_weight_update")  # This frees the staged tensors.
                raise
            _commit(servers, version)

    def wait(self) -> None:
        """Wait for the last broadcast to arrive, or raise WeightUpdateError if it did not."""
        sending, self._sending = self._sending, None
        if sending:
            sending.result()

    def _publish(self, contents: TransferContents) -> broadcast.Offer:
        cuda = self._device.type == "cuda"
        return broadcast.publish(self._store, contents, cuda, self._init.world_size)

    def _check_receivers(self, servers: list[RemoteServer]) -> None:
        if len({server.url for server in servers}) < len(servers):
            raise WeightUpdateError("a server is named twice")
        ranks = sum(server.get("/get_world_size")["world_size"] for server in servers)
        if ranks != (receivers := self._init.world_size - 1):
            raise WeightUpdateError(
                f"these servers have {ranks} ranks in all, but receivers is {receivers}"
            )

    def _stage(
        self, servers: list[RemoteServer], contents: TransferContents, tensors: Pairs
    ) -> None:
        """Sends from the caller's thread, where `tensors` may run the trainer's collectives."""
        offer, failures = self._publish(contents), list[TokenshardError]()

        def receive(server: RemoteServer) -> None:
            try:
                server.post("/update_weights", update_info=msgspec.to_builtins(contents))
            except TokenshardError as error:
                failures.append(error)
                broadcast.withdraw(self._store)  # so that nobody waits for this server's ranks

        on_device = torch.cuda.device(self._device) if offer.cuda else contextlib.nullcontext()
        with ThreadPoolExecutor(len(servers), "tokenshard-sender") as pool, on_device:
            receiving = [pool.submit(receive, server) for server in servers]
            try:
                self._send(offer, tensors)
            except WeightUpdateError as error:
                failures.append(error)
        for call in receiving:
            call.result()
        if failures:  # One failure causes the others, but may show last, so all are reported.
            raise WeightUpdateError("; ".join(map(str, failures))) from failures[0]

    def _broadcast(self, offer: broadcast.Offer, tensors: Pairs) -> None:
        if offer.cuda:
            torch.cuda.set_device(self._device)
        with broadcast.as_update_error("sending"):
            self._send(offer, tensors)

    def _send(self, offer: broadcast.Offer, tensors: Pairs) -> None:
        def buffers(shared: Tensor | None) -> Iterator[Tensor]:
            packed = pack(tensors, self._device, sum(offer.buffer_bytes), shared)
            return (buffer.data for buffer in packed)

        broadcast.send(self._init, offer, buffers, self._device, self._timeout)


def _lora_fields(lora: str | None, config: Any) -> dict[str, Any]:
    if (lora is None) != (config is None):
        raise WeightUpdateError("an adapter needs both its name as lora and PEFT's config")
    try:
        return {} if lora is None else {"lora_name": lora, "lora_config": plain_config(config)}
    except ValueError as error:
        raise WeightUpdateError(str(error)) from error


def _commit(servers: list[RemoteServer], version: str | None) -> None:
    def commit(server: RemoteServer) -> str | None:
        try:
            server.post("/finish_weight_update", weight_version=version)
        except TokenshardError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(len(servers), "tokenshard-sender") as pool:
        failures = list(filter(None, pool.map(commit, servers)))
    if failures:
        committed = f"{len(servers) - len(failures)} of {len(servers)} servers have committed"
        raise WeightUpdateError("; ".join([*failures, committed]))


@contextlib.contextmanager
def _as_update_error() -> Iterator[None]:
    try:
        yield
    except TokenshardError as error:
        raise WeightUpdateError(str(error)) from error


def _pairs(tensors: Any) -> Iterator[tuple[str, Tensor]]:
    items = tensors.items() if isinstance(tensors, Mapping) else tensors
    try:
        iterator = iter(items)
    except TypeError:
        iterator = iter([items])  # The loop below refuses this item by its type.
    for item in iterator:
        match item:
            case (str() as name, Tensor() as tensor):
                yield name, whole(name, tensor)
            case (str() as name, other):
                raise WeightUpdateError(f"{name} is a {type(other).__name__}, not a tensor")
            case _:
                kind = type(item).__name__
                raise WeightUpdateError(f"expected (name, tensor) pairs, got a {kind}")


def _metadata(pairs: list[tuple[str, Tensor]]) -> list[TensorMetadata]:
    return [(name, tensor.dtype, tensor.shape) for name, tensor in pairs]


def _contents(metadata: Iterable[TensorMetadata]) -> TransferContents:
    contents = TransferContents(names=[], dtype_names=[], shapes=[])
    for name, dtype, shape in metadata:
        contents.dtype_names.append(check_dtype(name, dtype))
        contents.names.append(name)
        contents.shapes.append(list(shape))
    return contents


def _as_declared(pairs: Pairs, contents: TransferContents) -> Iterator[tuple[str, Tensor]]:
    """Receivers size their buffers from `contents`, so no other size may reach the wire."""
    given = iter(pairs)
    for name, dtype, shape in zip(
        contents.names, contents.dtype_names, contents.shapes, strict=True
    ):
        found, tensor = next(given, (None, None))
        if tensor is None or (found, list(tensor.shape)) != (name, shape):
            came = "nothing" if tensor is None else f"{found} {list(tensor.shape)}"
            raise WeightUpdateError(f"the metadata has {name} {shape} next, but {came} came")
        yield name, tensor.detach().to(getattr(torch, dtype))
    if extra := next(given, None):
        raise WeightUpdateError(f"{extra[0]} is not in the metadata")
