"""A `Group` over torch.distributed: NCCL between GPUs, gloo between CPUs."""

import contextlib
import ipaddress
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed this function, and warns about the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class CollectiveError(RuntimeError):
    """A collective failed on this rank, most likely through another rank's fault."""


class Rendezvous:
    """Where the ranks find each other. Rank 0 opens it, shares its `url`, and keeps it alive."""

    def __init__(self, host: str) -> None:
        if _is_loopback(host):
            # All ranks are on this machine, so a file will do. A TCPStore would also send a
            # reverse look-up to the DNS server for each connection, even over loopback.
            descriptor, path = tempfile.mkstemp(prefix="tokenshard-rendezvous-")
            if os.path.exists(unnamed := f"/proc/{os.getpid()}/fd/{descriptor}"):
                os.unlink(path)  # the file now goes with this process, however that ends
                path = unnamed
            self.url = f"file://{path}"
            return
        # Left to itself the store listens on every interface. Handing it a bound socket also
        # means that no one can take the port between choosing and using it.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.url = f"tcp://{host}:{port}"


class TorchGroup:
    """This process's rank. It takes torch's default process group, so a process has only one.

    The constructor returns once all ranks have called it. `host` is this node's address, and
    `timeout` bounds both that wait and each collective. `backend` overrides the device's own.
    """

    def __init__(
        self,
        url: str,
        *,
        rank: int,
        size: int,
        host: str,
        device: torch.device,
        timeout: float,
        backend: str | None = None,
    ) -> None:
        self.rank = rank
        self.size = size
        # Counts the collectives entered. A rank that holds the others up has the lowest count.
        self.collectives = 0
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        _choose_interface(host)
        self.is_nccl, self._limit = backend == "nccl", timedelta(seconds=timeout)
        with _as_collective_error("joining the group"):
            self._store = _open_store(url, size, self._limit)
            dist.init_process_group(
                backend,
                store=self._store,
                rank=rank,
                world_size=size,
                timeout=self._limit,
                # Given a device, NCCL connects now, so that its errors surface at start-up.
                device_id=device if self.is_nccl else None,
            )
        assert dist.group.WORLD is not None
        self.name = dist.group.WORLD.group_name
        # NCCL links two ranks on first use. A bad link should show before the model is loaded.
        ones = [1] * size
        self.all_gather(self.all_to_all(torch.zeros(size, device=device), ones, ones))

    def all_gather(self, block: Tensor) -> Tensor:
        gathered = block.new_empty((self.size, *block.shape))
        if block.numel() > 0:
            self.collectives += 1
            with _as_collective_error("all-gather"):
                _all_gather(as_bytes(gathered), as_bytes(block))
        return gathered

    def all_to_all(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        arrived = flat.new_empty(sum(receive))
        width = flat.element_size()
        self.collectives += 1
        with _as_collective_error("all-to-all"):
            dist.all_to_all_single(
                as_bytes(arrived),
                as_bytes(flat),
                output_split_sizes=[count * width for count in receive],
                input_split_sizes=[count * width for count in send],
            )
        return arrived

    def all_reduce(self, block: Tensor) -> Tensor:
        self.collectives += 1
        with _as_collective_error("all-reduce"):
            dist.all_reduce(block)
        return block

    @contextlib.contextmanager
    def store_timeout(self, seconds: float) -> Iterator[None]:
        """Shortens the waits of whatever meets through the group's store."""
        self._store.set_timeout(min(timedelta(seconds=seconds), self._limit))
        try:
            yield
        finally:
            self._store.set_timeout(self._limit)

    def close(self) -> None:
        """Leave the group. After a failure, end the process instead.

        NCCL waits until all ranks leave, and until no CUDA graph holds one of its collectives.
        """
        dist.destroy_process_group()
        del self._store  # A FileStore deletes its file once every rank has let go of it.


def as_bytes(tensor: Tensor) -> Tensor:
    """These collectives only move bits, and each backend lacks some dtypes (int16, for one)."""
    # Strides of one-element and empty tensors are arbitrary, and `view(dtype)` checks them.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@contextlib.contextmanager
def _as_collective_error(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(f"{action} failed: {error}") from error


def _open_store(url: str, size: int, timeout: timedelta) -> dist.Store:
    scheme, _, place = url.partition("://")
    if scheme == "file":
        store = dist.FileStore(place, size)  # the last of `size` ranks to leave deletes the file
        store.set_timeout(timeout)
        return store
    host, _, port = place.rpartition(":")
    return dist.TCPStore(host, int(port), is_master=False, timeout=timeout)


def _choose_interface(host: str) -> None:
    """Keep both backends on the interface that has `host`; they would each guess their own.

    To NCCL a bare name is a prefix, and "=name" an exact match.
    """
    loopback = _is_loopback(host)
    wanted = "127.0.0.1" if loopback else host
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == wanted for address in addresses):
            # An operator may know a faster network, or need NCCL to reach a trainer elsewhere.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
            if loopback or "GLOO_SOCKET_IFNAME" not in os.environ:
                os.environ["GLOO_SOCKET_IFNAME"] = name
            return


def is_nccl_on_loopback() -> bool:
    return os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=") == "lo"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
