"""Buffers of weights from a trainer to the workers, over process groups made for one transfer.

Ranks on the sender's device map its buffer, and their group only says when that is full and when it
has been read. The other ranks get a copy over NCCL or gloo.

A group per transfer costs a little time, and in return a dead peer or a rebuilt rank leaves
nothing behind that the next transfer could trip over. Neither side's default group is touched.
"""

import contextlib
import logging
import math
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from tokenshard.api.errors import WeightUpdateError
from tokenshard.collectives import shared_memory
from tokenshard.collectives.torch_group import is_nccl_on_loopback
from tokenshard.protocol.weight_transfer import (
    BufferLayout,
    TransferContents,
    TransferInit,
    lay_out,
)
from tokenshard.utils import environment

logger = logging.getLogger(__name__)

_OFFER_KEY = "buffers"  # Its value is empty once the sender is done, or has given up.
_POLL_SECONDS = 0.005
_CONNECT_TIMEOUT = timedelta(seconds=10)  # the sender's store is up before anyone is told of it


class Offer(msgspec.Struct, frozen=True):
    """What the sender is about to broadcast, as it stands in the store."""

    id: str
    cuda: bool
    world_size: int
    contents: TransferContents
    buffer_bytes: list[int]


class _Member(NamedTuple):
    """What each process tells the others before they form a group."""

    address: str
    is_nccl_on_loopback: bool
    domain: str  # Members with the same one can share memory.


class _Party(NamedTuple):
    """The sender and those of its receivers that get the buffers in one way."""

    store: dist.Store
    members: list[_Member]
    rank: int
    limit: timedelta


def open_store(init: TransferInit) -> dist.Store:
    if init.master_address.startswith("file://"):
        path = init.master_address.removeprefix("file://")
        if not os.path.isfile(path):  # a FileStore would create it
            raise RuntimeError(f"no sender is at {init.master_address}")
        return dist.FileStore(path, -1)
    return dist.TCPStore(init.master_address, init.master_port, timeout=_CONNECT_TIMEOUT)


def publish(store: dist.Store, contents: TransferContents, cuda: bool, world_size: int) -> Offer:
    offer = Offer(uuid.uuid4().hex, cuda, world_size, contents, _sizes(lay_out(contents)))
    store.set(_OFFER_KEY, msgspec.json.encode(offer).decode())
    return offer


def withdraw(store: dist.Store) -> None:
    """Ends the wait of the sender, and of every rank that has come."""
    store.set(_OFFER_KEY, "")


def send(
    init: TransferInit,
    offer: Offer,
    pack: Callable[[Tensor | None], Iterable[Tensor]],
    device: torch.device,
    timeout: float,
) -> None:
    """`pack` gives the offer's buffers, in turn. If it is given memory, it fills that each time."""
    store = open_store(init)
    try:
        with contextlib.ExitStack() as stack:
            near, far = _meet(store, init, offer, 0, device, timeout)
            shared = None
            if near:
                tell, barrier = stack.enter_context(_signals(near))
                with as_update_error("sharing the sender's memory"):
                    memory = shared_memory.create(_largest(offer), device)
                    shared, handle = stack.enter_context(memory)
                tell(handle)
            if far:
                broadcast, is_nccl = stack.enter_context(_broadcasts(far, offer.cuda))
            for buffer in pack(shared):
                if near:
                    barrier(buffer)  # It is full.
                if far:
                    broadcast(buffer if is_nccl else buffer.cpu())
                if near:
                    barrier(buffer)  # It has been read.
            if near:
                barrier(None)  # The ranks have let go of the memory.
    finally:
        withdraw(store)


