"""What stands in the sampler's place for a model that ends in a score head."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokenshard.protocol.records import Status
from tokenshard.sampling.rows import Rows
from tokenshard.sampling.sampler import Sampled


def report_scores(logits: Tensor, rows: Rows, masks: None = None) -> Iterator[Sampled]:
    """Nothing is drawn from `logits` [rows, labels]. A row's token only ends its sequence."""
    status = (~logits.isfinite().all(dim=1)).int() * Status.NOT_FINITE.value
    columns = {"status": status, "token": torch.zeros_like(status), "logits": logits}
    if rows.segments:  # All rows have one format, but a rank may own none.
        yield Sampled(rows.segments[0].format, columns, {})
