"""Writes the stages of every step as a Chrome trace, which Perfetto and chrome://tracing open."""

import os
from typing import Any

import msgspec

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.protocol.timing import Stages

_START = b'[\n{"ph":"M"'


class Profile:
    """Each replica is a process of the trace."""

    def __init__(self, path: str, config: EngineConfig) -> None:
        try:
            if _holds_something_else(path):
                raise ConfigError(f"the profile would overwrite {path!r}, which is not a profile")
            self._file = open(path, "wb")  # noqa: SIM115 - `close` does
        except OSError as error:
            raise ConfigError(f"cannot write the profile {path!r}: {error.strerror}") from error
        self._separator = b"["
        ranks = [f"rank {rank}" for rank in range(config.tensor_parallel_size)]
        is_alone = config.data_parallel_size == 1  # Then the core runs on the driver's thread.
        names = ["driver", *ranks] if is_alone else ["scheduler", *ranks, "driver"]
        self._driver_track = names.index("driver")
        for replica in range(config.data_parallel_size):
            for track, name in enumerate(names):
                self._write(replica, track, ph="M", name="thread_name", args={"name": name})

    def add(self, replica: int, of_replica: list[Stages], of_driver: Stages) -> None:
        """The stages that a core has reported, and the driver's own work on that report."""
        tracks = [0 if stages.rank is None else stages.rank + 1 for stages in of_replica]
        for track, stages in [
            *zip(tracks, of_replica, strict=True),
            (self._driver_track, of_driver),
        ]:
            size = {"sequences": stages.sequences, "tokens": stages.tokens}
            for name, start, end in stages.timings:
                span = {"ts": start * 1e6, "dur": (end - start) * 1e6}
                self._write(replica, track, ph="X", name=name, **span, args=size)

    def close(self) -> None:
        with self._file:
            self._file.write(b"\n]\n")

    def _write(self, replica: int, track: int, **event: Any) -> None:
        self._file.write(
            self._separator + b"\n" + msgspec.json.encode(event | {"pid": replica, "tid": track})
        )
        self._separator = b","


def _holds_something_else(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return not _START.startswith(file.read(len(_START)))
