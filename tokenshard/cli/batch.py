"""Runs the entries of a file in order and in bounded memory, and yields their results."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from rich import filesize

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.outputs import RequestOutput
from tokenshard.api.params import SamplingParams
from tokenshard.cli.request_files import Entry, GenerateEntry
from tokenshard.driver.defaults import Defaults
from tokenshard.driver.submission import Job, submit_ahead
from tokenshard.formats.replies import Failure
from tokenshard.formats.requests import GenerateRequest

if TYPE_CHECKING:
    from tokenshard.driver.engine import Engine
    from tokenshard.driver.requests.request import Request

logger = logging.getLogger(__name__)

E = TypeVar("E", bound=Entry[Any])
T = TypeVar("T")

MAX_PENDING_BYTES = 512 * 2**20
# The window holds this many times `max_num_seqs`, so that the engine has work while a slow request
# holds up the head of the file.
_BATCHES_AHEAD = 4
_BYTES_PER_CHARACTER = 16  # About what a line takes once it is parsed and tokenised.


@dataclass(frozen=True)
class Result:
    output: RequestOutput
    params: SamplingParams


def run_in_window(
    engine: "Engine",
    entries: Iterable[E],
    admit: Callable[[E], tuple[Sequence["Request"], T]],
    max_pending_bytes: int,
) -> Iterator[tuple[E, T, list[RequestOutput]]]:
    """`admit` gives an entry's requests, and a value that is yielded with their outputs."""
    jobs = _jobs(engine, entries, admit, max_pending_bytes)
    for (entry, admitted), handles in submit_ahead(engine, jobs):
        outputs = [handle.result() for handle in handles]
        if any(map(Failure.of, outputs)):
            # If the engine is what failed, stop here, so that a resumed run tries this again.
            engine.check_alive()
        yield entry, admitted, outputs


def run_batch(
    engine: "Engine",
    entries: Iterable[GenerateEntry],
    defaults: Mapping[str, Any],
    max_pending_bytes: int = MAX_PENDING_BYTES,
) -> Iterator[tuple[GenerateEntry, Result | Failure]]:
    """Runs generate requests, whose own sampling parameters win over `defaults`."""

    def admit(entry: GenerateEntry) -> tuple[list["Request"], SamplingParams | Failure]:
        try:
            request = _admit(engine, entry.request, defaults)
        except InvalidRequestError as error:
            return [], Failure.refused(error, f"{entry.place}: ")
        return [request], request.params

    for entry, admitted, outputs in run_in_window(engine, entries, admit, max_pending_bytes):
        if isinstance(admitted, Failure):
            yield entry, admitted
        else:
            yield entry, Failure.of(outputs[0], f"{entry.place}: ") or Result(outputs[0], admitted)


def _jobs(
    engine: "Engine",
    entries: Iterable[E],
    admit: Callable[[E], tuple[Sequence["Request"], T]],
    max_bytes: int,
) -> Iterator[Job[tuple[E, T]]]:
    max_sequences = _BATCHES_AHEAD * engine.config.max_num_seqs * engine.config.data_parallel_size
    advised = False
    for number, entry in enumerate(entries):
        requests, admitted = admit(entry)
        choices = sum(request.params.n for request in requests)
        sequences = max(1, min(choices, engine.config.max_num_seqs))
        size = _BYTES_PER_CHARACTER * len(entry.text)
        size += sum(request.output_bytes.worst_case for request in requests)
        share = max(sequences / max_sequences, size / max_bytes)
        limits_batch = number * share > 1 and share > sequences / engine.config.max_num_seqs
        if requests and limits_batch and not advised:
            advised = True
            logger.info(
                "%s could return %s, so few such lines run at once; lower max_tokens or raise "
                "--max-pending-bytes to run more",
                entry.place,
                filesize.decimal(size),
            )
        yield Job((entry, admitted), requests, share)


def _admit(
    engine: "Engine", line: GenerateRequest | InvalidRequestError, flags: Mapping[str, Any]
) -> "Request":
    if isinstance(line, InvalidRequestError):
        raise line
    if line.model not in (None, *engine.model.names, *engine.loras.loaded):
        message = f"the model is {engine.model.name!r}, not {line.model!r}"
        raise InvalidRequestError(message, "model")
    params = {**flags, **(line.sampling_params or {})}
    return engine.admission.admit(
        line, params, defaults=Defaults.FILE, streamed=False, model=line.model
    )
