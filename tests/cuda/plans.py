"""Setups for a worker on a fake GPU, and the plans that an engine on the CPU makes for one."""

import msgspec

from tests.gpu import workload
from tests.ranks import threaded_driver
from tokenshard import SamplingParams, decode, encode
from tokenshard.api.config import DType
from tokenshard.driver.startup.settings import prepare
from tokenshard.protocol.plan import StepPlan

SMALL = {"max_num_seqs": 12, "max_num_batched_tokens": 64, "max_logprobs": 20, "max_model_len": 80}
HEAVY = SamplingParams(
    max_tokens=1,
    repetition_penalty=1.1,
    logprobs=20,
    prompt_logprobs=20,
    return_prompt_logits=True,
    return_sample_logits=True,
    return_sampling_mask=True,
)
TINY = {"enforce_eager": True, "max_num_seqs": 2, "max_num_batched_tokens": 8, "max_logprobs": 1}


def record(model, **settings):
    """An engine's setup, with a vocabulary of real size and in half precision, and its plans."""
    plans = []
    with threaded_driver(model, lambda p: plans.append(encode(p)), **SMALL, **settings) as driver:
        prompts, params = workload.requests()
        driver.generate(prompts, [msgspec.structs.replace(p, max_tokens=3) for p in params])
        trace = msgspec.structs.replace(
            HEAVY, max_tokens=60, trace_decode_token_ids=[8] * 60, trace_sampling_mask=[[8]] * 60
        )
        driver.generate([[9] * 64, [8] * 64, [7] * 4], [HEAVY, HEAVY, trace])
        setup = driver.engine.model.setup
    spec = msgspec.structs.replace(setup.spec, vocab_size=128_256, dtype=DType.BFLOAT16)
    return msgspec.structs.replace(setup, spec=spec), [decode(plan, StepPlan) for plan in plans]


def setup_of(checkpoint, **settings):
    return prepare({"model": checkpoint, **TINY, **settings}).setup
