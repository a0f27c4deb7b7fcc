"""A rank's grammars, and the tokens that they allow in each row that it samples.

Matchers run on the host, and need the tokens that the last step drew. Those are read back just
before the forward pass is launched, so that on a GPU the matching runs while that pass does.
"""

from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tokenshard.collectives.owners import ItemRows
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.sampling import BITMAP_WORD
from tokenshard.kernels.transfer import Download, upload
from tokenshard.protocol.grammars import GrammarUpdate, Vocabulary
from tokenshard.protocol.plan import RowKind, StepPlan
from tokenshard.sampling.constraints import GrammarMasks
from tokenshard.sampling.settings import SlotSettings
from tokenshard.utils import cdiv

if TYPE_CHECKING:
    from tokenshard.sampling.matching import Compiler, Matcher

_COMPILING_THREADS = 4


class CompiledGrammars:
    """Compiles grammars on threads of its own, so that no step waits for a compilation."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "tokenshard-grammar")
        self._compiler: Future[Compiler]
        self._compiling: dict[str, Future[Matcher]] = {}
        self._compiled: dict[str, Matcher] = {}

    def __getitem__(self, grammar: str) -> "Matcher":
        return self._compiled[grammar]

    def update(self, update: GrammarUpdate, wait: float) -> list[str]:
        """The grammars that have become ready, after up to `wait` seconds for one to do so."""
        if update.vocabulary:
            self._compiler = self._threads.submit(_new_compiler, update.vocabulary)
        for grammar in update.drop:
            del self._compiled[grammar]
        for grammar in update.compile:
            self._compiling[grammar] = self._threads.submit(self._compile, grammar)
        futures.wait(self._compiling.values(), wait, futures.FIRST_COMPLETED)
        ready = [grammar for grammar, job in self._compiling.items() if job.done()]
        self._compiled |= {grammar: self._compiling.pop(grammar).result() for grammar in ready}
        return ready

    def _compile(self, grammar: str) -> "Matcher":
        return self._compiler.result().compile(grammar)


def _new_compiler(vocabulary: Vocabulary) -> "Compiler":
    from tokenshard.sampling.matching import Compiler

    return Compiler(vocabulary)


@dataclass
class _Output:
    """The output of a sequence with a grammar. Every rank keeps it, since owners change."""

    start: "Matcher"  # the compiled grammar, which sequences share
    prompt_length: int
    tokens: list[int]  # may end in drafts, which the next step overwrites if they were rejected
    matcher: "Matcher | None" = None  # catches up whenever this rank owns one of the rows

    def fill(self, length: int, certain: int, masks: np.ndarray) -> tuple[list[int], str | None]:
        """Fill `masks` [rows, words] for the rows that follow `length`, `length + 1`, ... tokens.

        Tokens after the first `certain` are drafts. Returns for each row whether the output is
        complete, and why the grammar failed if that cut the list short.
        """
        from tokenshard.sampling.matching import GrammarError

        matcher = self.matcher = self.matcher or self.start.copy()
        complete: list[int] = []
        try:
            for token in self.tokens[matcher.length : min(length, certain)]:
                matcher.consume(token)
            for row in range(len(masks)):
                # A draft that breaks the grammar is never drawn, so the rows after it do not count.
                ahead = self.tokens[matcher.length : length + row]
                if length + row > certain and not matcher.accepts(ahead):
                    complete += [False] * (len(masks) - row)
                    break
                for token in ahead:
                    matcher.consume(token)
                complete.append(matcher.fill(masks[row]))
            matcher.roll_back(min(matcher.length, certain))
        except GrammarError as error:
            # A matcher never recovers from an error, and a rejected draft may have caused this one,
            # so the next step starts a new matcher.
            self.matcher = None
            return complete, f"structured_outputs: {error}"
        return complete, None


class Grammars:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.compiled = CompiledGrammars()
        self._words, self._device = cdiv(vocab_size, BITMAP_WORD), device
        self._outputs: dict[int, _Output] = {}  # by slot

    def begin_step(
        self, plan: StepPlan, settings: SlotSettings, tokens: Tensor, batch: Batch
    ) -> "StepGrammars | None":
        """Call this before the forward pass. None if no row of the step has a grammar."""
        for slot in plan.left:
            self._outputs.pop(slot, None)
        for join in plan.joins:
            self._outputs.pop(join.slot, None)
            if grammar := settings.requests[join.slot].settings.grammar:
                output = join.tokens[join.prompt_length :]
                self._outputs[join.slot] = _Output(
                    self.compiled[grammar], join.prompt_length, output
                )
        if not self._outputs:
            return None
        outputs = {
            index: self._outputs[readout.slot]
            for index, readout in enumerate(plan.readouts)
            if readout.slot in self._outputs and readout.kind is not RowKind.PROMPT
        }
        if not outputs:
            return None
        inputs = Download(torch.cat([tokens.int(), batch.positions.int()]))
        return StepGrammars(plan, outputs, inputs, self._words, self._device)


class StepGrammars:
    def __init__(
        self,
        plan: StepPlan,
        outputs: dict[int, _Output],
        inputs: Download,
        words: int,
        device: torch.device,
    ) -> None:
        self._readouts, self._outputs, self._inputs = plan.readouts, outputs, inputs
        self._words, self._device = words, device
        self._lengths: dict[int, int] = {}  # by readout, the output's length at its first row

    def masks(self, parts: Sequence[ItemRows]) -> GrammarMasks | None:
        """The masks of this rank's rows of a tile. Every rank calls this, even without rows."""
        if not self._lengths:
            self._read_inputs()
        if not any(part.item in self._outputs for part in parts):
            return None
        rows = sum(part.rows for part in parts)
        bitmaps = np.full((rows, self._words), -1, np.int32)
        complete, end = np.zeros(rows, np.bool_), 0
        faults: dict[int, str] = {}
        for item, first, count in parts:
            start, end = end, end + count
            if output := self._outputs.get(item):
                length = self._lengths[item]
                is_trace = self._readouts[item].kind is RowKind.TRACE
                certain = len(output.tokens) if is_trace else length
                flags, fault = output.fill(length + first, certain, bitmaps[start:end])
                complete[start : start + len(flags)] = flags
                if fault:
                    faults |= dict.fromkeys(range(start + len(flags), end), fault)
        device = self._device
        return GrammarMasks(
            upload(bitmaps, np.int32, device), upload(complete, np.bool_, device), faults
        )

    def _read_inputs(self) -> None:
        """On a GPU this waits for the last step, and not for this step's forward pass."""
        tokens, positions = np.frombuffer(self._inputs.wait(), np.int32).reshape(2, -1).tolist()
        for index, output in self._outputs.items():
            readout = self._readouts[index]
            first = readout.first_row
            length = self._lengths[index] = positions[first] + 1 - output.prompt_length
            if length and readout.kind is RowKind.SAMPLE:
                output.tokens[length - 1 :] = tokens[first : first + readout.rows]
