"""Every output survives every feature.

Random requests arrive and abort at random steps of an engine with random settings. Each must have
the bits of the same request run alone on the plainest engine, and that run must hold every output
that was asked for, in agreement with the others. `make fuzz` runs 10,000 of them.
"""

import collections
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import numpy as np
import pytest

from tests.checkpoints import TOKENIZER_SIZE, VOCAB, tiny_checkpoint
from tests.compare import assert_same
from tests.diffusion.gemma import CONVERGING, tiny_gemma
from tests.hybrids import tiny_hybrid
from tests.invariants import assert_complete_and_consistent
from tests.latents import TWO_LAYERS, tiny_latent
from tests.mixtures import GRANITE_MOE, QWEN3_MOE
from tests.nvfp4 import NVFP4_MIXTURE, tiny_nvfp4
from tests.ranks import PLAINEST, threaded_driver
from tokenshard import CompletionOutput, InvalidRequestError, RequestOutput, SamplingParams
from tokenshard.api.params import LogprobsMode
from tokenshard.protocol.diffusion import REFUSED_PARAMS
from tokenshard.protocol.records import ARRAY_FIELDS

PER_ENGINE, PATIENCE = 20, 400  # requests
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {  # each writes a tiny checkpoint
    "window": partial(tiny_checkpoint, family="mistral", sliding_window=40),
    "mixed-windows": partial(tiny_checkpoint, family="qwen2", **MIXED_WINDOWS),
    "experts": partial(tiny_checkpoint, family="granitemoe", **GRANITE_MOE),
    "experts-window": partial(
        tiny_checkpoint, family="qwen3_moe", **QWEN3_MOE, use_sliding_window=True, sliding_window=40
    ),
    "experts-nvfp4": partial(tiny_nvfp4, family="qwen3_moe", **QWEN3_MOE | NVFP4_MIXTURE),
    "hybrid": tiny_hybrid,
    "hybrid-experts": partial(tiny_hybrid, family="qwen3_5_moe"),
    "latent-experts": partial(tiny_latent, **TWO_LAYERS),
    "diffusion": tiny_gemma,
}
# These only repeat kinds of layer that the other models have too, or what tests/diffusion checks.
REPEATS = {"window", "experts", "hybrid", "diffusion"}
# Context parallelism on threads takes long, and workers/test_latents.py has each feature with it.
# Each quantised format compiles kernels of its own, and tests/weights has them with each feature.
SLOW = {*REPEATS, "latent-experts", "experts-nvfp4"}
IN_BFLOAT16 = {"window", "experts-window", "hybrid", "latent-experts", "diffusion"}
EXTENSIONS = {
    "logits_processors": tuple(
        f"tests.extensions:{name}" for name in ("Echo", "Favour", "Misbehave")
    ),
    "sampler": "tests.extensions:WithinTwo",
}
DIFFUSION = {"diffusion_config": CONVERGING | {"canvas_length": 7, "max_denoising_steps": 3}}
# These follow from settings that a diffusion model refuses. Only extensions cause errors here.
NOT_IN_DIFFUSION = {
    *("accepted_drafts", "rejected_drafts", "grammars", "finish error", "error"),
    *("sampling_mask", "sampling_logprobs"),
}
GRAMMARS = [
    {"json_object": True},
    {"json": {"type": "array", "items": {"enum": ["the", "then", 10]}, "minItems": 3}},
    {"regex": "(the (cat|hat) ){2,}"},
    {"choice": ["in", "in the", "é"]},
    {"grammar": 'start: "(" start* ")" | /[a-c]/'},
]
LETTERS = range(66, 92)  # the ids of "a" to "z"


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


