"""A made-up step that reaches every kernel on every rank, so that no real step waits to compile."""

from tokenshard.schema.config import EngineConfig
from tokenshard.schema.params import LogprobsMode, SamplingParams
from tokenshard.schema.steps import (
    BlockGrant,
    Chunk,
    Join,
    Readout,
    RowKind,
    SequenceSettings,
    StepPlan,
)


def warmup_plan(config: EngineConfig) -> StepPlan:
    params = SamplingParams(
        seed=0,
        top_k=1,
        repetition_penalty=2.0,
        logprobs=1,
        logprobs_mode=LogprobsMode.RAW_LOGPROBS,
        return_sampling_mask=True,
    )
    settings = SequenceSettings(
        params=params,
        prompt_length=1,
        end_ids=[],
        bad_word_ids=[],
        processors=[],
        custom_sampler=False,
    )
    owners = range(config.tensor_parallel_size if config.enable_batch_sharded_sampling else 1)
    return StepPlan(
        left=[],
        joins=[Join(0, [0], 0, settings)],
        grants=[BlockGrant(0, 0, [0])],
        chunks=[Chunk(0, 1)],
        copies=[],
        readouts=[Readout(0, RowKind.SAMPLE, 0, 1, owner, 0) for owner in owners],
        max_length=2,
    )
