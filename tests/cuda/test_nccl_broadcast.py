"""How a weight broadcast sets up NCCL, against a stand-in for torch's NCCL group."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tokenshard import WeightUpdateError
from tokenshard.collectives import broadcast
from tokenshard.collectives.torch_group import Rendezvous
from tokenshard.protocol.weight_transfer import TransferContents, TransferInit

BLOCKING = "TORCH_NCCL_BLOCKING_WAIT"


@pytest.fixture
def built(monkeypatch):
    """The value of BLOCKING at the time that each group was built."""
    values = []

    def build(*_):
        values.append(os.environ.get(BLOCKING))
        return mock.Mock()

    monkeypatch.delenv(BLOCKING, raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(side_effect=build), raising=False)
    return values


def send_to(receivers):
    init = TransferInit(
        master_address=Rendezvous("127.0.0.1").url, master_port=0, world_size=1 + receivers
    )
    contents = TransferContents(names=["a"], dtype_names=["float32"], shapes=[[1]])
    offer = broadcast.Offer("id", True, init.world_size, contents)
    broadcast.send(init, offer, [torch.ones(1)], torch.device("cpu"), timeout=0.1)


def test_this_group_alone_has_no_watchdog_to_end_the_process(built):
    send_to(0)
    assert built == ["1"]
    assert BLOCKING not in os.environ


def test_a_rank_that_never_comes_is_an_error_before_nccl_can_wait_for_it(built):
    with pytest.raises(WeightUpdateError, match="joining the broadcast failed"):
        send_to(1)
    assert built == []
