"""How a weight broadcast sets up NCCL, against a stand-in for torch's NCCL group."""

import contextlib
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tokenshard import WeightUpdateError
from tokenshard.collectives import broadcast, shared_memory
from tokenshard.collectives.torch_group import Rendezvous, _choose_interface
from tokenshard.protocol.weight_transfer import TransferContents, TransferInit

BLOCKING, INTERFACE = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_SOCKET_IFNAME"
BYTES = torch.arange(4, dtype=torch.uint8)
GPU = mock.Mock(type="cuda")


@pytest.fixture
def built(monkeypatch):
    """The value of BLOCKING at the time that each group was built, and NCCL's own setting."""
    values = []

    def build(store, rank, size, options):
        values.append((os.environ.get(BLOCKING), options.config.blocking))
        return mock.Mock()

    monkeypatch.delenv(BLOCKING, raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(side_effect=build), raising=False)
    monkeypatch.setattr(shared_memory, "domain", lambda device: uuid.uuid4().hex)  # a GPU each
    return values


def offer_to(receivers):
    init = TransferInit(
        master_address=Rendezvous("127.0.0.1").url, master_port=0, world_size=1 + receivers
    )
    contents = TransferContents(names=["a"], dtype_names=["float32"], shapes=[[1]])
    return init, broadcast.publish(broadcast.open_store(init), contents, True, init.world_size)


def send(init, offer, timeout):
    broadcast.send(init, offer, lambda _: [BYTES], GPU, timeout)


def test_this_group_alone_has_no_watchdog_to_end_the_process(built, monkeypatch):
    alone = broadcast._Party(None, [broadcast._Member("", False, "")], 0, timedelta(seconds=1))
    monkeypatch.setattr(broadcast, "_meet", lambda *_: (None, alone))
    send(*offer_to(0), timeout=0.1)
    assert built == [("1", 0)]
    assert BLOCKING not in os.environ


def test_a_rank_that_never_comes_is_an_error_before_nccl_can_wait_for_it(built):
    with pytest.raises(WeightUpdateError, match="joining the broadcast failed"):
        send(*offer_to(1), timeout=0.1)
    assert built == []


@pytest.mark.parametrize(("given", "used"), [(None, "=lo"), ("eth1", "eth1")])
def test_a_loopback_node_keeps_the_operators_interface(given, used):
    with mock.patch.dict(os.environ, {INTERFACE: given} if given else {}, clear=True):
        _choose_interface("127.0.0.1")
        assert os.environ[INTERFACE] == used


@pytest.mark.parametrize(
    ("interface", "sender", "uses_nccl"),
    [("=lo", "127.0.0.2", False), ("=lo", "127.0.0.1", True), ("eth1", "127.0.0.2", True)],
    ids=["trainer-elsewhere", "one-machine", "operators-interface"],
)
def test_weights_go_over_gloo_where_nccl_cannot_reach_the_trainer(
    built, monkeypatch, caplog, interface, sender, uses_nccl
):
    """A second loopback address stands for the trainer's machine."""
    monkeypatch.setenv(INTERFACE, interface)
    monkeypatch.setattr(broadcast, "environment", lambda values: contextlib.nullcontext())
    own = threading.local()
    monkeypatch.setattr(broadcast, "_own_address", lambda init: getattr(own, "address", sender))
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: torch.zeros(size, dtype=dtype))
    init, offer = offer_to(1)

    def receive():
        own.address = "127.0.0.1"
        return [data.tolist() for _, data in broadcast.receive(init, offer.contents, GPU, 20)]

    with ThreadPoolExecutor(1) as pool:
        receiving = pool.submit(receive)
        send(init, offer, timeout=20)
    assert len(built) == 2 * uses_nccl
    assert (receiving.result() == [BYTES.tolist()]) == (INTERFACE in caplog.text) != uses_nccl
