"""How a way of decoding spends steps. This is all that the scheduler knows of it."""

from typing import NamedTuple

from tokenshard.protocol.plan import RowKind


class DecodeShape(NamedTuple):
    kind: RowKind  # of a decode step's readout
    rows: int  # the most that a decode step runs, and the most tokens that it gives
    unit: int  # A step runs at least this many rows, and gives tokens in multiples of this.
    prefill_tokens: int  # that the last row of a prefill gives
    overrun: int  # positions that a plan may reserve past the last token that needs to be run

    @classmethod
    def token_by_token(cls, drafts: int) -> "DecodeShape":
        return cls(RowKind.SAMPLE, rows=1 + drafts, unit=1, prefill_tokens=1, overrun=0)

    @classmethod
    def canvas_by_canvas(cls, length: int) -> "DecodeShape":
        """The last canvas runs whole, and so does the step that is planned while it settles."""
        return cls(RowKind.CANVAS, rows=length, unit=length, prefill_tokens=0, overrun=2 * length)

    def tokens_run(self, output_length: int) -> int:
        """How much of an output is surely in the cache. Its newest unit has not been run yet."""
        return max(0, output_length - 1) // self.unit * self.unit
