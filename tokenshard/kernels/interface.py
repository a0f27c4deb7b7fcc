"""What a kernel backend provides.

Two rules hold for every operation:

- **Exact.** The bits of an output element depend on that element's own inputs alone: never on the
  other rows, on how a sequence was chunked, on the KV block size, or on which other columns or
  heads this rank holds.
- **No host sync.** An operation never reads a device tensor on the host.

Tensors are on the backend's device and contiguous unless stated. Activations have the model's
dtype (always float32 on the CPU), and sums are taken in float32. Any row count may be zero.

An operation that "consumes" an argument may overwrite it. The caller goes on with the result, so a
backend is free to leave the argument alone, as autograd would require.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenshard.kernels.activation import Activation, Curve
from tokenshard.kernels.latent import LatentKernels
from tokenshard.kernels.lora import LoRAKernels
from tokenshard.kernels.quantised import QuantisedWeight, Weight
from tokenshard.kernels.recurrent import ConvState, DeltaState, DeltaWeights, MambaWeights
from tokenshard.kernels.rounding import Rounding
from tokenshard.kernels.sampling import SamplingKernels
from tokenshard.kernels.tokens import SampledRows, TokenTable

Layer = Callable[[Tensor], Tensor]
"""Maps [rows, in_features] to [rows, out_features]."""

Work = Callable[[], Tensor]
"""Calls a backend's operations, and nothing else that computes, on buffers that never move."""

Replay = Callable[[int], Tensor]
"""Runs recorded work on this many rows of its buffers. The next replay overwrites the result."""

Capture = Callable[[Work], Replay]
"""Records work that has run before, torch's calls included, with no wait and without running it."""


