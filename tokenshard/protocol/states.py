"""The kinds of state that layers keep for a sequence. Each kind has a pool of its own."""

import math
from collections.abc import Mapping

import msgspec

from tokenshard.api.config import EngineConfig
from tokenshard.utils import cdiv

_TYPICAL_LENGTH = 256  # the fewest tokens in the cache for each recurrent state, if memory is short
_FEWEST_STATES = 4

STRIPES = 8
"""Latent attention sums a sequence in this many parts, which context parallelism deals to ranks."""


class Paged(msgspec.Struct, frozen=True, tag=True):
    """State for each token, such as keys and values, in blocks of `block_size` tokens."""

    window: int | None = None  # a token reads only this many of the latest positions
    lookahead: int = 0  # a drafter writes this many positions past the last computed token
    overrun: int = 0  # as in `DecodeShape`


class PerSequence(msgspec.Struct, frozen=True, tag=True):
    """One recurrent state for a whole sequence."""

    rollback: int = 0  # how many of the latest positions may be run again with other tokens
    kv_tokens: int = 0  # The model's keys and values of so many tokens take as much memory.


StateSpec = Paged | PerSequence


def pool_sizes(
    states: Mapping[str, StateSpec], num_blocks: int, config: EngineConfig
) -> dict[str, int]:
    """The blocks or entries in each pool of a cache of `num_blocks`."""
    if not num_blocks:
        return dict.fromkeys(states, 0)
    windows = [s.window or math.inf for s in states.values() if isinstance(s, Paged)]
    return {
        name: _blocks(state, num_blocks, max(windows), config)
        if isinstance(state, Paged)
        else _entries(state, num_blocks, config)
        for name, state in states.items()
    }


def _blocks(state: Paged, num_blocks: int, longest_window: float, config: EngineConfig) -> int:
    """The state that is kept longest gets them all.

    A shorter window gets no more than its sequences can hold at once, with two steps in flight,
    which leaves more memory for the rest.
    """
    size = config.block_size
    if state.window and state.window < longest_window:
        held = state.window + state.lookahead + 2 * state.overrun
        windows = config.max_num_seqs * (cdiv(held, size) + 2)
        num_blocks = min(num_blocks, windows + 2 * cdiv(config.max_num_batched_tokens, size))
    return num_blocks + cdiv(state.lookahead, size)


def _entries(state: PerSequence, num_blocks: int, config: EngineConfig) -> int:
    """One for each sequence that the blocks are likely to hold, and some more for snapshots.

    Where they share a budget with the blocks they take no more than half of it, unless no
    sequence is long enough to need the other half.
    """
    with_snapshots = state.kv_tokens * 5 // 4 if config.enable_prefix_caching else state.kv_tokens
    length = _TYPICAL_LENGTH if config.num_kv_blocks else max(_TYPICAL_LENGTH, with_snapshots)
    length = min(length, config.max_model_len or length)
    sequences = max(_FEWEST_STATES, cdiv(num_blocks * config.block_size, length))
    sequences = min(sequences, config.max_num_seqs)
    return sequences + (max(2, sequences // 4) if config.enable_prefix_caching else 0)
