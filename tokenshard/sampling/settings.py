"""The sampling settings of the running sequences, kept by slot from when each one joins."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenshard.kernels.sampling import Filters, Penalties, SamplerTables
from tokenshard.kernels.transfer import upload
from tokenshard.protocol.plan import Join, RowKind, SequenceSettings
from tokenshard.protocol.records import RowFormat, output_format, prompt_format
from tokenshard.protocol.setup import WorkerSetup


class RequestSampling:
    """A request's settings and tables, which all its choices share.

    A table reaches the device only once a step asks for it.
    """

    def __init__(
        self, settings: SequenceSettings, setup: WorkerSetup, device: torch.device
    ) -> None:
        self.settings = settings
        self.params = params = settings.params
        self._device = device
        self._output_format = output_format(settings, setup)
        self._prompt_format = prompt_format(params, setup.spec.vocab_size)
        self.penalties = (
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        self.penalised = self.penalties != (1, 0, 0)
        self.extended = bool(settings.processors or settings.custom_sampler)

    def format(self, kind: RowKind) -> RowFormat:
        row_format = self._prompt_format if kind is RowKind.PROMPT else self._output_format
        assert row_format is not None
        return row_format

    @property
    def filters(self) -> tuple[float, float, int, float]:
        """Temperature, min_p, top_k and top_p, as `kernels.sampling.Filters` wants them."""
        params = self.params
        if self.settings.custom_sampler:
            return 1.0, 0.0, 0, 1.0
        # Far below 1e-300 the reciprocal overflows; far above it, float32 gaps already saturate.
        temperature = params.temperature and max(params.temperature, 1e-300)
        if params.trace_sampling_mask:
            return temperature, 0.0, 0, 1.0
        return temperature, params.min_p, params.top_k, params.top_p

    @functools.cached_property
    def constrained(self) -> bool:
        """Whether anything but penalties edits the scores."""
        tables = self.allowed_ids, self.bias_ids, self.end_ids, self.bad_words
        rules = self.settings.grammar, self.settings.thinking
        return self.extended or any(each is not None for each in (*rules, *tables))

    @functools.cached_property
    def allowed_ids(self) -> Tensor | None:
        return self._table(self.params.allowed_token_ids)

    @functools.cached_property
    def bias_ids(self) -> Tensor | None:
        return self._table(list(self.params.logit_bias or ()))

    @functools.cached_property
    def bias_values(self) -> Tensor | None:
        return self._table(list((self.params.logit_bias or {}).values()), np.float32)

    @functools.cached_property
    def end_ids(self) -> Tensor | None:
        return self._table(self.settings.end_ids if self.params.min_tokens else None)

    @functools.cached_property
    def bad_words(self) -> Tensor | None:
        """int64 [tokens, 2]: each word's tokens, last first, as (places before the last, id)."""
        words = self.settings.bad_word_ids
        return self._table([pair for word in words for pair in enumerate(reversed(word))])

    @functools.cached_property
    def listed_ids(self) -> Tensor | None:
        return self._table(self.params.logprob_token_ids, np.int32)

    def _table(self, values: Any, dtype: type[np.generic] = np.int64) -> Tensor | None:
        return upload(values, dtype, self._device) if values else None


class SlotSettings:
    def __init__(self, setup: WorkerSetup, device: torch.device) -> None:
        self._setup, self._device = setup, device
        self.requests: dict[int, RequestSampling] = {}

        def by_slot(values: int, dtype: torch.dtype) -> Tensor:
            """The last slot belongs to the rows that pad a step, which are greedy."""
            return torch.zeros(values, setup.config.max_num_seqs + 1, dtype=dtype, device=device)

        self._filters = by_slot(4, torch.float64)
        self._penalties = by_slot(3, torch.float32)
        self._filters[3].fill_(1)  # top_p
        self._penalties[0].fill_(1)  # repetition
        self._integers = by_slot(2, torch.int64)
        self.seeds, self._min_tokens = self._integers
        self.tables = SamplerTables(self._filters, self._penalties, self.seeds)

    def update(self, left: Sequence[int], joins: Sequence[Join]) -> None:
        for slot in left:
            self.requests.pop(slot, None)
        if not joins:
            return
        device, joined = self._device, []
        for join in joins:
            if isinstance(join.settings, int):
                self.requests[join.slot] = self.requests[join.settings]
            else:
                self.requests[join.slot] = RequestSampling(join.settings, self._setup, device)
            joined.append(self.requests[join.slot])
        integers = [(j.slot, j.seed, self.requests[j.slot].params.min_tokens) for j in joins]
        uploaded = upload(np.array(integers, np.int64).T, np.int64, device)
        self._integers.index_copy_(1, slots := uploaded[0], uploaded[1:])
        filters, penalties = [r.filters for r in joined], [r.penalties for r in joined]
        self._filters[:, slots] = upload(np.transpose(filters), np.float64, device)
        self._penalties[:, slots] = upload(np.transpose(penalties), np.float32, device)

    def filters(self, slots: Tensor) -> Filters:
        temperature, min_p, top_k, top_p = self._filters.index_select(1, slots)
        return Filters(temperature, min_p, top_k.long(), top_p)

    def penalties(self, slots: Tensor) -> Penalties:
        return Penalties(*self._penalties.index_select(1, slots))

    def min_tokens(self, slots: Tensor) -> Tensor:
        return self._min_tokens[slots]
