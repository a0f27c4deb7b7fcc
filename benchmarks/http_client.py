"""A trainer's side of the generate route, in a process of its own, which `engines.Process` drives.

It sends all of a batch's requests at once, and keeps its connections for the next batch.
"""

import asyncio
import json
import sys
from typing import Any

import aiohttp


async def _generate(session: aiohttp.ClientSession, body: dict[str, Any], accept: str) -> None:
    async with session.post(
        "/inference/v1/generate", json=body, headers={"accept": accept}
    ) as reply:
        content = await reply.read()
    if not reply.ok or b"finish_reason" not in content:
        raise RuntimeError(f"status {reply.status}: {content[-1000:]!r}")


async def main() -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(sys.argv[1], connector=connector, timeout=timeout) as session:
        while line := await asyncio.to_thread(sys.stdin.readline):
            _, batch = json.loads(line)
            await asyncio.gather(*(_generate(session, b, batch["accept"]) for b in batch["bodies"]))
            print("null", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
