"""Sends a stream of weights whose names and sizes are not known beforehand, as verl's is."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any

import torch
from torch import Tensor

from tokenshard.training.sender import WeightSender
from tokenshard.weights.buffers import whole

Stream = Iterable[tuple[str, Tensor]] | AsyncIterable[tuple[str, Tensor]]


class StreamSender:
    def __init__(self, server: Any, receivers: int, host: str, bucket_bytes: int) -> None:
        """`server` is the handle of a `RolloutServer`'s actor."""
        self._server, self._receivers, self._host = server, receivers, host
        self._bucket_bytes = bucket_bytes
        self._senders: dict[torch.device, WeightSender] = {}

    async def send(self, weights: Stream, global_steps: int | None, lora_config: Any) -> None:
        await self._server.begin_update.remote(lora_config)
        bucket: list[tuple[str, Tensor]] = []
        size = 0
        async for name, tensor in each(weights):
            if bucket and size + tensor.nbytes > self._bucket_bytes:
                await self._stage(bucket)
                bucket, size = [], 0
            # The stream may reuse this tensor's memory for the next.
            bucket.append((name, whole(name, tensor).detach().clone()))
            size += tensor.nbytes
        if bucket:
            await self._stage(bucket)
        await self._server.finish_update.remote(global_steps)

    async def _stage(self, bucket: list[tuple[str, Tensor]]) -> None:
        device = bucket[0][1].device
        if device not in self._senders:
            self._senders[device] = WeightSender(self._receivers, self._host, device)
        sender = self._senders[device]
        await self._server.stage_update.remote(sender.send(bucket))
        sender.wait()


async def each(weights: Stream) -> AsyncIterator[tuple[str, Tensor]]:
    if isinstance(weights, AsyncIterable):
        async for pair in weights:
            yield pair
    else:
        for pair in weights:
            yield pair
