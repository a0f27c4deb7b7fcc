"""What `capture` and `kld` ask of the workers, beyond anything that a user's request can."""

import msgspec
import numpy as np

from tokenshard.schema.config import DType


class ReferenceHead(msgspec.Struct, frozen=True, kw_only=True):
    """The output head of a captured model, which turns its hidden states back into its logits."""

    path: str  # of a safetensors file that every node sees, with `weight` [vocab, hidden]
    vocab_size: int  # the leading ids that are compared
    hidden_size: int
    dtype: DType  # that the captured model computed in


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """Adds `records.PROBE_OUTPUTS` to a request's traced rows."""

    hidden: int = 0  # the model's hidden size, to report each row's final hidden state
    reference: np.ndarray | None = None  # float32 [traced tokens, hidden]: states to compare with
