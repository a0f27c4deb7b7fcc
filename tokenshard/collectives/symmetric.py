"""All-gathers through torch's symmetric memory, for GPUs of one node that NVLink multicast joins.

A decode step's gathers are small, so their cost is latency. NCCL passes each block around a ring,
and here one kernel stores it straight into every rank's buffer. Only bytes move, so no bit changes.
"""

import logging
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed._symmetric_memory as symm_mem
from torch import Tensor

from tokenshard.collectives.group import Group
from tokenshard.collectives.torch_group import TorchGroup, as_bytes

logger = logging.getLogger(__name__)

T = TypeVar("T")

BUFFER_BYTES = 16 << 20  # A larger gather is bound by bandwidth, and goes to NCCL.
_VECTOR = 16  # The kernel moves so many bytes at once, and checks only the output's alignment.
_PATIENCE = 60.0  # seconds that ranks wait for one that has failed while they link their buffers


class SymmetricGroup:
    """Other collectives, and the gathers that do not suit it, go to `fallback`."""

    def __init__(self, fallback: TorchGroup, memory: Tensor) -> None:
        self._fallback, self.rank, self.size = fallback, fallback.rank, fallback.size
        # The kernel begins and ends with a barrier. So no peer writes to a buffer before this rank
        # has launched the gather that takes it over.
        self._buffers, self._turn = memory.chunk(2), 0

    def all_gather(self, block: Tensor) -> Tensor:
        """The block's size alone decides which way it goes, so all ranks decide alike."""
        total = block.nbytes * self.size
        if not 0 < total <= len(self._buffers[0]) or block.nbytes % _VECTOR:
            return self._fallback.all_gather(block)
        mine, self._turn = as_bytes(block), 1 - self._turn
        if mine.storage_offset() % _VECTOR:
            mine = mine.clone()
        gathered = self._buffers[self._turn][:total]
        self._fallback.collectives += 1
        torch.ops.symm_mem.multimem_all_gather_out(mine, self._fallback.name, gathered)
        return gathered.view(block.dtype).view(self.size, *block.shape)

    def all_to_all(self, flat: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        return self._fallback.all_to_all(flat, send, receive)

    def all_reduce(self, block: Tensor) -> Tensor:
        return self._fallback.all_reduce(block)


class _Unavailable(Exception):
    """All ranks raise this together."""


def with_symmetric_memory(group: TorchGroup, host: str, device: torch.device) -> Group:
    """A `SymmetricGroup` if it passes a test against `group` on every rank, and else `group`.

    All ranks call this together, and make the same choice. `host` is this node's address.
    """
    if group.size == 1 or not group.is_nccl:
        return group

    def on_every_rank(failure: str, attempt: Callable[..., T | None], *arguments: Any) -> T:
        """What `attempt` gives, unless it gives nothing or raises on some rank."""
        try:
            result = attempt(*arguments)
        except RuntimeError as error:
            logger.warning("rank %d cannot use symmetric memory: %s", group.rank, error)
            result = None
        has_passed = result is not None and result is not False
        passed = group.all_gather(torch.tensor(has_passed, device=device)).tolist()
        if not all(passed):
            raise _Unavailable(f"rank {passed.index(False)} {failure}")
        return cast(T, result)

    # A rank that skipped a step would leave the others waiting in it, so they agree after each.
    nodes = group.all_gather(torch.tensor(zlib.crc32(host.encode()), device=device)).tolist()
    try:
        on_every_rank("is on another node", lambda: nodes[group.rank] == nodes[0])
        on_every_rank("has no multicast", _has_multicast, device)
        memory = on_every_rank("could not allocate it", _allocate, device)
        on_every_rank("could not link it by multicast", _link, group, memory)
        symmetric = SymmetricGroup(group, memory)
        for block in _test_blocks(group, device):
            expected = group.all_gather(block)
            on_every_rank("failed the self-test", _gathers, symmetric, block, expected)
    except _Unavailable as error:
        if group.rank == 0:
            logger.info("all-gathers use NCCL and not symmetric memory, since %s", error)
        return group
    if group.rank == 0:
        logger.info("all-gathers of up to %d MiB use symmetric memory", BUFFER_BYTES >> 20)
    return symmetric


def _has_multicast(device: torch.device) -> bool:
    """TORCH_SYMM_MEM_DISABLE_MULTICAST=1 makes torch deny it."""
    cuda = torch._C._autograd.DeviceType.CUDA
    has_kernel = hasattr(torch.ops.symm_mem, "multimem_all_gather_out")
    return has_kernel and symm_mem._SymmetricMemory.has_multicast_support(cuda, device.index)


def _allocate(device: torch.device) -> Tensor:
    return symm_mem.empty(2 * BUFFER_BYTES, dtype=torch.uint8, device=device)


def _link(group: TorchGroup, memory: Tensor) -> bool:
    with group.store_timeout(_PATIENCE):
        return symm_mem.rendezvous(memory, group.name).multicast_ptr != 0


def _gathers(group: Group, block: Tensor, expected: Tensor) -> bool:
    return torch.equal(group.all_gather(block), expected)


def _test_blocks(group: Group, device: torch.device) -> list[Tensor]:
    """Random bytes of the smallest, an odd and the largest size, twice, for the two buffers."""
    generator = torch.Generator().manual_seed(group.rank)
    most = BUFFER_BYTES // group.size // _VECTOR
    return [
        torch.randint(256, (vectors * _VECTOR,), generator=generator, dtype=torch.uint8).to(device)
        for vectors in (1, min(1027, most), most)
        for _ in range(2)
    ]
