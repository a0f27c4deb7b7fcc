"""Linear layers, over weights packed in column panels and kept at the checkpoint's width."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenshard import utils
from tokenshard.kernels.activation import Activation
from tokenshard.kernels.cpu import memory, quantised, stealing
from tokenshard.kernels.cpu.activation import activate, sigmoid
from tokenshard.kernels.cpu.bfloat16 import to_operands, to_words
from tokenshard.kernels.cpu.integer_tiles import row_words
from tokenshard.kernels.cpu.jit import HAS_BFLOAT16, cdiv, helper, inlined, share, threads
from tokenshard.kernels.cpu.recording import activations, launch, optional
from tokenshard.kernels.cpu.simd import ALL, LANES, first, load, store
from tokenshard.kernels.cpu.tiles import (
    PANEL_ROWS,
    PANEL_WIDTH,
    panel_tile,
    two_panel_row,
    widen_panel,
)
from tokenshard.kernels.interface import Linear
from tokenshard.kernels.quantised import QuantisedWeight, Weight
from tokenshard.kernels.rounding import Rounding

# A block of input rows has this size, so that it stays in L2 while the panels stream past.
_BLOCK_BYTES = 384 * 1024
# A block has at least this many tiles: reading long rows from L3 costs less than reading the
# weights from memory again.
_MIN_TILES = 4
# From this many tiles on, a quantised panel is widened once for all of them, and not by each.
_MIN_TILES_TO_WIDEN = 3
_STORED = {torch.float32: np.float32, torch.float16: np.int16, torch.bfloat16: np.int32}


@dataclass(frozen=True)
class Precision:
    """What a product does to its operands before it multiplies them."""

    rounds: bool = False  # whether operands are rounded to bfloat16
    pairs: bool = False  # whether they are held as pairs, for the bfloat16 instructions
    on_codes: bool = False  # whether they stay int8 codes, which are summed in int32, not float32

    def weights(self, weight: Tensor) -> Tensor:
        return weight.bfloat16() if self.rounds else weight


FLOAT32 = Precision()
# Without bfloat16 instructions, rounded floats give the same products for less work than pairs.
BFLOAT16 = Precision(rounds=True, pairs=HAS_BFLOAT16)
ON_CODES = Precision(on_codes=True)


def prepare_linear(
    weight: Weight,
    bias: Tensor | None,
    output_dtype: torch.dtype,
    precision: Precision = FLOAT32,
    *,
    codes: Rounding | None = None,
) -> Linear:
    if output_dtype != torch.float32:
        raise ValueError(f"the CPU's activations are float32, not {output_dtype}")
    return PackedLinear(weight, bias, ON_CODES if codes else precision)


class PackedMatrices:
    """The `count` matrices of one shape that make up a weight, each in panels of its own."""

    def __init__(
        self, weight: Weight, bias: Tensor | None, count: int, precision: Precision
    ) -> None:
        self._bias, self._count, self._precision = optional(bias), count, precision
        self._width, self._depth = len(weight) // count, weight.shape[1]
        self._input_width = row_words(self._depth) if precision.on_codes else self._depth
        self._like = weight[:0].clone()  # The layout, without any of the rows.
        self._panels = self._pack(weight)  # [count * panels in each, ...]

    def fill(self, weight: Weight) -> None:
        self._pack(weight, into=self._panels)

    def unpack(self) -> Weight:
        if isinstance(self._like, QuantisedWeight):
            return quantised.unpack(self._panels, self._like, self._precision.on_codes).map(
                self._unpad
            )
        return self._unpad(unpack(self._panels)[:, : self._depth])

    def _scratch(self) -> tuple[int, np.ndarray, np.ndarray]:
        """Whether inputs are rounded, and each thread's room for a block of them and for sums.

        The blocks are [threads, rows, words]. A row has an odd number of cache lines, so that the
        rows of a tile spread over L1's sets. The sums are [threads, 2, PANEL_ROWS, PANEL_WIDTH],
        for a gate and an up projection.
        """
        rounds, pairs = self._precision.rounds, self._precision.pairs
        words = (utils.cdiv(self._input_width, LANES * (1 + pairs)) | 1) * LANES
        rows = max(_MIN_TILES, _BLOCK_BYTES // (4 * PANEL_ROWS * words)) * PANEL_ROWS
        blocks = activations(threads() * rows, words).numpy()
        sums = activations(threads() * 2 * PANEL_ROWS, PANEL_WIDTH).numpy()
        return (
            int(rounds),
            blocks.view(np.uint32 if pairs else np.float32).reshape(-1, rows, words),
            sums.reshape(-1, 2, PANEL_ROWS, PANEL_WIDTH),
        )

    def _pack(self, weight: Weight, into: np.ndarray | None = None) -> np.ndarray:
        precision = self._precision
        if isinstance(weight, QuantisedWeight):
            flags = precision.rounds, precision.pairs, precision.on_codes
            return quantised.pack(weight.map(self._pad), *flags, into)
        return pack(self._pad(weight), precision, into)

    def _pad(self, rows: Tensor) -> Tensor:
        """Add rows of zeros to each matrix, to fill its last panel."""
        if not (spare := -self._width % PANEL_WIDTH):
            return rows.contiguous()
        stack = rows.unflatten(0, (self._count, self._width))
        return torch.nn.functional.pad(stack, (0, 0, 0, spare)).flatten(0, 1)

    def _unpad(self, rows: Tensor) -> Tensor:
        stack = rows.unflatten(0, (self._count, len(rows) // self._count))
        return stack[:, : self._width].flatten(0, 1).contiguous()


class PackedLinear(PackedMatrices):
    def __init__(self, weight: Weight, bias: Tensor | None, precision: Precision) -> None:
        super().__init__(weight, bias, 1, precision)

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, halves=1)

    def silu_mul(self, x: Tensor) -> Tensor:
        if self._width % (2 * PANEL_WIDTH):  # One panel has columns of both halves.
            return activate(self(x), Activation.SILU)
        return self._multiply(x, halves=2)

    def _multiply(self, x: Tensor, halves: int) -> Tensor:
        out = activations(len(x), self._width // halves)
        operands = out.numpy(), x.numpy(), self._panels, self._bias, halves, stealing.cursors()
        if isinstance(self._like, QuantisedWeight):
            launch(_quantised_matmul, len(x), *operands, *self._scratch(), self._room_to_widen())
        else:
            launch(_matmul, len(x), *operands, *self._scratch())
        return out

    def _room_to_widen(self) -> np.ndarray:
        """Each thread's room for a gate's and an up projection's panel. Codes are never widened."""
        pairs = self._precision.pairs
        steps = 0 if self._precision.on_codes else utils.cdiv(self._depth, 1 + pairs)
        room = activations(threads() * 2 * steps, PANEL_WIDTH).numpy()
        shape = threads(), 2, steps, PANEL_WIDTH
        return room.view(np.uint32 if pairs else np.float32).reshape(shape)