def receive(
    init: TransferInit, contents: TransferContents, device: torch.device, timeout: float
) -> Iterator[tuple[BufferLayout, Tensor]]:
    """The buffers of a broadcast. Each is valid until the next is asked for."""
    layouts = lay_out(contents)
    with as_update_error("reaching the sender"):
        store = open_store(init)
        offered = _standing_offer(store)
    expected = contents, _sizes(layouts), init.world_size
    if not offered or (offered.contents, offered.buffer_bytes, offered.world_size) != expected:
        raise WeightUpdateError(
            "the sender is not offering these tensors to this many ranks, or runs another release"
        )
    if offered.cuda and device.type != "cuda":
        raise WeightUpdateError("the sender uses NCCL, but the workers are on the CPU")
    # Every receiver gets the same tensors, so they take their ranks in the order in which they
    # come. Separate engines then need not know of each other.
    with as_update_error("reaching the sender"):
        rank = store.add(f"{offered.id}/receivers", 1)
    if rank >= offered.world_size:
        raise WeightUpdateError(
            f"more ranks came than the sender's {offered.world_size - 1} receivers"
        )
    device = device if offered.cuda else torch.device("cpu")
    near, far = _meet(store, init, offered, rank, device, timeout)
    if near:
        with _signals(near) as (tell, barrier):
            handle = tell(bytes(shared_memory.HANDLE_BYTES))
            with as_update_error("reading the sender's memory"), contextlib.ExitStack() as stack:
                data = stack.enter_context(shared_memory.attach(handle, _largest(offered), device))
                for layout in layouts:
                    barrier(data)
                    yield layout, data[: layout.nbytes]
                    barrier(data)
            barrier(None)
    elif far:
        with _broadcasts(far, offered.cuda) as (broadcast, is_nccl):
            size = _largest(offered)
            data = torch.empty(size, dtype=torch.uint8, device=device if is_nccl else "cpu")
            for layout in layouts:
                broadcast(buffer := data[: layout.nbytes])
                yield layout, buffer


def call_off(init: TransferInit, contents: TransferContents) -> None:
    """Some ranks will never come, so withdraw the offer of these tensors, if it still stands."""
    with contextlib.suppress(RuntimeError):  # The sender has gone, and nobody waits any more.
        store = open_store(init)
        if (offer := _standing_offer(store)) and offer.contents == contents:
            withdraw(store)


def _sizes(layouts: list[BufferLayout]) -> list[int]:
    return [layout.nbytes for layout in layouts]


def _largest(offer: Offer) -> int:
    return max([1, *offer.buffer_bytes])  # No mapping can be empty.


def _standing_offer(store: dist.Store) -> Offer | None:
    text = store.get(_OFFER_KEY) if store.check([_OFFER_KEY]) else b""
    return msgspec.json.decode(text, type=Offer) if text else None


def _meet(
    store: dist.Store,
    init: TransferInit,
    offer: Offer,
    rank: int,
    device: torch.device,
    timeout: float,
) -> tuple[_Party | None, _Party | None]:
    """The parties of this rank: that which shares the sender's memory, and that which does not."""
    store.set_timeout(limit := timedelta(seconds=timeout))
    with as_update_error("joining the broadcast"):
        own = _Member(_own_address(init), is_nccl_on_loopback(), shared_memory.domain(device))
        members = _members(store, offer, rank, own, timeout)

    def party(is_near: bool) -> _Party | None:
        receivers = range(1, len(members))
        ranks = [0, *(r for r in receivers if (members[r].domain == members[0].domain) == is_near)]
        if len(ranks) == 1 or rank not in ranks:
            return None
        keys = dist.PrefixStore(f"{offer.id}/{'near' if is_near else 'far'}", store)
        return _Party(keys, [members[r] for r in ranks], ranks.index(rank), limit)

    return party(is_near=True), party(is_near=False)


def _members(
    store: dist.Store, offer: Offer, rank: int, own: _Member, timeout: float
) -> list[_Member]:
    """Wait for all the ranks. Gloo would wait far longer for a missing one, and NCCL for ever."""
    keys = [f"{offer.id}/present/{peer}" for peer in range(offer.world_size)]
    store.set(keys[rank], msgspec.json.encode(own).decode())
    deadline = time.monotonic() + timeout
    while not store.check(keys):
        if time.monotonic() > deadline or _standing_offer(store) != offer:
            came = sum(store.check([key]) for key in keys[1:])
            raise RuntimeError(f"{came} of its {len(keys) - 1} receivers came in time")
        time.sleep(_POLL_SECONDS)
    return [msgspec.json.decode(store.get(key), type=_Member) for key in keys]


