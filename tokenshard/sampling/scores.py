"""The scores that a row reports. Only the few wanted columns are ever widened or normalised."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.interface import Kernels
from tokenshard.kernels.sampling import Draw, Ranking
from tokenshard.kernels.transfer import upload
from tokenshard.protocol.records import RowFormat, Status, first_prompt_row
from tokenshard.sampling.rows import Rows

_FLOAT32_MAX = torch.finfo(torch.float32).max


def report(
    kernels: Kernels,
    scores: Tensor,
    kept: Tensor | None,
    temperature: Tensor,
    tokens: Tensor,
    rows: Rows,
    row_format: RowFormat,
) -> dict[str, Tensor]:
    """The score outputs of rows that share a format, and the status of the scores behind them."""
    ids, k = tokens[:, None], row_format.listed or 0
    if row_format.listed_by_id:
        listed = torch.cat([e.values for e in rows.entries(lambda request: request.listed_ids)])
        ids, k = torch.cat([ids, listed.view(len(ids), -1)], dim=1), 0
    elif row_format.given:
        ids = torch.cat([ids, _given_ids(rows, row_format.given)], dim=1)

    ranking = kernels.rank(scores, kept, temperature, ids.contiguous(), k)
    values = torch.cat([ranking.scores, ranking.top_scores], dim=1)
    if row_format.normalised:
        values = logprobs(values, ranking, temperature)
    else:
        values = _saturate(values.double() / temperature[:, None], values)
    own, named, best = values.split([1, ids.shape[1] - 1, k], dim=1)

    columns = {"status": status(ranking.peak), "score": own, "rank": ranking.ranks[:, 0]}
    if row_format.listed_by_id:
        ranks = ranking.ranks[:, 1:]
        return columns | {"top_ids": ids[:, 1:], "top_scores": named, "top_ranks": ranks}
    places = torch.arange(1, k + 1, dtype=torch.int32, device=ids.device)
    if k:  # among equal scores, a listed token has the rank that the list gives it
        place = ((ranking.top_ids == ids[:, :1]) * places).amax(dim=1)
        columns["rank"] = torch.where(place > 0, place, columns["rank"])
    return columns | {
        "top_ids": ranking.top_ids,
        "top_scores": best,
        "top_ranks": places * (ranking.top_ids >= 0),
        "given_scores": named,
    }


def logprobs(values: Tensor, row: Draw | Ranking, temperature: Tensor) -> Tensor:
    """Normalise `values` [rows, n], with the same gaps that the kernels weigh."""
    gaps = (values.double() - row.peak[:, None].double()) * temperature[:, None].reciprocal()
    return _saturate(gaps, values) - row.log_mass[:, None]


def status(peak: Tensor) -> Tensor:
    """int32 [rows]: whether each row has a distribution at all."""
    return (peak.isnan() * Status.NOT_FINITE.value + peak.isneginf() * Status.EMPTY.value).int()


def _saturate(scaled: Tensor, values: Tensor) -> Tensor:
    """Clamp to float32's range, so that minus infinity means masked at any temperature."""
    return (
        scaled.clamp(-_FLOAT32_MAX, _FLOAT32_MAX).float().masked_fill(values.isneginf(), -math.inf)
    )


def _given_ids(rows: Rows, width: int) -> Tensor:
    ids = []
    for segment, place in rows.each():
        params = segment.request.params
        assert params.prompt_logprob_token_ids is not None
        index = (
            first_prompt_row(params) + segment.start + place - (params.prompt_logprob_start or 0)
        )
        given = params.prompt_logprob_token_ids[index] if index >= 0 else []
        ids.append(given + [-1] * (width - len(given)))
    return upload(ids, np.int32, rows.device)
