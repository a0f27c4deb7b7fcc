"""Random bits as a hash of seed and position, so that there is no generator state to lose."""

from torch import Tensor

# SplitMix64 (Steele, Lea and Flood, 2014). torch's int64 arithmetic wraps as it needs.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def noise(seeds: Tensor, positions: Tensor) -> Tensor:
    """64 bits per row, as int64. The seed is mixed first, so adjacent seeds share nothing."""
    return _mix(_mix(seeds + _GAMMA) + positions * _GAMMA)


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        bits = _xor_shift(bits, shift) * multiplier
    return _xor_shift(bits, 31)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    return bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))
