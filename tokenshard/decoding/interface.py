"""What a way of decoding provides. The worker's step calls these in order, on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tokenshard.kernels.interface import Batch
from tokenshard.kernels.sampling import History
from tokenshard.protocol.plan import StepPlan


@dataclass(frozen=True)
class Committed:
    """A step whose tokens are in place."""

    batch: Batch
    history: History  # of the sequences that drew tokens, up to the newest of each
    last_rows: Tensor  # int64 [sequences]: the row of the batch that gave each its newest token
    only_decodes: bool  # every row of the batch was sampled from


class Drafter(Protocol):
    """Guesses the next tokens. It can change how fast a request runs, but never its result.

    It runs on every rank, must propose the same ids on each, and reads nothing from the device.
    """

    def observe(self, step: Committed, hidden: Tensor) -> None:
        """See every step's rows and their final hidden states, before any state is forked."""

    def propose(self, step: Committed) -> tuple[Tensor, Tensor]:
        """Valid ids, int32 [sequences, drafts], and how many of each row are meant, as int32."""


class Decoder(Protocol):
    """A decoder holds the sequences' tokens on the device, and never reads them on the host."""

    feedback_words: int
    """The int32 words that the decoder needs from its sampler for each row, beside the record."""

    def inputs(self, plan: StepPlan) -> tuple[Tensor, Batch, *tuple[Tensor, ...]]:
        """The token ids [rows], the batch, and whatever else the model's forward pass takes."""

    def history(self, slots: Tensor, positions: Tensor) -> History:
        """What the sampler knows of the rows at these positions."""

    def commit(
        self,
        plan: StepPlan,
        batch: Batch,
        hidden: Tensor,
        records: Tensor,
        words: Sequence[int],
        feedback: Tensor | None,
    ) -> Committed | None:
        """Take the new tokens from the gathered records, and mark the rows that do not count.

        The plan's readouts lie end to end in `records`, and readout `i` takes `words[i]` of them.
        Returns what `propose` needs, if there is anything to propose.
        """

    def propose(self, step: Committed) -> None:
        """Put drafts after the newest tokens, once forked sequences have their state."""
