"""Computes the KL divergence, and related figures, between two models' rows of logits."""

import torch
from torch import Tensor

from tokenshard.protocol.probes import ProbeOutput

FIGURES = (
    ProbeOutput("kld", "float32"),
    ProbeOutput("reference_logprob", "float32"),
    ProbeOutput("candidate_logprob", "float32"),
    ProbeOutput("reference_top", "int32"),
    ProbeOutput("candidate_top", "int32"),
)

# How many logits are widened to float64 at once: few enough to stay in a CPU's cache, and on a GPU
# enough to keep the device busy.
_BLOCK_VALUES = {"cpu": 2**19, "cuda": 2**23}


def compare(reference: Tensor, candidate: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    """Computes the `FIGURES` of logits [rows, vocab] that predict `tokens` [rows].

    A small KL is the difference of two large sums, so the sums are in float64. Both sides go
    through the same operations, and so equal rows give exactly 0.
    """
    rows = max(1, _BLOCK_VALUES[reference.device.type] // reference.shape[1])
    blocks = reference.split(rows), candidate.split(rows), tokens.long().split(rows)
    figures = [_compare(*block) for block in zip(*blocks, strict=True)]
    return {name: torch.cat([block[name] for block in figures]) for name in figures[0]}


def _compare(reference: Tensor, candidate: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    log_p, log_q = (side.log_softmax(1, dtype=torch.float64) for side in (reference, candidate))
    figures = {
        "reference_logprob": log_p.gather(1, tokens[:, None])[:, 0].float(),
        "candidate_logprob": log_q.gather(1, tokens[:, None])[:, 0].float(),
        "reference_top": reference.argmax(1).int(),
        "candidate_top": candidate.argmax(1).int(),
    }
    log_ratio = torch.sub(log_p, log_q, out=log_q)
    return figures | {"kld": log_ratio.mul_(log_p.exp_()).sum(1).clamp_(min=0).float()}
