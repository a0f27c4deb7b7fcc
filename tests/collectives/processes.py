"""Runs a function on each rank of a torch.distributed group, in plain processes."""

import functools
import os
import pickle

import pytest
import torch

from tests import forks
from tokenshard.collectives.torch_group import Rendezvous, TorchGroup

LOOPBACK = "127.0.0.1"


def run_ranks(body, size, *, device="cpu", host=LOOPBACK, timeout=60.0):
    """What `body(group, device)` returns on each rank."""
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    rendezvous = Rendezvous(host)
    run = functools.partial(run_rank, body, rendezvous.url, size, device, host, timeout)
    pools = [forks.new_process() for _ in range(size)]
    futures = [pool.submit(run, rank) for rank, pool in enumerate(pools)]
    for pool in pools:
        pool.shutdown()
    return [pickle.loads(future.result()) for future in futures]


def run_rank(body, url, size, device_type, host, timeout, rank):
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0" if host == LOOPBACK else "lo"
    group = TorchGroup(url, rank=rank, size=size, host=host, device=device, timeout=timeout)
    result = body(group, device)
    group.close()
    return pickle.dumps(result)  # by value: torch would share memory with a process that is gone
