"""Made-up steps for start-up. They run in KV block 0, at which every block table starts out."""

import msgspec

from tokenshard.api.params import LogprobsMode, SamplingParams
from tokenshard.collectives.columns import span, split
from tokenshard.protocol.plan import Chunk, Join, Readout, RowKind, SequenceSettings, StepPlan
from tokenshard.protocol.setup import WorkerSetup
from tokenshard.utils import cdiv
from tokenshard.workers.adapters import WARMUP

_EVERY_KERNEL = SamplingParams(
    seed=0,
    top_k=1,
    repetition_penalty=2.0,
    logprobs=1,
    logprobs_mode=LogprobsMode.RAW_LOGPROBS,
    return_sampling_mask=True,
)


def warmup_plans(setup: WorkerSetup) -> list[StepPlan]:
    """Steps that reach every kernel on every rank, so that no real step waits to compile."""
    kind, rows = setup.decode_shape.kind, setup.decode_shape.unit
    readouts = [Readout(0, kind, 0, rows, owner, 0) for owner in range(setup.samplers)]
    join = _join_at_canvas if setup.diffusion else _join
    # Without a constraint, a fused sampler or a graph may take the separate kernels' place.
    constrained = msgspec.structs.replace(_EVERY_KERNEL, allowed_token_ids=[0])
    return [
        _plan([join(0, params)], [Chunk(0, rows)], readouts, max_length=rows + 1)
        for params in (_EVERY_KERNEL, constrained)
    ]


def with_adapter(plan: StepPlan) -> StepPlan:
    """The same step, run as if its sequences had a LoRA adapter."""
    joins = [msgspec.structs.replace(join, lora=(0, WARMUP)) for join in plan.joins]
    return msgspec.structs.replace(plan, joins=joins)


def widest_recorded_settings() -> SequenceSettings:
    """The settings whose sampling graph needs most memory: a copy of the logits, and a bitmap."""
    return _settings(msgspec.structs.replace(_EVERY_KERNEL, top_k=0, logprobs=32))


def heaviest_plans(setup: WorkerSetup) -> list[StepPlan]:
    """Two steps that need the most memory, when the second starts before the first is collected.

    Each is as large as a step can be, with every output at its widest. One scores all its rows as
    a prompt, and the other puts them through the sampler as a trace. In both, every slot samples.
    Each rank gets as many rows of dense logits as a step may have.
    """
    config, samplers = setup.config, setup.samplers
    longest = max(1, setup.max_model_len - 1)
    rows = min(config.max_num_batched_tokens, config.max_num_seqs * longest)
    chunks = [Chunk(slot, n) for slot, n in enumerate(split(rows, cdiv(rows, longest)))]
    params = msgspec.structs.replace(
        _EVERY_KERNEL,
        allowed_token_ids=[0],  # edits whole rows, so the raw scores need a copy
        logprobs_mode=LogprobsMode.PROCESSED_LOGPROBS,  # with raw logits too, so both are held
        logprobs=config.max_logprobs,
        prompt_logprobs=config.max_logprobs,
        # No row reaches the last mask, but its width is that of the masks reported.
        trace_sampling_mask=[[0]] * rows + [list(range(setup.spec.vocab_size))],
    )
    dense = msgspec.structs.replace(params, return_prompt_logits=True, return_sample_logits=True)
    slots, limit = range(config.max_num_seqs), setup.max_dense_rows
    dense_slots = max(1, limit * samplers - rows)
    joins = [_join(slot, dense if slot < dense_slots else params) for slot in slots]
    sampled = [Readout(join.slot, RowKind.SAMPLE, 0, 1, join.slot % samplers, 0) for join in joins]

    def plan(kind: RowKind) -> StepPlan:
        shares = split(rows, samplers)
        scored = [
            Readout(slot, kind, span(shares, owner).start, count, owner, 0)
            for owner, share in enumerate(shares)
            for slot, count in [(0, min(share, limit)), (slots[-1], share - limit)]
            if count > 0
        ]
        return _plan(joins, chunks, scored + sampled, setup.max_model_len)

    if setup.diffusion:
        sampled.clear()  # A diffusion model draws its tokens from canvases alone.
        return [plan(RowKind.PROMPT), _heaviest_canvases(setup, params, dense)]
    if setup.spec.score_head:  # It scores no prompt's tokens.
        return [plan(RowKind.TRACE)] * 2
    return [plan(RowKind.PROMPT), plan(RowKind.TRACE)]


def _heaviest_canvases(
    setup: WorkerSetup, params: SamplingParams, dense: SamplingParams
) -> StepPlan:
    config, rows = setup.config, setup.decode_shape.rows
    slots = range(min(config.max_num_seqs, config.max_num_batched_tokens // rows))
    dense_slots = setup.max_dense_rows // rows * setup.samplers
    joins = [_join_at_canvas(slot, dense if slot < dense_slots else params) for slot in slots]
    readouts = [Readout(s, RowKind.CANVAS, s * rows, rows, s % setup.samplers, 0) for s in slots]
    return _plan(joins, [Chunk(slot, rows) for slot in slots], readouts, setup.max_reserved_len)


def _join_at_canvas(slot: int, params: SamplingParams) -> Join:
    return _join(slot, msgspec.structs.replace(params, return_sampling_mask=False), cached=1)


def _join(slot: int, params: SamplingParams, cached: int = 0) -> Join:
    return Join(slot, [0], prompt_length=1, cached=cached, seed=0, settings=_settings(params))


def _settings(params: SamplingParams) -> SequenceSettings:
    return SequenceSettings(
        params=params,
        prompt_length=1,
        end_ids=[],
        bad_word_ids=[],
        processors=[],
        custom_sampler=False,
    )


def _plan(
    joins: list[Join], chunks: list[Chunk], readouts: list[Readout], max_length: int
) -> StepPlan:
    return StepPlan(
        left=[],
        joins=joins,
        grants=[],
        restores=[],
        chunks=chunks,
        copies=[],
        readouts=readouts,
        max_length=max_length,
    )
