"""The stack that every family shares: embedding, blocks, final norm and head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from tokenshard.kernels.interface import Batch, Layer
from tokenshard.layers.context import Context
from tokenshard.layers.embedding import Embedding, LabelHead, LMHead, PositionEmbedding
from tokenshard.layers.linear import SplitInputLinear
from tokenshard.layers.norm import RMSNorm, Scale
from tokenshard.protocol.model import ModelSpec

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SCORE = "score.weight"  # the head of a model for sequence classification


class ResidualStream(NamedTuple):
    """What one block hands to the next. It stands for `residual + scale * x`.

    The sum is left to the next norm, which takes it in the same kernel.
    """

    x: Tensor  # [rows, hidden], or the ranks' blocks of that
    residual: Tensor | None = None  # [rows, hidden]
    scale: float = 1.0
    selected: Tensor | None = None  # int64 [rows, k]: the positions that the last indexer chose
    per_layer: Tensor | None = None  # [rows, layers * width]: an embedding for each layer
    # The projections whose keys and values later layers share, with a window and without.
    sliding_qkv: Tensor | None = None
    full_qkv: Tensor | None = None


class Block(Protocol):
    """One layer of the stack, in two halves, because only the first must run on every row."""

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        """Write the rows' state, such as keys and values. Returns what `finish` needs of them."""

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        """The rest of the layer. It may get only some rows of `cached`, each [rows, width]."""


class Mixer(Protocol):
    """Attention, or a recurrence in its place, in the two halves of a `Block`."""

    def cache(self, x: Tensor, batch: Batch) -> Sequence[Tensor]: ...

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class PreNormBlock:
    """The usual block: `h += scale * mixer(norm(h))`, and then `h += scale * mlp(norm(h))`."""

    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm
    mlp: Layer
    scale: float = 1.0

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        x, residual = self.mixer_norm.of_sum(stream.x, stream.residual, stream.scale)
        return residual, *self.mixer.cache(x, batch)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        residual, *rest = cached
        x, residual = self.mlp_norm.of_sum(self.mixer.finish(rest, batch), residual, self.scale)
        return ResidualStream(self.mlp(x), residual, self.scale)


@dataclass(frozen=True)
class SandwichBlock:
    """Each branch lies between two norms: `h += after(branch(before(h)))`."""

    before_mixer: RMSNorm
    mixer: Mixer
    after_mixer: RMSNorm
    before_mlp: RMSNorm
    mlp: Layer
    after_mlp: RMSNorm

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        x, residual = self.before_mixer.of_sum(stream.x, stream.residual, stream.scale)
        return residual, *self.mixer.cache(x, batch)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        residual, *rest = cached
        mixed = self.after_mixer(self.mixer.finish(rest, batch))
        x, residual = self.before_mlp.of_sum(mixed, residual)
        return ResidualStream(self.after_mlp(self.mlp(x)), residual)


@dataclass(frozen=True)
class ParallelBlock:
    """`h += mixer(norm(h)) + mlp(norm(h))`. Without `mlp_norm`, both branches share one norm."""

    context: Context
    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm | None
    mlp: Layer

    def cache(self, stream: ResidualStream, batch: Batch) -> Sequence[Tensor]:
        x, residual = self.mixer_norm.of_sum(stream.x, stream.residual, stream.scale)
        return residual, x, *self.mixer.cache(x, batch)

    def finish(self, cached: Sequence[Tensor], batch: Batch) -> ResidualStream:
        residual, x, *rest = cached
        dense = self.context.kept(self.mlp(self.mlp_norm(residual) if self.mlp_norm else x))
        both = self.context.kernels.add(self.mixer.finish(rest, batch), dense)
        return ResidualStream(both, residual)


class Transformer:
    def __init__(
        self,
        context: Context,
        spec: ModelSpec,
        blocks: Sequence[Block],
        norm: RMSNorm,
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        positions: PositionEmbedding | None = None,
    ) -> None:
        vocab, hidden = spec.vocab_size, spec.hidden_size
        self._kernels, self.blocks, self._norm = context.kernels, blocks, norm
        self._adapters = context.adapters
        self.embedding = Embedding(context, EMBEDDING, vocab, hidden)
        self._embedding_scale, self._positions = embedding_scale, positions
        # Scaling before the head keeps the logits a plain product, which captures rely on.
        self._scale = Scale(context, 1.0 if spec.score_head else logit_scale)
        self.head = (
            LabelHead(context, spec.head_weight, len(spec.score_head.labels), hidden)
            if spec.score_head
            else LMHead(context, spec.head_weight, vocab, hidden, spec.logit_cap)
        )
        # The second name of each tied tensor, mapped to its first.
        self.aliases: Mapping[str, str] = {HEAD: EMBEDDING} if spec.head_weight == EMBEDDING else {}

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Final hidden states [rows, hidden], from token ids [rows].

        The result may hold only `batch.read_rows`: see `Kernels.keep_read_rows`.
        """
        return self._run_blocks(self.embed(tokens, batch), batch)

    def embed(self, tokens: Tensor, batch: Batch) -> ResidualStream:
        """All that precedes `blocks`. A trainer calls this, each block and `hidden_states`."""
        learned = self._positions.joined(batch.positions) if self._positions else None
        return ResidualStream(self.embedding(tokens), learned, self._embedding_scale)

    def hidden_states(self, stream: ResidualStream) -> Tensor:
        """All that lies between the last block and the head."""
        return self._scale(_final_norm(self._norm, stream))

    def _run_blocks(self, stream: ResidualStream, batch: Batch) -> Tensor:
        *earlier, last = self.blocks
        for block in earlier:
            stream = block.finish(block.cache(stream, batch), batch)
        # Most rows of a prompt pass through the last block only to leave their state there.
        batch, cached = self._kernels.keep_read_rows(batch, *last.cache(stream, batch))
        if self._adapters:
            self._adapters.select(batch.slots)
        return self.hidden_states(last.finish(cached, batch))


@dataclass(frozen=True)
class MTPLayer:
    """A checkpoint's own draft layer, for multi-token prediction."""

    embedding: Embedding  # the model's
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    join: SplitInputLinear  # of the embedding and the hidden state, in that order
    block: Block
    norm: RMSNorm

    def __call__(self, tokens: Tensor, batch: Batch, hidden: Tensor) -> Tensor:
        """From the hidden state at a position and the next token, the state one further on."""
        embedded = self.embedding_norm(self.embedding(tokens))
        # The block's first norm adds the projection's two halves, as it would add a residual.
        x, residual = self.join(embedded, self.hidden_norm(hidden))
        cached = self.block.cache(ResidualStream(x, residual), batch)
        return _final_norm(self.norm, self.block.finish(cached, batch))


def _final_norm(norm: RMSNorm, stream: ResidualStream) -> Tensor:
    if stream.residual is None and stream.scale == 1:
        return norm(stream.x)
    return norm.of_sum(stream.x, stream.residual, stream.scale)[0]
