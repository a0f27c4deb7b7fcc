"""Every output survives every feature.

Random requests arrive and abort at random steps of an engine with random settings. Each must have
the bits of the same request run alone on the plainest engine, and that run must hold every output
that was asked for, in agreement with the others. `make fuzz` runs 10,000 of them.
"""

import collections
import itertools
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

from tests.adapters import RANDOM, load_random
from tests.checkpoints import TOKENIZER_SIZE, VOCAB
from tests.compare import assert_same
from tests.composition import (
    CACHE_DTYPES,
    DIFFUSION,
    END_THINK,
    EXTENSIONS,
    IN_BFLOAT16,
    MODELS,
    QUANTISED_ON_LOAD,
    random_request,
    with_reasoning,
)
from tests.driver.faults import settle
from tests.families import TABLE
from tests.invariants import assert_complete_and_consistent
from tests.ranks import PLAINEST, threaded_driver
from tokenshard import (
    CompletionOutput,
    InvalidRequestError,
    RequestOutput,
    SamplingMask,
    SamplingParams,
)
from tokenshard.driver.startup.model_files import ModelFiles
from tokenshard.protocol.diffusion import REFUSED_PARAMS
from tokenshard.protocol.records import ARRAY_FIELDS

PER_ENGINE, PATIENCE = 20, 400  # requests
MAX_REFUSED_SHARE = 0.02  # A random request may contradict itself, but few do.
# Each of `MODELS` must meet every feature. A row of the table of families just takes its share.
WRITERS = {name: row.write for name, row in TABLE.items()} | MODELS
# These only repeat kinds of layer that the other models have too.
SLOW = {
    *TABLE,
    "window",
    "experts",
    "hybrid",
    "awq",
    "mamba-experts",
    "scaled-cache-latent-experts",
    "scaled-cache-diffusion",
}
# These follow from settings that a diffusion model refuses. Only extensions cause errors here.
NOT_IN_DIFFUSION = {
    *("accepted_drafts", "rejected_drafts", "grammars", "adapters", "finish error", "error"),
    *("sampling_mask", "sampling_logprobs", "sampling_settings", "spent_budgets"),
}


def random_settings(rng, drafter):
    block_size = rng.choice([16, 16, 32])
    return {
        "tensor_parallel_size": rng.choice([1, 1, 2, 3]),
        "enable_batch_sharded_sampling": rng.random() < 0.75,
        "async_scheduling": rng.random() < 0.7,
        "num_speculative_tokens": rng.choice([1, 3, 5]) if drafter else 0,
        "speculative_config": drafter,
        "max_num_batched_tokens": rng.choice([7, 16, 33, 2048]),
        "max_num_seqs": rng.choice([3, 8, 64]),
        "enable_prefix_caching": rng.random() < 0.75,
        "block_size": block_size,
        "num_kv_blocks": rng.choice([128, 192, 4096]) // block_size,
        "data_parallel_size": rng.choice([1, 1, 1, 2]),
    }


def context_parallel(rng, ranks):
    ranks, size = rng.choice([(ranks, 1), (4, 2), (4, 4), *[(2, 2)] * 5])
    return {"tensor_parallel_size": ranks, "decode_context_parallel_size": size}


def play(model, settings, requests, rng):
    """Each request's streamed items, and the engine's statistics."""
    events, handles, streams = collections.deque(), {}, {}
    for index in range(len(requests)):
        events += [("submit", index)] + [("wait", None)] * rng.choice([0, 0, 0, 1, 4])
        if rng.random() < 0.1:
            events.append(("abort", rng.randint(0, index)))

    one_at_a_time = threading.Lock()  # Each replica plans its steps on a thread of its own.

    def before_step(plan):
        with one_at_a_time:
            next_events()

    def next_events():
        while events and (event := events.popleft())[0] != "wait":
            action, index = event
            if action == "abort":
                handles[index].abort()
            else:
                handles[index] = driver.submit(*requests[index])
                streams[index] = readers.submit(list, handles[index])

    with (
        ThreadPoolExecutor(len(requests)) as readers,
        threaded_driver(model, before_step, **settings) as driver,
    ):
        if driver.config.enable_lora:
            load_random(driver)
        while len(streams) < len(requests):  # a one-step request keeps the engine stepping
            driver.generate([[5]], SamplingParams(max_tokens=1))
        items = [streams[index].result() for index in range(len(requests))]
        settle(driver)
        return items, driver.stats()


def head(value, tokens):
    """The first tokens of a per-token output."""
    if isinstance(value, SamplingMask):  # Its masks lie end to end, so a token has several words.
        words = np.minimum(value.sizes[:tokens], value.width).sum()
        return msgspec.structs.replace(value, sizes=value.sizes[:tokens], words=value.words[:words])
    if isinstance(value, msgspec.Struct):
        return type(value)(**{n: head(getattr(value, n), tokens) for n in value.__struct_fields__})
    return value[:tokens] if isinstance(value, np.ndarray | list) else value


def assert_same_until_abort(got, alone):
    if all(choice.finish_reason != "abort" for choice in got.outputs):
        return assert_same(got, alone)
    for aborted, whole in zip(got.outputs, alone.outputs, strict=True):
        for name in "token_ids", "logprobs", "sampling_mask", *ARRAY_FIELDS:
            expected = head(getattr(whole, name), len(aborted.token_ids))
            assert_same(getattr(aborted, name), expected, name)
        if (routes := whole.routed_experts) is not None:
            unrun = len(whole.token_ids) - len(aborted.token_ids)
            rows = len(routes) - unrun if aborted.token_ids else 0
            assert_same(aborted.routed_experts, routes[:rows], "routed_experts")
    return None


