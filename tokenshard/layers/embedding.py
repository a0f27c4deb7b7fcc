"""The embeddings, and the head."""

import torch
from torch import Tensor

from tokenshard.collectives.columns import span, to_owners
from tokenshard.kernels.lora import Product
from tokenshard.layers.adapters import Term, sliced_site
from tokenshard.layers.context import Context
from tokenshard.layers.linear import Columns, projection, replicated_logits
from tokenshard.weights.parameters import Table, TensorSlice


class Embedding:
    """Split by hidden columns, so that the ranks' parts are joined and never added."""

    def __init__(self, context: Context, weight: str, vocab: int, hidden: int) -> None:
        self._context, self._widths = context, context.widths(hidden)
        index = slice(None), context.own_columns(hidden)
        self._table = context.add(Table(TensorSlice.of(weight, (vocab, hidden), *index)))
        # To an adapter this is a product with one-hot rows, whose weight is the table transposed.
        transposed = TensorSlice.of(weight, (hidden, vocab), index[1])
        self._term = Term(context.adapters, sliced_site([transposed], Product.EMBEDDING))

    def __call__(self, tokens: Tensor) -> Tensor:
        """May return the ranks' blocks, as `Context.all_gather_blocks` does."""
        return self._context.all_gather_blocks(self._own_columns(tokens), self._widths)

    def joined(self, tokens: Tensor) -> Tensor:
        """The embeddings as [rows, hidden], which every kernel accepts."""
        return self._context.all_gather(self._own_columns(tokens), self._widths)

    def _own_columns(self, tokens: Tensor) -> Tensor:
        width = self._widths[self._context.group.rank]
        rows = self._context.kernels.run_torch(self._look_up, tokens, width)
        return self._term.add_to(rows, tokens)

    def _look_up(self, tokens: Tensor) -> Tensor:
        """The CPU holds the table as it came, so its rows are rounded to the model's dtype here."""
        return self._table(tokens).to(self._context.model_dtype).to(self._context.dtype)


class PositionEmbedding(Embedding):
    def __init__(self, context: Context, weight: str, positions: int, hidden: int) -> None:
        super().__init__(context, weight, positions, hidden)
        self._last = positions - 1

    def _look_up(self, tokens: Tensor) -> Tensor:
        """A draft may run past the last position, and its row is then never used."""
        return super()._look_up(tokens.clamp(max=self._last))


class LMHead:
    """Each rank computes the float32 logits of its slice of the vocabulary."""

    def __init__(
        self, context: Context, weight: str, vocab: int, hidden: int, soft_cap: float | None = None
    ) -> None:
        self._kernels, self._soft_cap = context.kernels, soft_cap
        self._group, self._widths = context.group, context.widths(vocab)
        mine = Columns(weight.removesuffix(".weight"), vocab, context.own_columns(vocab))
        self.product = projection(
            context, hidden, [mine], output_dtype=torch.float32, module="lm_head"
        )

    def __call__(self, hidden: Tensor, owned: list[int] | None) -> Tensor:
        """Whole rows of logits: this rank's, if `owned` has each rank's row count, or else all."""
        logits = self.product(hidden)
        if self._soft_cap:
            logits = self._kernels.soft_cap(logits, self._soft_cap)
        return to_owners(self._group, logits, self._widths, owned)

    def argmax(self, hidden: Tensor) -> Tensor:
        """Each row's most likely token, as int32 [rows] on every rank."""
        best, ids = self.product(hidden).max(dim=1)
        ids = ids.int() + sum(self._widths[: self._group.rank])
        if self._group.size == 1:
            return ids
        found = self._group.all_gather(torch.stack([best.view(torch.int32), ids]))
        winners = found[:, 0].view(torch.float32).argmax(dim=0, keepdim=True)
        return found[:, 1].gather(0, winners)[0]


class LabelHead(LMHead):
    """A head with a logit for each label. These may be fewer than the ranks, so it is not split."""

    def __init__(self, context: Context, weight: str, labels: int, hidden: int) -> None:
        self._rank = context.group.rank
        self.product = replicated_logits(context, weight.removesuffix(".weight"), hidden, labels)

    def __call__(self, hidden: Tensor, owned: list[int] | None) -> Tensor:
        logits = self.product(hidden)
        return logits if owned is None else logits[span(owned, self._rank)]
