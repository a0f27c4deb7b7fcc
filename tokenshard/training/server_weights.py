"""Sends a trainer's weights to its servers, over whichever transport and address suit them."""

import ipaddress
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

import torch

from tokenshard.collectives.broadcast import address_towards
from tokenshard.training.remote import RemoteServer
from tokenshard.training.sender import WeightSender


class ServerWeights:
    """The servers share one API key. `host` is this machine's address as their workers see it."""

    def __init__(
        self, servers: Sequence[RemoteServer], device: torch.device, host: str | None
    ) -> None:
        self._servers = servers
        self._receivers = self._world_size()  # This call fails if the admin routes are off.
        workers = [worker for server in servers for worker in server.get("/info")["workers"]]
        uses_nccl = device.type == "cuda" and all(w["device"] != "cpu" for w in workers)
        host = host or _own_address([s.url for s in servers], [w["node"] for w in workers])
        self._host_and_device = host, device if uses_nccl else "cpu"
        self._sender = WeightSender(self._receivers, *self._host_and_device)

    def send(
        self, tensors: Iterable[tuple[str, torch.Tensor]], version: str | None, **options: Any
    ) -> None:
        """`options` are those of `WeightSender.update_servers`."""
        if (receivers := self._world_size()) != self._receivers:  # A replica has been given up.
            self._receivers = receivers
            self._sender = WeightSender(receivers, *self._host_and_device)
        urls, key = [server.url for server in self._servers], self._servers[0].api_key
        self._sender.update_servers(urls, tensors, version, key, **options)

    def _world_size(self) -> int:
        return sum(server.get("/get_world_size")["world_size"] for server in self._servers)


def _own_address(urls: list[str], nodes: list[str]) -> str:
    """Avoids loopback if a server, or any of its workers, is on another machine."""
    for peer in (*(urlsplit(url).hostname or "" for url in urls), *filter(_is_address, nodes)):
        if not ipaddress.ip_address(address := address_towards(peer)).is_loopback:
            break
    return address


def _is_address(node: str) -> bool:
    """Ray's workers report their node's address. An inline worker reports a host name."""
    try:
        ipaddress.ip_address(node)
    except ValueError:
        return False
    return True