def fields_present(result):
    for struct in result, *result.outputs:
        yield from (n for n in struct.__struct_fields__ if getattr(struct, n) is not None)


def unseen(seen, routed):
    """The features, endings and fields of the results that no request has met yet.

    A new field stays in here, and fails the test, until some random request receives it.
    """
    features = {"preemptions", "cached_tokens", "accepted_drafts", "rejected_drafts", "deltas"}
    features |= {"grammars", "adapters", "spent_budgets"}
    endings = {f"finish {reason}" for reason in ("stop", "length", "abort", "error")}
    fields = {*RequestOutput.__struct_fields__, *CompletionOutput.__struct_fields__}
    fields -= {"prompt"} if routed else {"prompt", "routed_experts"}  # Prompts are ids here.
    return {name for name in features | endings | fields if not seen[name]}


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if n in SLOW else ()) for n in WRITERS]
)
def test_every_request_has_the_bits_of_its_solo_run(name, request, tmp_path):
    model = with_reasoning(WRITERS[name](tmp_path))
    spec, patience = ModelFiles(model).spec, PATIENCE * (name in MODELS)
    wanted = request.config.getoption("--requests") / len(WRITERS)
    per_engine = PER_ENGINE if patience else min(PER_ENGINE, math.ceil(wanted))
    first = request.config.getoption("--first-seed")
    seen, refusals = collections.Counter(), collections.Counter()
    routed = spec.routing is not None and not spec.canvas_length
    keeps = {"enable_return_routed_experts": routed, "reasoning_parser": "qwen3"}
    keeps["dtype"] = "bfloat16" if name in IN_BFLOAT16 else "float32"
    keeps["kv_cache_dtype"] = CACHE_DTYPES.get(name, "auto")
    keeps["quantization"] = QUANTISED_ON_LOAD.get(name)
    drafters = [{"method": "draft_model", "model": model}, {"method": "ngram"}, None]
    has_mtp = TABLE[name].has_mtp if name in TABLE else "hybrid" in name or "latent" in name
    if has_mtp:  # Even a short run should try the MTP layer, perhaps under context parallelism.
        drafters = [{"method": "mtp"}, *drafters[::-1]]
    refused = ()
    if "diffusion" in name:
        drafters, refused = [None], REFUSED_PARAMS
        seen.update(NOT_IN_DIFFUSION)
    keeps |= DIFFUSION if "diffusion" in name else EXTENSIONS
    takes_adapters = not spec.canvas_length
    with threaded_driver(model, **PLAINEST, **keeps, enable_lora=takes_adapters) as plain:
        if takes_adapters:
            load_random(plain)
        for seed in itertools.count(first):
            # A short run goes on until it has met everything, or plainly never will.
            if seen["requests"] >= wanted + (patience if unseen(seen, routed) else 0):
                break
            rng = random.Random(f"{name} {seed}")
            stems = [[rng.randrange(TOKENIZER_SIZE) for _ in range(size)] for size in (32, 49, 70)]
            requests, expected = [], []
            loras = RANDOM if takes_adapters and seed % 5 in (0, 2, 4) else ()
            while len(requests) < per_engine:
                candidate = random_request(rng, stems, routed, refused, loras)
                try:
                    expected += plain.generate([candidate[0]], candidate[1])
                except InvalidRequestError as error:
                    refusals[error.param] += 1
                    assert refusals.total() <= 5 + MAX_REFUSED_SHARE * (
                        seen["requests"] + PER_ENGINE
                    ), refusals
                    continue
                requests.append(candidate)

            settings = random_settings(rng, drafters[seed % len(drafters)]) | keeps
            if loras:
                settings |= {"enable_lora": True, "max_loras": rng.choice([1, 2])}
            if spec.has_latent_cache:
                settings |= context_parallel(rng, settings["tensor_parallel_size"])
            streams, stats = play(model, settings, requests, rng)
            for items, alone, (prompt, params) in zip(streams, expected, requests, strict=True):
                got = RequestOutput.join(items) if params.output_kind == 1 else items[-1]
                try:
                    assert_complete_and_consistent(alone, params, VOCAB)
                    assert_same_until_abort(got, alone)
                except AssertionError as error:
                    error.add_note(f"--first-seed {seed}: {settings}\n{prompt}\n{params}")
                    raise
                seen.update(f"finish {choice.finish_reason}" for choice in got.outputs)
                seen.update(fields_present(got))
                seen.update(grammars=bool(params.structured_outputs and got.outputs[0].token_ids))
                seen.update(adapters=bool(prompt.get("lora") and got.outputs[0].token_ids))
                if (budget := params.thinking_token_budget) is not None:
                    seen.update(spent_budgets=END_THINK in got.outputs[0].token_ids[budget:][:1])
                seen.update(requests=1, deltas=params.output_kind == 1 and len(items) > 1)
            assert (stats.kv_blocks_in_use, stats.running, stats.restarts) == (0, 0, 0)
            seen.update(
                preemptions=stats.preemptions,
                cached_tokens=stats.cached_tokens,
                accepted_drafts=stats.accepted_draft_tokens,
                rejected_drafts=stats.draft_tokens - stats.accepted_draft_tokens,
            )

    print(dict(seen), "refused:", dict(refusals))
    assert not (patience and unseen(seen, routed)), seen
