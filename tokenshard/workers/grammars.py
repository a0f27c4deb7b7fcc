"""A rank's grammars, and the tokens that they allow in each row that it samples.

Matchers run on the host, and need the tokens that the last step drew. Those are read back just
before the forward pass is launched, so that on a GPU the matching runs while that pass does.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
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
from tokenshard.protocol.grammars import TRIAL_STACK_BYTES, GrammarUpdate, Vocabulary
from tokenshard.protocol.plan import RowKind, StepPlan
from tokenshard.sampling.constraints import GrammarMasks
from tokenshard.sampling.settings import SlotSettings
from tokenshard.utils import cdiv

if TYPE_CHECKING:
    from tokenshard.sampling.matching import Compiler, Matcher

_COMPILING_THREADS = 4
_STACK_LOCK = threading.Lock()  # The size of new threads' stacks is a setting of the process.
_SLOW_MASK = 1e-3  # In seconds. Nearly every mask of an everyday schema takes far less.


class _Compiled:
    """A grammar on this rank. All its sequences begin with copies of `start`."""

    def __init__(self, compile: Callable[[], "Matcher"]) -> None:
        self._compile = compile
        self.renew()

    def renew(self) -> None:
        """The copies share a lexer, which fails for all of them once it is full. This gets another.

        The compiler recurses, so it runs on a thread with far more stack than the trial had.
        """
        with ThreadPoolExecutor(1, "tokenshard-grammar") as thread, _STACK_LOCK:
            usual = threading.stack_size(4 * TRIAL_STACK_BYTES)
            try:
                start = thread.submit(self._compile)
            finally:
                threading.stack_size(usual)
        self.start = start.result()


class CompiledGrammars:
    """Compiles grammars on threads of its own, so that no step waits for a compilation."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "tokenshard-grammar")
        self._compiler: Future[Compiler]
        self._compiling: dict[str, Future[_Compiled]] = {}
        self._compiled: dict[str, _Compiled] = {}

    def __getitem__(self, grammar: str) -> _Compiled:
        return self._compiled[grammar]

    def update(self, update: GrammarUpdate, wait: float) -> list[str]:
        """The grammars that have become ready, after up to `wait` seconds for one to do so."""
        if update.vocabulary:
            self._compiler = self._threads.submit(_new_compiler, update.vocabulary)
        for grammar in update.drop:
            del self._compiled[grammar]
        for grammar in update.compile:
            compile = functools.partial(self._compile, grammar)
            self._compiling[grammar] = self._threads.submit(_Compiled, compile)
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

    grammar: _Compiled
    prompt_length: int
    tokens: list[int]  # may end in drafts, which the next step overwrites if they were rejected
    matcher: "Matcher | None" = None  # catches up whenever this rank owns one of the rows

    def fill(self, length: int, certain: int, masks: np.ndarray) -> tuple[list[int], str | None]:
        """Fill `masks` [rows, words] for the rows that follow `length`, `length + 1`, ... tokens.

        Tokens after the first `certain` are drafts. Returns for each row whether the output is
        complete, and why the grammar failed if that cut the list short.
        """
        from tokenshard.sampling.matching import GrammarError, MaskBudgetError

        # Other sequences may have filled the shared lexer, so only a new one's failure counts. One
        # of them may also have renewed the grammar already, which the second attempt finds.
        for attempt in range(3):
            if attempt == 2:
                self.grammar.renew()
            complete: list[int] = []
            try:
                self._match(length, certain, masks, complete)
            except GrammarError as error:
                # A matcher never recovers from an error, and a rejected draft may have caused this
                # one, so the next step starts a new matcher too.
                self.matcher, fault = None, f"structured_outputs: {error}"
                if isinstance(error, MaskBudgetError):
                    break
            else:
                return complete, None
        return complete, fault

    def _match(self, length: int, certain: int, masks: np.ndarray, complete: list[int]) -> None:
        matcher = self.matcher = self.matcher or self.grammar.start.copy()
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
        self.slow_masks: list[tuple[int, float]] = []  # as in `StepResult`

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
                began = time.thread_time()
                flags, fault = output.fill(length + first, certain, bitmaps[start:end])
                if (seconds := time.thread_time() - began) > count * _SLOW_MASK:
                    self.slow_masks.append((item, seconds))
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
