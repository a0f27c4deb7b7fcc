"""The sampler's logprobs of drawn tokens, from their hidden states, a tile of tokens at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tokenshard.api.params import FLOAT32_TINY
from tokenshard.kernels.sampling import SamplingKernels
from tokenshard.sampling import scores as sampler_scores
from tokenshard.training.draws import Draws, find_tokens
from tokenshard.training.exact.autograd import with_formula, with_gradients

Head = Callable[[Tensor, Tensor | None], Tensor]
"""From hidden states to the logits of these ascending ids, or of the whole vocabulary."""


class Scorer(NamedTuple):
    kernels: SamplingKernels
    head: Head
    vocab: int
    draws: Draws
    wants_entropy: bool

    def __call__(self, hidden: Tensor) -> list[Tensor]:
        """Each token's logprob, and if wanted the entropy of its raw logits at its temperature.

        A tile's logits are as large as the head's gradient, which each tile makes anyway. All but
        the last tile's are made again in the backward pass.
        """
        size = hidden.shape[1]
        # A rank with no token to score still joins the others in the backward pass.
        *earlier, last = enumerate(hidden.split(size))
        again = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        tiles = [again(self._score, part, index * size) for index, part in earlier]
        tiles.append(self._score(last[1], last[0] * size))
        return [torch.cat(column) for column in zip(*tiles, strict=True)]

    def _score(self, hidden: Tensor, start: int) -> tuple[Tensor, ...]:
        own = slice(start, start + len(hidden))
        temperatures = self.draws.temperatures[own]
        whole = None
        if self.wants_entropy or not self.draws.masks or not len(hidden):
            whole = self.head(hidden, None)
        if self.draws.masks and len(hidden):
            scores, places = self._within_masks(hidden, whole, own)
        else:
            assert whole is not None
            scores, places = self._unmasked(whole, own), self.draws.tokens[own]
        logprobs = self._normalise(scores, places, temperatures)
        if not self.wants_entropy:
            return (logprobs,)
        return logprobs, with_formula(_entropy, _entropy, whole, temperatures)

    def _within_masks(
        self, hidden: Tensor, whole: Tensor | None, own: slice
    ) -> tuple[Tensor, Tensor]:
        """Each mask's scores, padded with minus infinity, and where its token is among them."""
        assert self.draws.masks is not None
        all_ids, all_offsets = self.draws.masks
        offsets = all_offsets[own.start : own.stop + 1]
        ids, sizes = all_ids[offsets[0] : offsets[-1]], offsets.diff()
        rows = torch.repeat_interleave(sizes)
        if whole is None:  # A logit depends on its own row of the head alone.
            columns, column_of = ids.unique(return_inverse=True)
            logits = self.head(hidden, columns)[rows, column_of]
        else:
            logits = whole[rows, ids]
        edited = self.draws.edit(logits, own.start + rows, ids, self.vocab)
        places = torch.arange(len(ids), device=ids.device) - (offsets - offsets[0])[rows]
        padded = edited.new_full((len(sizes), int(sizes.max())), -math.inf)
        is_token = find_tokens(self.draws.tokens[own], rows, ids, own.start)
        return padded.index_put((rows, places), edited), places[is_token]

    def _unmasked(self, logits: Tensor, own: slice) -> Tensor:
        draws = self.draws
        if len(ids := draws.editable_ids()):
            tokens = torch.arange(own.start, own.stop, device=ids.device)
            rows, columns = torch.cartesian_prod(tokens, ids).unbind(1)
            edited = draws.edit(logits[:, ids].flatten(), rows, columns, self.vocab)
            logits = logits.index_copy(1, ids, edited.view(len(tokens), len(ids)))
        if (banned := draws.undrawable(self.vocab)) is None:
            return logits
        return logits.masked_fill(banned[draws.turns[own]], -math.inf)

    def _normalise(self, scores: Tensor, places: Tensor, temperatures: Tensor) -> Tensor:
        """The sampler sums a row's mass as integers, so the order of its scores does not matter."""

        def kernel(scores: Tensor) -> Tensor:
            ranking = self.kernels.rank(scores, None, temperatures, places.int()[:, None], 0)
            return sampler_scores.logprobs(ranking.scores, ranking, temperatures)[:, 0]

        def gradients(grad: Tensor, needed: Sequence[bool], scores: Tensor) -> list[Tensor]:
            scale = temperatures.clamp(min=FLOAT32_TINY).float()[:, None]
            shares = (scores - scores.amax(1, keepdim=True)).div_(scale).exp_()
            shares /= -shares.sum(1, keepdim=True)
            shares.scatter_add_(1, places[:, None], torch.ones_like(scale))
            return [shares.mul_(grad[:, None] / scale)]

        return with_gradients(kernel, gradients, scores)


def _entropy(logits: Tensor, temperatures: Tensor) -> Tensor:
    logprobs = (logits / temperatures.float()[:, None]).log_softmax(1)
    return -(logprobs.exp() * logprobs).sum(1)
