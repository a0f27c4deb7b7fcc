"""The short causal convolution of recurrent layers."""

import triton
import triton.language as tl
from torch import Tensor

from tokenshard.kernels.activation import Curve
from tokenshard.kernels.cuda import runtime
from tokenshard.kernels.cuda.activation import curved
from tokenshard.kernels.interface import Batch
from tokenshard.kernels.recurrent import ConvState

TILE = tl.constexpr(512)


@runtime.kernel("x", "weight", "inputs", "out")
def _convolve(
    x: tl.tensor,  # [rows, CHANNELS], as is `out`
    weight: tl.tensor,  # float32 [TAPS, CHANNELS]
    bias: tl.tensor,  # float32 [CHANNELS], or None
    inputs: tl.tensor,  # [entries, RING, CHANNELS]
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    entries: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CURVE: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = channel < CHANNELS
    slot, position = tl.load(slots + row), tl.load(positions + row)
    ring = inputs + tl.load(entries + slot).to(tl.int64) * (RING * CHANNELS) + channel
    total = tl.zeros((TILE,), tl.float32)
    if bias is not None:
        total = tl.load(bias + channel, inside, 0.0)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        in_batch = tl.load(slots + row - back, row >= back, -1) == slot
        # How many channels to read at this tap. Positions before 0 count as zeros.
        existing = tl.where(position >= back, CHANNELS, 0)
        from_batch, from_ring = tl.where(in_batch, existing, 0), tl.where(in_batch, 0, existing)
        fresh = tl.load(x + (row - back) * CHANNELS + channel, channel < from_batch, 0.0)
        kept = tl.load(ring + (position + RING - back) % RING * CHANNELS, channel < from_ring, 0.0)
        earlier = fresh.to(tl.float32) + kept.to(tl.float32)
        total += earlier * tl.load(weight + tap * CHANNELS + channel, inside, 0.0)
    tl.store(out + row * CHANNELS + channel, curved(total, CURVE), inside)


@runtime.kernel("x", "inputs")
def _keep_inputs(
    x: tl.tensor,  # all as in `_convolve`
    inputs: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    entries: tl.tensor,
    rows: tl.int32,
    CHANNELS: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + row)
    if tl.load(slots + row + RING, row + RING < rows, -1) == slot:
        return  # A later row of the sequence takes this place in the ring.
    wanted = channel < CHANNELS
    place = tl.load(entries + slot).to(tl.int64) * RING + tl.load(positions + row) % RING
    tl.store(
        inputs + place * CHANNELS + channel, tl.load(x + row * CHANNELS + channel, wanted), wanted
    )


def causal_conv(
    x: Tensor,
    weight: Tensor,
    batch: Batch,
    state: ConvState,
    bias: Tensor | None = None,
    curve: Curve = Curve.SILU,
) -> Tensor:
    x, (rows, channels) = runtime.align(x), x.shape
    out, grid = x.new_empty(rows, channels), (rows, triton.cdiv(channels, TILE.value))
    where = batch.slots, batch.positions, state.entries
    sizes = {"CHANNELS": channels, "RING": state.inputs.shape[1]}
    rest = weight, bias, state.inputs, out, *where
    runtime.launch(_convolve, grid, x, *rest, TAPS=len(weight), CURVE=curve.name, **sizes)
    # Inputs are saved by a second kernel, so that none replaces an input that some row has yet to
    # read.
    runtime.launch(_keep_inputs, grid, x, state.inputs, *where, rows, **sizes)
    return out
