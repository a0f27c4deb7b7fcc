"""Runs the entries of `tokenshard generate` in bounded memory, and yields their results."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich import filesize

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import RequestOutput
from tokenshard.api.params import SamplingParams
from tokenshard.cli.request_files import Entry
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.submission import Job, submit_ahead
from tokenshard.formats.replies import Failure

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine
    from tokenshard.driver.requests.request import Request

logger = logging.getLogger(__name__)

MAX_PENDING_BYTES = 512 * 2**20
# The window holds this many times `max_num_seqs`, so that the engine has work while a slow request
# holds up the head of the file.
_BATCHES_AHEAD = 4
_BYTES_PER_CHARACTER = 16  # About what a line takes once it is parsed and tokenised.


@dataclass(frozen=True)
class Result:
    output: RequestOutput
    params: SamplingParams


def run_batch(
    engine: "Engine",
    entries: Iterable[Entry],
    defaults: Mapping[str, Any],
    max_pending_bytes: int = MAX_PENDING_BYTES,
) -> Iterator[tuple[Entry, Result | Failure]]:
    jobs = _jobs(engine, entries, defaults, max_pending_bytes)
    for (entry, admitted), handle in submit_ahead(engine, jobs):
        if isinstance(admitted, Failure):
            yield entry, admitted
            continue
        assert handle is not None
        output = handle.result()
        if failure := Failure.of(output, f"{entry.place}: "):
            # If the engine is what failed, stop here, so that a resumed run tries this again.
            engine.check_alive()
        yield entry, failure or Result(output, admitted)


def _jobs(
    engine: "Engine", entries: Iterable[Entry], defaults: Mapping[str, Any], max_bytes: int
) -> Iterator[Job[tuple[Entry, SamplingParams | Failure]]]:
    max_sequences = _BATCHES_AHEAD * engine.config.max_num_seqs * engine.config.data_parallel_size
    advised = False
    for number, entry in enumerate(entries):
        size = _BYTES_PER_CHARACTER * len(entry.text)
        try:
            request = _admit(engine, entry, defaults)
        except InvalidRequestError as error:
            failure = Failure.refused(error, f"{entry.place}: ")
            yield Job((entry, failure), None, max(1 / max_sequences, size / max_bytes))
            continue
        sequences = min(request.params.n, engine.config.max_num_seqs)
        size += request.output_bytes.worst_case
        share = max(sequences / max_sequences, size / max_bytes)
        limits_batch = number * share > 1 and share > sequences / engine.config.max_num_seqs
        if limits_batch and not advised:
            advised = True
            logger.info(
                "%s could return %s, so few such lines run at once; lower max_tokens or raise "
                "--max-pending-bytes to run more",
                entry.place,
                filesize.decimal(size),
            )
        yield Job((entry, request.params), request, share)


def _admit(engine: "Engine", entry: Entry, flags: Mapping[str, Any]) -> "Request":
    if isinstance(line := entry.request, InvalidRequestError):
        raise line
    if line.model not in (None, *engine.model.names):
        message = f"the model is {engine.model.name!r}, not {line.model!r}"
        raise InvalidRequestError(message, "model")
    params = {**flags, **(line.sampling_params or {})}
    return engine.admission.admit(line, params, defaults=Defaults.GENERATE, streamed=False)