class Linear(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def silu_mul(self, x: Tensor) -> Tensor:
        """The bits of `Kernels.activate(self(x), Activation.SILU)`, perhaps with a launch less."""

    def fill(self, weight: Weight) -> None:
        """Overwrite the weight with one of the same shape and layout, in the same memory."""

    def unpack(self) -> Weight:
        """The weight that this was prepared from."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Where each row of a forward pass stands. A sequence's rows are adjacent and in order."""

    slots: Tensor  # int64 [rows]: the row's sequence, as an index into a cache's block tables
    positions: Tensor  # int64 [rows]
    row_starts: Tensor  # int64 [sequences + 1]: each sequence's first row, then the row count
    max_rows: int  # the most rows that one sequence has
    max_length: int  # greater than every position
    # The rows whose final hidden states are read, ascending. An empty list means all rows.
    read_rows: list[int] = field(default_factory=list)
    # A backend caches here what it works out once for all layers. So a batch serves only one set of
    # positions.
    shared: dict[Any, Any] = field(default_factory=dict, init=False)


@dataclass(frozen=True, slots=True)
class Heads:
    """One rank's attention heads. Query head `h` reads KV head `(h + offset) // group`."""

    queries: int
    kv: int
    dim: int  # any even size
    group: int  # query heads per KV head in the whole model
    offset: int  # query heads of this rank's first KV head that earlier ranks hold


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's paged cache. Whatever was not written for this sequence may hold NaN."""

    keys: Tensor  # [blocks, *Kernels.block_shapes()[0]]
    values: Tensor  # [blocks, *Kernels.block_shapes()[1]]
    # Entries past a sequence's end, and those before its sliding window, are stale.
    block_tables: Tensor  # int32 [slots, max_blocks]
    block_size: int  # a multiple of 16
    scales: Tensor | None = None  # if it holds codes: see `kernels.cache_formats`


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """RMS norm of each query and key head, before the rotation.

    If it `spans_heads`, one norm covers all the model's query heads, and one all its key heads.
    Those two weights are then [this rank's heads * head_dim].
    """

    query_weight: Tensor  # float32 [head_dim]
    key_weight: Tensor  # float32 [head_dim]
    eps: float
    value_weight: Tensor | None = None  # float32 [head_dim], if values are normed too
    spans_heads: bool = False


@dataclass(frozen=True, slots=True)
class Canvases:
    """The sequences whose rows are a diffusion model's canvas. A batch holds a canvas whole."""

    starts: Tensor  # int64 [slots]: the canvas's first position, or -1 if the slot runs causally
    length: int


@dataclass(frozen=True, slots=True)
class Routes:
    """Each row's `k` experts. Row `r`'s `i`-th is called choice `r * k + i`."""

    experts: Tensor  # int32 [rows, k], best first
    weights: Tensor  # float32 [rows, k]
    order: Tensor  # int32 [rows * k]: the choices, grouped by ascending expert
    ends: Tensor  # int32 [experts]: where each expert's group ends in `order`, if there are rows


@dataclass(frozen=True, slots=True)
class SigmoidRouter:
    """Experts rank by the sigmoid of their logit plus `bias`, and weigh by the sigmoid alone.

    They lie in `groups` equal runs, which rank by the sum of their two best experts. Only the best
    `top_groups` are chosen from. A tie goes to the earlier group.
    """

    bias: Tensor  # float32 [experts]
    groups: int
    top_groups: int
    scale: float  # multiplies the weights


class GroupedLinear(Protocol):
    """Like `Linear`, but each of a row's choices meets the matrix of its own expert."""

    def __call__(self, x: Tensor, routes: Routes) -> Tensor: ...

    def fill(self, weight: Weight) -> None: ...

    def unpack(self) -> Weight: ...


class GatedExperts(GroupedLinear, Protocol):
    def unfused(self, x: Tensor, routes: Routes) -> Tensor:
        """The products alone: the gates of all a row's choices, if any, and then their ups.

        `Kernels.activate` turns that into the bits of `self(x, routes)`.
        """


class Kernels(LatentKernels, LoRAKernels, SamplingKernels, Protocol):
    """A backend is a module with these functions."""

    REPLAYS_FEWER_ROWS: bool
    """Whether a replay can run fewer rows than were recorded. If not, the caller pads them."""

    def record(self, works: Sequence[Work], device: torch.device) -> list[Replay]:
        """A replay for each work. No two may run at once, so they can share memory.

        Recording plans the buffers: each operation's output gets a fixed place, which later
        operations reuse once nothing refers to it. A replay holds the addresses of the weights
        and caches too, so their contents may change but they must not move.
        """

    def capturer(self, device: torch.device) -> Capture | None:
        """A way to add recordings one by one, if the backend has one. They share their memory."""

    def reads_blocks(self, width: int) -> bool:
        """Whether a `Linear`, `round_inputs` and the norms also take `x` as [blocks, rows, width].

        That is how an all-gather leaves the ranks' columns. It gives the bits of the joined `x`.
        The experts' down product then takes [blocks, rows, k * width], and `add` two such tensors.
        """

    def run_torch(self, function: Layer, x: Tensor, width: int) -> Tensor:
        """`function(x)`, as an operation that can be recorded. Collectives go through this.

        `function` treats rows alike and returns new activations [rows, width].
        """

    def keep_read_rows(self, batch: Batch, *tensors: Tensor) -> tuple[Batch, list[Tensor]]:
        """The batch and `tensors` [rows, width], cut to `batch.read_rows` if the backend can.

        Later operations run on these rows alone. They need not be adjacent, so they can attend to
        a cache but not advance a state. A replay looks at the list anew.
        """

    def multiplies_codes(self, weight: QuantisedWeight, roundings: Sequence[Rounding]) -> bool:
        """Whether this processor has a product of the weight's codes with those of its inputs.

        `roundings` are one layer's, or each expert's. The weight's row count plays no part.
        """

    def prepare_linear(
        self,
        weight: Weight,
        bias: Tensor | None,
        output_dtype: torch.dtype,
        *,
        codes: Rounding | None = None,
    ) -> Linear:
        """`x @ weight.T + bias`, for a float32, 16-bit or quantised `weight` [out, in].

        `bias` is float32 [out], and is read at each call. On CUDA, `x` has the dtype of `weight`.
        With `codes`, which `multiplies_codes` must allow, `x` is what `round_inputs` gives
        `as_codes` for that scheme. The same goes for the experts' products.
        """

    def round_inputs(
        self,
        x: Tensor,
        rounding: Rounding,
        scales: Tensor,
        width: int,
        routes: Routes | None = None,
        as_codes: bool = False,
    ) -> Tensor:
        """`x` with the first `width` columns of each row rounded, for a quantised product.

        `scales` (float32 [1, 2]) holds the scale and zero point of `rounding`. With `routes` it has
        a row for each expert, and the result is [rows, k * width]: each choice's input, rounded for
        its expert. `x` then has an input for each row, or one for each choice.
        `as_codes`, an input becomes its codes and scales, in a layout of the backend's own. All its
        columns must then be rounded.
        """

    def add_rms_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The `rms_norm` of `residual + scale * x`, and that sum. Consumes `residual`."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, groups: int = 1
    ) -> Tensor:
        """The RMS norm of each of a row's `groups` equal runs, times float32 `weight` [width].

        With float32 `bias` it is a layer norm: the mean is taken off first, and `bias` added last.
        """

    def mix_rows(
        self, x: Tensor, y: Tensor, factors: Tensor, batch: Batch, canvases: Canvases
    ) -> Tensor:
        """`a * x + b * y`. `factors` (float32 [4]) has a and b of causal rows, then of a canvas."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)`. Consumes the float32 `logits`."""

    def activate(self, x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
        """The activation of `x`. If it is gated and `up` is not given, `up` is x's second half."""

    def route(
        self,
        logits: Tensor,
        k: int,
        renormalise: bool,
        log: Tensor | None,
        sigmoid: SigmoidRouter | None = None,
    ) -> Routes:
        """Choose by float32 `logits` [rows, experts]: logit descending, then id ascending.

        NaN ranks as minus infinity. The weights are the softmax over all experts, or with
        `renormalise` over the chosen. `log` (int32 [rows or more, k]) gets a copy of the ids.
        With `sigmoid`, its scores take the place of the logits and of the softmax.
        """

    def scale_routes(self, routes: Routes, scales: Tensor) -> Routes:
        """Each choice's weight times its expert's entry of float32 `scales`. Consumes `routes`."""

    def prepare_experts_gate_up(
        self,
        weight: Weight,
        experts: int,
        activation: Activation,
        *,
        bias: Tensor | None = None,
        codes: Rounding | None = None,
    ) -> GatedExperts:
        """The activation of each choice's product, from [rows, in] to [rows, k * width].

        It also takes an input for each choice, as [rows, k * in].
        `weight` is [experts * activation.inputs * width, in]: expert after expert, and gate before
        up. `bias` is float32, with an entry for each row of `weight`, and is read at each call.
        """

    def prepare_experts_down(
        self,
        weight: Weight,
        experts: int,
        *,
        bias: Tensor | None = None,
        codes: Rounding | None = None,
    ) -> GroupedLinear:
        """The weighted sum of each row's `k` products, from [rows, k * in] to [rows, out].

        `weight` is [experts * out, in], and `bias` is added before a product is weighed. The order
        of a row's sum follows from its own routes.
        """

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """`x + y`."""

    def add_gated(self, x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
        """`x + sigmoid(gates) * y`, for float32 `gates` [rows, 1]."""

    def block_shapes(
        self, heads: Heads, block_size: int, dtype: torch.dtype
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of one block of keys and one of values, in a cache of `dtype`."""

    def head_squares(self, qkv: Tensor, heads: Heads) -> Tensor:
        """float32 [rows, queries + kv]: the sum of squares of each query head and key head."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        norm: HeadNorm | None,
        heads: Heads,
        batch: Batch,
        cache: KVCache,
        squares: Tensor | None = None,
        query_scales: Tensor | None = None,
    ) -> Tensor:
        """Rotate queries and keys, cache keys and values, and return the queries.

        `qkv` is [rows, (queries + 2 * kv) * dim] and the result [rows, queries * dim]. `rotary` is
        float32 [positions, n], cosines then sines. A head's first `n` elements rotate, each `i`
        with `i + n / 2`. Without `rotary`, nothing rotates.

        A norm that spans heads takes `squares`, the `head_squares` of all the model's heads.
        `query_scales` (float32 [positions]) multiplies the rotated queries. With no KV heads in
        `heads` and in `cache`, it only gives the queries.
        """

    def attention(
        self,
        queries: Tensor,
        heads: Heads,
        scale: float,
        batch: Batch,
        cache: KVCache,
        window: int | None,
        canvases: Canvases | None = None,
        sinks: Tensor | None = None,
        soft_cap: float | None = None,
    ) -> Tensor:
        """Causal attention over the last `window` positions or all, with scores times `scale`.

        Every row of a canvas sees the whole canvas, and what its first row would see before it.
        With `soft_cap`, a scaled score becomes `soft_cap * tanh(score / soft_cap)`. `sinks`
        (float32 [queries]) gives each head one more score, whose value is zero.
        """

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        batch: Batch,
        state: ConvState,
        bias: Tensor | None = None,
        curve: Curve = Curve.SILU,
    ) -> Tensor:
        """`curve` of each channel's filter over the last positions of `x` [rows, channels].

        `weight` is float32 [taps, channels], with the newest position's tap last. `bias` is
        float32 [channels].
        """

    def gated_delta(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        heads: Heads,
        batch: Batch,
        state: DeltaState,
    ) -> Tensor:
        """The gated delta rule, token by token, and its gated norm: [rows, heads * value_dim].

        `heads.queries` counts value heads, which share the `heads.kv` key heads of size
        `heads.dim`. `qkv` holds all queries, keys and values, and `gates` all z, b and a. With q
        and k normalised, and q divided by the root of its size, a head's matrix S steps as

            S = S * exp(-exp(a_log) * softplus(a + dt_bias))
            S = S + outer(k, sigmoid(b) * (v - k @ S))
            output = rms_norm(q @ S) * norm * silu(z)
        """

    def mamba2(
        self,
        cbx: Tensor,
        gates: Tensor,
        weights: MambaWeights,
        heads: Heads,
        batch: Batch,
        state: DeltaState,
    ) -> Tensor:
        """Mamba-2's recurrence, token by token, and its gate: [rows, heads * value_dim].

        It is `gated_delta` without the correction: `cbx` holds all C, B and x in the places of
        queries, keys and values, and `gates` all z and dt. A head's matrix S steps as

            step = clamp(softplus(dt + dt_bias), *dt_limits)
            S = S * exp(-exp(a_log) * step) + outer(B, step * x)
            output = (C @ S + skip * x) * silu(z)
        """

    def next_rows(
        self, table: TokenTable, slots: Tensor, row_starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The tokens and positions of a `Batch`'s rows. Each slot's cursor moves past its rows."""

    def pad_batch(
        self, tokens: Tensor, batch: Batch, padded_tokens: Tensor, padded: Batch, padding_slot: int
    ) -> None:
        """Copy a batch into buffers with at least as many rows, and room for a sequence a row.

        Each further row is a sequence of token 0, at position 0 of `padding_slot`. Sequences that
        are still left over get no rows.
        """

    def commit_tokens(
        self, table: TokenTable, positions: Tensor, records: Tensor, sampled: SampledRows
    ) -> tuple[Tensor, Tensor]:
        """Append the tokens that count, and return each sequence's cursor and last row that does.

        A row becomes UNUSED in `records` if it had no draft, or else REJECTED unless each row
        before it is OK and drew the next row's input. A sequence whose first row failed stays.
        """
