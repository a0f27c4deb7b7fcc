"""The report and the plot of `tokenshard kld`.

Candidates are often measured in turn into one file. So an earlier result is not refused, as replies
are, but kept under a numbered name.
"""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import msgspec

from tokenshard.cli.result_files import OVERWRITE, ResultFile
from tokenshard.cli.values import STANDARD

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REMEDY = "it is left as it was, so run the same command again"
_LARGEST_REPORT = 64 * 2**20


class _Result(msgspec.Struct):
    """What the report of a candidate and the error of a failed one have in common."""

    candidate: str


class Outputs(contextlib.AbstractContextManager["Outputs"]):
    def __init__(self, json: Path | None, plot: Path | None, overwrite: bool) -> None:
        self.prints_json, self.has_plot = json == STANDARD, plot is not None
        with contextlib.ExitStack() as stack:
            self._json = self._plot = None
            if json:
                refusal = None if overwrite or _is_report(json) else OVERWRITE
                self._json = stack.enter_context(ResultFile(json, refusal, _REMEDY))
            if plot:
                self._plot = stack.enter_context(ResultFile(plot, None, _REMEDY))
            self._stack = stack.pop_all()
        outputs = () if overwrite else (self._json, self._plot)
        self._earlier = {output for output in outputs if output and output.has_content}

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def write_json(self, value: object) -> None:
        if self._json:
            with self._replacing(self._json) as file:
                file.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")

    def write_plot(self, figure: "Figure") -> None:
        from tokenshard.capture.plot import save  # This imports matplotlib.

        assert self._plot is not None
        with self._replacing(self._plot) as file:
            save(figure, file, self._plot.path.suffix)

    def _replacing(self, output: ResultFile) -> contextlib.AbstractContextManager[BinaryIO]:
        if output in self._earlier:
            output.keep_copy()
            self._earlier.remove(output)
        return output.replacing()


def _is_report(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _LARGEST_REPORT:
        return False
    try:
        msgspec.json.decode(path.read_bytes(), type=_Result | list[_Result])
    except (ValueError, RecursionError):
        return False
    return True
