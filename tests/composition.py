"""A tiny model of each kind, and random requests that use every feature."""

from functools import partial

from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint, tiny_tokenizer
from tests.diffusion.gemma import CONVERGING, tiny_gemma
from tests.eight_bits import tiny_w8a8
from tests.hybrids import tiny_hybrid
from tests.kv_caches import with_cache_scales
from tests.latents import TWO_LAYERS, tiny_latent
from tests.mambas import NEMOTRON_EXPERTS, tiny_nemotron
from tests.mixtures import GRANITE_MOE, QWEN3_MOE
from tests.nvfp4 import NVFP4_MIXTURE, tiny_nvfp4
from tests.transposed import AWQ, tiny_transposed
from tokenshard import SamplingParams
from tokenshard.api.params import LogprobsMode

MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {  # each writes a tiny checkpoint
    "window": partial(tiny_checkpoint, family="mistral", sliding_window=40),
    "mixed-windows": partial(tiny_checkpoint, family="qwen2", **MIXED_WINDOWS),
    "awq": partial(tiny_transposed, declared=AWQ, **NVFP4_MIXTURE),
    "experts": partial(tiny_checkpoint, family="granitemoe", **GRANITE_MOE),
    "experts-window": partial(
        tiny_checkpoint, family="qwen3_moe", **QWEN3_MOE, use_sliding_window=True, sliding_window=40
    ),
    "experts-nvfp4": partial(
        tiny_nvfp4, activations=True, family="qwen3_moe", **QWEN3_MOE | NVFP4_MIXTURE
    ),
    "experts-int8": partial(tiny_w8a8, family="qwen3_moe", **QWEN3_MOE),
    "hybrid": tiny_hybrid,
    "hybrid-experts": partial(tiny_hybrid, family="qwen3_5_moe"),
    "mamba-experts": partial(tiny_nemotron, hybrid_override_pattern="M*E", **NEMOTRON_EXPERTS),
    "latent-experts": partial(tiny_latent, **TWO_LAYERS),
    "diffusion": tiny_gemma,
    "scaled-cache-latent-experts": lambda path: with_cache_scales(tiny_latent(path, **TWO_LAYERS)),
    "scaled-cache-diffusion": lambda path: with_cache_scales(tiny_gemma(path)),
}
IN_BFLOAT16 = {"window", "experts-window", "hybrid", "latent-experts", "diffusion"}
# The first two have a scale for each token, and the last is not in the model's dtype.
CACHE_DTYPES = {"mixed-windows": "fp8", "hybrid": "fp8", "experts": "float16"}
QUANTISED_ON_LOAD = {"window": "int8", "hybrid-experts": "fp8"}
EXTENSIONS = {
    "logits_processors": tuple(
        f"tests.extensions:{name}" for name in ("Echo", "Favour", "Misbehave")
    ),
    "sampler": "tests.extensions:WithinTwo",
}
DIFFUSION = {"diffusion_config": CONVERGING | {"canvas_length": 7, "max_denoising_steps": 3}}
GRAMMARS = [
    {"json_object": True},
    {"json": {"type": "array", "items": {"enum": ["the", "then", 10]}, "minItems": 3}},
    {"regex": "(the (cat|hat) ){2,}"},
    {"choice": ["in", "in the", "é"]},
    {"grammar": 'start: "(" start* ")" | /[a-c]/'},
]
LETTERS = range(66, 92)  # the ids of "a" to "z"
THINK, END_THINK = TOKENIZER_SIZE, TOKENIZER_SIZE + 1


def with_reasoning(model):
    """Gives the checkpoint's tokenizer the two markers, at ids that the head has to spare."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(model)
    return model


def random_request(rng, stems, routed, refused=(), loras=()):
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
        "thinking_token_budget": (0.15, rng.choice([0, 1, 4, 20])),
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
        "priority": (0.3, rng.randint(-2, 2)),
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
    if "thinking_token_budget" in params and rng.random() < 0.7:
        prompt = [*prompt, THINK]
    elif "thinking_token_budget" in params:  # The model may open its reasoning itself.
        params["logit_bias"] = params.get("logit_bias", {}) | {THINK: 6}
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
    if loras:
        salted["lora"] = rng.choice([None, *loras])
    return salted, SamplingParams(seed=rng.getrandbits(63), max_tokens=max_tokens, **params)