def random_request(rng, stems, routed, refused=()):
    def ids(low, high):
        return rng.sample(range(TOKENIZER_SIZE), rng.randint(low, high))

    prompt = rng.choice(stems)
    if rng.random() < 0.6:
        prompt = prompt[: rng.randint(1, len(prompt))] + ids(0, 9)
    max_tokens = rng.choice([1, 2, 9, 24, 40])
    options = {
        "n": (0.2, rng.randint(2, 4)),
        "temperature": (0.7, rng.choice([0, 0, 1e-40, 0.3, 0.8, 2.5])),
        "top_k": (0.4, rng.choice([1, 3, 9, 10, 200])),
        "top_p": (0.4, rng.choice([1e-8, 0.5, 0.95])),
        "min_p": (0.2, rng.choice([0.02, 0.5])),
        "repetition_penalty": (0.25, rng.choice([0.5, 1.3])),
        "frequency_penalty": (0.2, rng.choice([-1.0, 0.7])),
        "presence_penalty": (0.2, rng.choice([-2.0, 1.5])),
        "logit_bias": (0.2, {token: rng.uniform(-3, 6) for token in ids(1, 9)}),
        "allowed_token_ids": (0.25, ids(2, rng.choice([3, 120]))),
        "bad_words": (0.15, rng.sample(["the", "a", "e", "in", "he re", "sat"], 3)),
        "structured_outputs": (0.25, rng.choice(GRAMMARS)),
        "min_tokens": (0.2, rng.randint(0, max_tokens)),
        "stop": (0.2, rng.sample(["e", "t", " a", "\ufffdA", "in"], 2)),
        "stop_token_ids": (0.2, ids(1, 12)),
        "include_stop_str_in_output": (0.2, True),
        "ignore_eos": (0.3, True),
        "logprobs_mode": (1, rng.choice(list(LogprobsMode))),
        "logprobs": (0.6, rng.choice([0, 1, 5, -1])),
        "logprob_token_ids": (0.2, ids(1, 4)),
        "prompt_logprobs": (0.25, rng.choice([0, 2])),
        "return_sampling_mask": (0.6, True),
        "return_prompt_logits": (0.1, True),
        "return_sample_logits": (0.2, True),
        "trace_decode_token_ids": (0.08, ids(1, 40)),
        "skip_reading_prefix_cache": (0.05, True),
        "output_kind": (1, rng.choice([0, 1, 1, 2])),
        "extra_args": (
            0.2,
            rng.choice(
                [
                    {"echo": 4},
                    {"favour": 200},
                    {"within_two": 1},
                    {"misbehave": ["raise", 3], "echo": 9},
                ]
            ),
        ),
    }
    params = {name: value for name, (chance, value) in options.items() if rng.random() < chance}
    params = {name: value for name, value in params.items() if name not in refused}
    if len(prompt) > 2 and rng.random() < 0.15:
        start = params["prompt_logprob_start"] = rng.randrange(len(prompt) - 1)
        params["prompt_logprob_token_ids"] = [[*ids(2, 2), -1] for _ in prompt[start + 1 :]]
    if "structured_outputs" in params and "trace_decode_token_ids" in params:
        params["structured_outputs"] = {"regex": "[a-z]+"}
        params["trace_decode_token_ids"] = rng.choices(LETTERS, k=rng.randint(1, 40))
    if (trace := params.get("trace_decode_token_ids")) and rng.random() < 0.6:
        params["trace_sampling_mask"] = [sorted({token, *ids(0, 20)}) for token in trace]
    if routed:
        params["return_routed_experts"] = rng.random() < 0.7
        if params["return_routed_experts"] and rng.random() < 0.4:
            params["routed_experts_prompt_start"] = rng.randint(0, len(prompt))
    salted = {"token_ids": prompt, "cache_salt": rng.choice([None, None, None, "pepper"])}
    return salted, SamplingParams(seed=rng.getrandbits(63), max_tokens=max_tokens, **params)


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
        while len(streams) < len(requests):  # a one-step request keeps the engine stepping
            driver.generate([[5]], SamplingParams(max_tokens=1))
        items = [streams[index].result() for index in range(len(requests))]
        driver.resume()  # Any control call waits until the replicas' statistics are up to date.
        return items, driver.stats()


def head(value, tokens):
    """The first tokens of a per-token output."""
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
    endings = {f"finish {reason}" for reason in ("stop", "length", "abort", "error")}
    fields = {*RequestOutput.__struct_fields__, *CompletionOutput.__struct_fields__}
    fields -= {"prompt"} if routed else {"prompt", "routed_experts"}  # Prompts are ids here.
    return {name for name in features | {"grammars"} | endings | fields if not seen[name]}


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if n in SLOW else ()) for n in MODELS]
)
def test_every_request_has_the_bits_of_its_solo_run(name, request, tmp_path):
    model = MODELS[name](tmp_path)
    wanted = request.config.getoption("--requests") / len(MODELS)
    first = request.config.getoption("--first-seed")
    seen = collections.Counter()
    routed = "experts" in name
    keeps = {"enable_return_routed_experts": routed}
    keeps["dtype"] = "bfloat16" if name in IN_BFLOAT16 else "float32"
    drafters = [{"method": "draft_model", "model": model}, {"method": "ngram"}, None]
    drafters += [{"method": "mtp"}] if "hybrid" in name else []
    if "latent" in name:  # Even a short run should try its MTP layer under context parallelism.
        drafters = [{"method": "mtp"}, *drafters[::-1]]
    refused = ()
    if name == "diffusion":
        drafters, refused = [None], REFUSED_PARAMS
        seen.update(NOT_IN_DIFFUSION)
    keeps |= DIFFUSION if name == "diffusion" else EXTENSIONS
    with threaded_driver(model, **PLAINEST, **keeps) as plain:
        for seed in itertools.count(first):
            # A short run goes on until it has met everything, or plainly never will.
            if seen["requests"] >= wanted + (PATIENCE if unseen(seen, routed) else 0):
                break
            rng = random.Random(f"{name} {seed}")
            stems = [[rng.randrange(TOKENIZER_SIZE) for _ in range(size)] for size in (32, 49, 70)]
            requests, expected = [], []
            while len(requests) < PER_ENGINE:
                candidate = random_request(rng, stems, routed, refused)
                try:
                    expected += plain.generate([candidate[0]], candidate[1])
                except InvalidRequestError:
                    continue
                requests.append(candidate)

            settings = random_settings(rng, drafters[seed % len(drafters)]) | keeps
            if "latent" in name:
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
                seen.update(requests=1, deltas=params.output_kind == 1 and len(items) > 1)
            assert (stats.kv_blocks_in_use, stats.running, stats.restarts) == (0, 0, 0)
            seen.update(
                preemptions=stats.preemptions,
                cached_tokens=stats.cached_tokens,
                accepted_drafts=stats.accepted_draft_tokens,
                rejected_drafts=stats.draft_tokens - stats.accepted_draft_tokens,
            )

    print(dict(seen))
    assert not unseen(seen, routed), seen
