"""An HTTP client in a process of its own, which `engines.Process` drives.

It keeps its connections from one call to the next.
"""

import asyncio
import itertools
import json
import sys
import time
from typing import Any

import aiohttp


async def generate(
    session: aiohttp.ClientSession, bodies: list[dict[str, Any]], accept: str
) -> None:
    """A trainer's side of the generate route: all of a batch's requests go at once."""
    await asyncio.gather(*(_generate(session, body, accept) for body in bodies))


async def _generate(session: aiohttp.ClientSession, body: dict[str, Any], accept: str) -> None:
    async with session.post(
        "/inference/v1/generate", json=body, headers={"accept": accept}
    ) as reply:
        content = await reply.read()
    if not reply.ok or b"finish_reason" not in content:
        raise RuntimeError(f"status {reply.status}: {content[-1000:]!r}")


async def stream(
    session: aiohttp.ClientSession, bodies: list[dict[str, Any]], users: int
) -> dict[str, Any]:
    """Each user sends a request when its last has ended. Returns the seconds, and the waits."""
    waiting = iter(bodies)
    waits: list[list[float]] = []

    async def user() -> None:
        for body in waiting:
            waits.append(await _waits_for_text(session, body))

    start = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(users)))
    return {"seconds": time.perf_counter() - start, "waits": waits}


async def _waits_for_text(session: aiohttp.ClientSession, body: dict[str, Any]) -> list[float]:
    """The seconds to a completion's first piece of text, and from each piece to the next."""
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    times, tokens, last = [time.perf_counter()], 0, b""
    # A server may close an idle connection just as it is resumed, so each request has its own.
    async with session.post(
        "/v1/completions", json=body | streamed, headers={"connection": "close"}
    ) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if any(choice["text"] for choice in event.get("choices", ())):
                    times.append(time.perf_counter())
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            last = line.strip() or last
    if tokens < body["max_tokens"]:
        raise RuntimeError(f"status {reply.status} and {tokens} tokens: {last[-1000:]!r}")
    return [later - earlier for earlier, later in itertools.pairwise(times)]


async def main() -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(sys.argv[1], connector=connector, timeout=timeout) as session:
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, arguments = json.loads(line)
            method = {"generate": generate, "stream": stream}[name]
            print(json.dumps(await method(session, **arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