def _can_use_nccl(members: list[_Member]) -> bool:
    """NCCL picks its interface once in a process, and on loopback it would wait for ever."""
    if len({member.domain for member in members}) < len(members):  # Two engines share a GPU.
        return False
    is_one_machine = len({member.address for member in members}) == 1
    if is_one_machine or not any(member.is_nccl_on_loopback for member in members):
        return True
    logger.warning(
        "the weights travel over gloo, which is slow, because NCCL is on loopback and the trainer "
        "is on another machine; set NCCL_SOCKET_IFNAME to their network on both sides"
    )
    return False


@contextlib.contextmanager
def _signals(
    party: _Party,
) -> Iterator[tuple[Callable[[bytes], bytes], Callable[[Tensor | None], None]]]:
    """Gives two functions. One returns the sender's bytes, and one waits until all have finished
    with a buffer. A peer's death ends either at once, which it would not with a wait on the store.
    """
    with as_update_error("joining the broadcast"):
        group = _gloo(party)

    def tell(message: bytes) -> bytes:
        data = torch.tensor(list(message), dtype=torch.uint8, device="cpu")
        with as_update_error("the broadcast"):
            group.broadcast([data]).wait(party.limit)
        return bytes(data.tolist())

    def barrier(data: Tensor | None) -> None:
        with as_update_error("the broadcast"):
            if data is not None:
                shared_memory.settle(data)
            group.barrier().wait(party.limit)

    try:
        yield tell, barrier
    finally:
        group.abort()
        group = None  # See `_broadcasts`.


@contextlib.contextmanager
def _broadcasts(party: _Party, cuda: bool) -> Iterator[tuple[Callable[[Tensor], None], bool]]:
    """Gives a function that broadcasts bytes, and whether they must be on a GPU, for NCCL."""
    limit, timeout = party.limit, party.limit.total_seconds()
    with as_update_error("joining the broadcast"):
        is_nccl = cuda and _can_use_nccl(party.members)
        group = _nccl(party) if is_nccl else _gloo(party)

    # NCCL connects in the first broadcast, for which torch would wait 30 minutes by default.
    patience = {"TORCH_NCCL_NONBLOCKING_TIMEOUT": str(math.ceil(timeout))} if is_nccl else {}

    def broadcast(data: Tensor) -> None:
        with as_update_error("the broadcast"), environment(patience):
            group.broadcast([data]).wait(limit)

    try:
        yield broadcast, is_nccl
        with as_update_error("the broadcast"):  # No rank may hang up while data is in transit.
            group.barrier().wait(limit)
    finally:
        group.abort()
        # Gloo hangs up only when the group is destroyed, and a traceback would keep it alive.
        group = None


def _nccl(party: _Party) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = party.limit
    options.config.blocking = 0  # A blocking NCCL that cannot reach a peer never returns.
    # By default a watchdog ends this process when a peer dies. A group that is built with blocking
    # waits has none, and raises from `wait`. torch offers no option for it but the variable.
    with environment({"TORCH_NCCL_BLOCKING_WAIT": "1"}):
        return dist.ProcessGroupNCCL(party.store, party.rank, len(party.members), options)


def _gloo(party: _Party) -> Any:
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices = [backend.create_device(hostname=party.members[party.rank].address)]
    options._timeout = party.limit
    return backend(party.store, party.rank, len(party.members), options)


def _own_address(init: TransferInit) -> str:
    """This machine's address on the way to the sender, so that gloo listens there and no wider."""
    if init.master_address.startswith("file://"):
        return "127.0.0.1"
    return address_towards(init.master_address)


def address_towards(host: str) -> str:
    """The address that this machine has on its route to `host`. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # for UDP this only looks up the route
        return probe.getsockname()[0]


@contextlib.contextmanager
def as_update_error(action: str) -> Iterator[None]:
    try:
        yield
    except WeightUpdateError:
        raise
    except (RuntimeError, OSError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise WeightUpdateError(f"{action} failed: {cause}") from error