def pack(weight: Tensor, precision: Precision, into: np.ndarray | None = None) -> np.ndarray:
    """Whole panels of [out, in] as [panels, in, PANEL_WIDTH], which a tile reads in one stream.

    Numba has no 16-bit floats, so float16 is held as int16, and bfloat16 as int32 pairs of columns
    `j` and `j + PANEL_WIDTH / 2`: one shift and one mask then widen a whole panel row. Pairs
    along the depth are uint32.
    `into` is an earlier result for the same shape and dtype, which is written over.
    """
    weight = precision.weights(weight)
    is_ragged = precision.pairs and weight.shape[1] % 2
    padded = torch.nn.functional.pad(weight, (0, 1)) if is_ragged else weight
    if precision.pairs:  # torch cannot view a matrix without columns as another type.
        padded = padded.reshape(-1).view(torch.int32).view(len(padded), padded.shape[1] // 2)
    count, depth = len(padded) // PANEL_WIDTH, padded.shape[1]
    if padded.dtype == torch.bfloat16:
        panels = padded.view(count, 2, PANEL_WIDTH // 2, depth).permute(0, 3, 2, 1)
    else:
        panels = padded.view(count, PANEL_WIDTH, depth).transpose(1, 2)
    packed = memory.floats(padded.nbytes // 4) if into is None else into.reshape(-1)
    target = torch.from_numpy(packed).view(padded.dtype).view(panels.shape)
    # torch is slow to copy along an innermost axis of two, so each half of a pair goes alone.
    for half in range(2) if panels.ndim == 4 else [slice(None)]:
        target[..., half].copy_(panels[..., half])
    stored = packed.view(np.uint32 if precision.pairs else _STORED[padded.dtype])
    return stored.reshape(count, depth, PANEL_WIDTH * padded.itemsize // stored.itemsize)


def unpack(packed: np.ndarray) -> Tensor:
    """The inverse of `pack`, with any column that it added as padding."""
    if packed.dtype == np.uint32:
        pairs = torch.from_numpy(packed).view(torch.bfloat16).unflatten(2, (-1, 2))
        return pairs.transpose(1, 2).flatten(2).flatten(0, 1)
    dtype = next(dtype for dtype, stored in _STORED.items() if stored == packed.dtype)
    panels = torch.from_numpy(packed).view(dtype)
    if dtype == torch.bfloat16:
        panels = panels.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
    return panels.transpose(1, 2).flatten(0, 1)


@helper
def _matmul(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    halves: int,
    cursors: np.ndarray,
    rounds: int,
    blocks: np.ndarray,
    scratch: np.ndarray,
) -> None:
    block, sums = blocks[part], scratch[part]
    _by_blocks(part, out[:rows], x, panels, bias, halves, cursors, rounds, block, sums, None)


@inlined
def _by_blocks(
    part: int,
    out: np.ndarray,
    x: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    halves: int,
    cursors: np.ndarray,
    rounds: int,
    block: np.ndarray,
    sums: np.ndarray,
    widened: np.ndarray | None,
) -> None:
    """With two `halves`, the panels are a gate's and then an up projection's.

    An item of work is one panel of one block of rows. So threads divide a small step by its panels,
    and a large one mostly by its rows.
    """
    count, block_count, held = len(panels) // halves, cdiv(len(out), len(block)), -1
    while True:
        item = stealing.take(cursors, block_count * count, part)
        if item < 0:
            return
        number, panel = divmod(item, count)
        span = share(len(out), number, block_count)
        for row in range(len(span) if number != held else 0):
            to_operands(block[row], x[span.start + row], rounds)
        held, tiles = number, cdiv(len(span), PANEL_ROWS)
        for index in range(tiles):
            # Rows are dealt evenly: a last tile of a row or two would stall on its own sums.
            tile = share(len(span), index, tiles)
            for half in range(halves):
                weights = panels[half * count + panel]
                inputs, turn = block[tile.start :], (index, tiles, weights)
                if widened is not None:  # noqa: SIM102, since Numba prunes only a lone test.
                    if tiles >= _MIN_TILES_TO_WIDEN and widened.size:
                        if not index:
                            widen_panel(widened[half], weights)
                        panel_tile(sums[half], inputs, widened[half], len(tile), turn)
                        continue
                panel_tile(sums[half], inputs, weights, len(tile), turn)
            own = out[span.start + tile.start : span.start + tile.stop]
            _write(own, sums[:halves], bias, panel * PANEL_WIDTH)


@helper
def _quantised_matmul(
    part: int,
    parts: int,
    rows: int,
    out: np.ndarray,
    x: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    halves: int,
    cursors: np.ndarray,
    rounds: int,
    blocks: np.ndarray,
    scratch: np.ndarray,
    widened: np.ndarray,
) -> None:
    """Quantised panels arrive faster than one row can sum them, so a lone row takes two at once."""
    if rows > 1:
        room = blocks[part], scratch[part], widened[part]
        _by_blocks(part, out[:rows], x, panels, bias, halves, cursors, rounds, *room)
        return
    count = len(panels) // halves
    own, block, sums = share(count, part, parts), blocks[part], scratch[part]
    to_operands(block[0], x[0], rounds)
    for panel in range(own.start, own.stop, 2 // halves):
        second = count + panel if halves == 2 else min(panel + 1, own.stop - 1)
        two_panel_row(sums[0], block, panels[panel], panels[second])
        to_words(sums[1, 0], sums[0, 1])
        for index in range(2 // halves):
            column = (second if index else panel) * PANEL_WIDTH
            _write(out[:rows], sums[index : index + halves], bias, column)


@inlined
def _write(out: np.ndarray, sums: np.ndarray, bias: np.ndarray, start: int) -> None:
    """Add the bias to one tile of sums, or to a gate's and an up projection's, and store it."""
    width = out.shape[1]
    for column in range(start, min(start + PANEL_WIDTH, width), LANES):
        lanes = first(width - column)
        for row in range(len(out)):
            value = load(sums[0, row], column - start, ALL, 0.0)
            if len(bias):
                value = value + load(bias, column, lanes, 0.0)
            if len(sums) == 2:
                up = load(sums[1, row], column - start, ALL, 0.0)
                if len(bias):
                    up = up + load(bias, width + column, lanes, 0.0)
                value = value * sigmoid(value) * up
            store(out[row], column, lanes, value)
