"""The experts that each row of a step passed through, on their way to the driver."""

import torch
from torch import Tensor

from tokenshard.kernels.transfer import Download
from tokenshard.protocol.setup import WorkerSetup


def route_buffer(setup: WorkerSetup, rank: int, device: torch.device) -> Tensor | None:
    """int32 [layers, rows, k], zero for dense layers. Ranks route alike, so only rank 0 has it."""
    config, routing = setup.config, setup.spec.routing
    if rank > 0 or routing is None or not config.enable_return_routed_experts:
        return None
    shape = routing.layers, config.max_num_batched_tokens, routing.top_k
    return torch.zeros(shape, dtype=torch.int32, device=device)


def download_routes(buffer: Tensor | None, rows: int, setup: WorkerSetup) -> Download | None:
    """A copy of the last forward pass's routes, as [rows, layers, k]."""
    if buffer is None or setup.spec.routing is None:
        return None
    # torch has few operations on uint16, and int16 has the same bits.
    dtype = torch.uint8 if setup.spec.routing.dtype.itemsize == 1 else torch.int16
    by_row = buffer[:, :rows].transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
    return Download(by_row.view(-1))
