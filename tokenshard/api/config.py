"""Engine settings. A field here is also a command-line flag and a key of the settings file."""

import enum
from typing import Annotated, Any

import msgspec

from tokenshard.api.fields import Affects, Heading, doc
from tokenshard.api.params import LogprobsMode

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]

# The server and its clients take the API key from the first of these variables that is set.
API_KEY_VARIABLES = "TOKENSHARD_API_KEY", "VLLM_API_KEY"


class ExecutorKind(enum.StrEnum):
    AUTO = "auto"
    RAY = "ray"
    INLINE = "inline"


class Device(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class DType(enum.StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


class KVCacheDType(enum.StrEnum):
    AUTO = "auto"
    UNQUANTIZED = "unquantized"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FP8 = "fp8"
    FP8_E4M3 = "fp8_e4m3"


class LoadFormat(enum.StrEnum):
    AUTO = "auto"
    SAFETENSORS = "safetensors"
    DUMMY = "dummy"


class Numerics(enum.StrEnum):
    EXACT = "exact"
    FAST = "fast"


class _PositionalSettings(msgspec.Struct, frozen=True):
    """A struct's `kw_only` covers only its own fields, so the positional one needs a base class."""

    model: Annotated[
        str,
        doc(
            "A Hugging Face hub name or a checkpoint folder.",
            Heading.MODEL,
            Affects.RESOLVED,
            min_length=1,
        ),
    ]


class EngineConfig(_PositionalSettings, frozen=True, kw_only=True):
    """How to run a model. `Driver` checks the settings and reports all bad ones together."""

    # The fingerprints in stored reply files hash these names, so a field must never be renamed.

    tokenizer: Annotated[
        str | None,
        doc(
            "The hub name or folder of the tokenizer, if not the model's.",
            Heading.MODEL,
            Affects.RESOLVED,
        ),
    ] = None
    served_model_name: Annotated[
        str | tuple[str, ...] | None,
        doc(
            "Names for the model. Requests may use any, and results have the first.",
            Heading.MODEL,
            Affects.RESOLVED,
        ),
    ] = None
    revision: Annotated[
        str | None, doc("The hub model's branch, tag or commit.", Heading.MODEL, Affects.RESOLVED)
    ] = None
    download_dir: Annotated[
        str | None,
        doc("Where to keep what is fetched from the hub.", Heading.MODEL, Affects.NOTHING),
    ] = None
    load_format: Annotated[
        LoadFormat,
        doc("dummy reads no weights, and makes random ones.", Heading.MODEL, Affects.RESOLVED),
    ] = LoadFormat.AUTO
    quantization: Annotated[
        str | None,
        doc(
            "fp8 or int8 quantises a float model as it loads, and in each weight update. A "
            "quantised checkpoint is refused unless this is its method.",
            Heading.MODEL,
            Affects.RESOLVED,
        ),
    ] = None
    quantize_activations: Annotated[
        bool,
        doc(
            "Round each product's inputs as the checkpoint says. If off, its weights run alone.",
            Heading.MODEL,
            Affects.RESOLVED,
        ),
    ] = True
    hf_overrides: Annotated[
        dict[str, Any] | None,
        doc("Keys to replace in config.json.", Heading.MODEL, Affects.RESOLVED),
    ] = None
    max_model_len: Annotated[
        Positive | None,
        doc(
            "The most tokens in a prompt plus its output. The default is the model's.",
            Heading.MODEL,
            Affects.RESOLVED,
        ),
    ] = None
    trust_remote_code: Annotated[
        bool,
        doc(
            "Has no effect: a checkpoint that needs its own code is refused.", None, Affects.NOTHING
        ),
    ] = False

    tensor_parallel_size: Annotated[
        Positive,
        doc(
            "Ranks to split the model over, up to its number of query heads.",
            Heading.DEVICES,
            Affects.FAST_RESULTS,
        ),
    ] = 1
    data_parallel_size: Annotated[
        int,
        doc(
            "Replicas of the model, each on ranks of its own.",
            Heading.DEVICES,
            Affects.FAST_RESULTS,
            ge=1,
            le=256,
        ),
    ] = 1
    decode_context_parallel_size: Annotated[
        Positive,
        doc(
            "How many of the ranks split each sequence's latent cache: 1, 2, 4 or 8.",
            Heading.DEVICES,
            Affects.FAST_RESULTS,
        ),
    ] = 1
    executor: Annotated[
        ExecutorKind,
        doc(
            "Whether ranks run as Ray actors or in this process. auto is ray for several ranks or "
            "inside a Ray cluster.",
            Heading.DEVICES,
            Affects.NOTHING,
        ),
    ] = ExecutorKind.AUTO
    device: Annotated[
        Device, doc("auto is cuda if the workers have it.", Heading.DEVICES, Affects.RESOLVED)
    ] = Device.AUTO
    dtype: Annotated[
        DType,
        doc(
            "auto is the checkpoint's on CUDA and float32 on the CPU, which also has bfloat16.",
            Heading.DEVICES,
            Affects.RESOLVED,
        ),
    ] = DType.AUTO
    kv_cache_dtype: Annotated[
        KVCacheDType,
        doc(
            "How keys and values are stored. auto follows the checkpoint, and unquantized is "
            "always the model's dtype.",
            Heading.DEVICES,
            Affects.RESOLVED,
        ),
    ] = KVCacheDType.AUTO
    numerics: Annotated[
        Numerics,
        doc(
            "exact gives the same bits at any batch, schedule and TP size. fast gives that up for "
            "torch's matrix product and less traffic between ranks.",
            Heading.DEVICES,
            Affects.RESOLVED,
        ),
    ] = Numerics.EXACT
    enforce_eager: Annotated[
        bool,
        doc(
            "Do not record and replay the forward pass, on CUDA or on the CPU.",
            Heading.DEVICES,
            Affects.FAST_RESULTS,
        ),
    ] = False
    enable_batch_sharded_sampling: Annotated[
        bool,
        doc(
            "Sample each request on one rank. If off, every rank samples every request.",
            Heading.DEVICES,
            Affects.FAST_RESULTS,
        ),
    ] = True

    max_num_seqs: Annotated[
        Positive,
        doc(
            "The most sequences that a replica runs at once.",
            Heading.SCHEDULING,
            Affects.FAST_RESULTS,
        ),
    ] = 256
    max_num_batched_tokens: Annotated[
        Positive,
        doc(
            "The most tokens in one step. Longer prompts run in chunks.",
            Heading.SCHEDULING,
            Affects.FAST_RESULTS,
        ),
    ] = 2048
    async_scheduling: Annotated[
        bool,
        doc("Plan each step while the one before runs.", Heading.SCHEDULING, Affects.FAST_RESULTS),
    ] = True
    enable_prefix_caching: Annotated[
        bool, doc("Reuse KV blocks across requests.", Heading.SCHEDULING, Affects.FAST_RESULTS)
    ] = True
    block_size: Annotated[
        int,
        doc(
            "Tokens per KV block: a multiple of 16.",
            Heading.SCHEDULING,
            Affects.FAST_RESULTS,
            ge=16,
            le=4096,
            multiple_of=16,
        ),
    ] = 16
    num_kv_blocks: Annotated[
        Positive | None,
        doc(
            "Blocks in the KV cache. The default follows from free memory.",
            Heading.SCHEDULING,
            Affects.RESOLVED,
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float,
        doc(
            "The share of each device's memory that the engine may fill.",
            Heading.SCHEDULING,
            Affects.NOTHING,
            gt=0,
            le=1,
        ),
    ] = 0.92

    num_speculative_tokens: Annotated[
        int,
        doc(
            "Tokens to draft in each step, by n-gram lookup by default.",
            Heading.SPECULATION,
            Affects.FAST_RESULTS,
            ge=0,
            le=64,
        ),
    ] = 0
    speculative_config: Annotated[
        dict[str, Any] | None,
        doc(
            "How to draft: method (ngram, mtp or draft_model), num_speculative_tokens and model.",
            Heading.SPECULATION,
            Affects.FAST_RESULTS,
        ),
    ] = None

    enable_lora: Annotated[
        bool,
        doc(
            "Keep slots for adapters. lora and lora_modules turn this on.",
            Heading.LORA,
            Affects.NOTHING,
        ),
    ] = False
    lora: Annotated[
        Annotated[str, msgspec.Meta(min_length=1)] | None,
        doc(
            "The folder or hub name of an adapter for every request that names no other.",
            Heading.LORA,
            Affects.RESOLVED,
        ),
    ] = None
    lora_modules: Annotated[
        tuple[str, ...],
        doc(
            "Adapters to load, as NAME=PATH or as JSON with name, path and base_model_name.",
            Heading.LORA,
            Affects.RESOLVED,
        ),
    ] = ()
    max_loras: Annotated[
        int,
        doc("The most adapters in one step.", Heading.LORA, Affects.FAST_RESULTS, ge=1, le=1024),
    ] = 1
    max_lora_rank: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=4096)] | None,
        doc(
            "The largest rank that a slot holds. The default is 16, or what the adapters given at "
            "start-up need.",
            Heading.LORA,
            Affects.NOTHING,
        ),
    ] = None
    max_expert_lora_rank: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=4096)] | None,
        doc("The same for routed experts, if it differs.", Heading.LORA, Affects.NOTHING),
    ] = None
    lora_target_modules: Annotated[
        tuple[str, ...],
        doc("Keep slots for these layers alone, such as q_proj.", Heading.LORA, Affects.NOTHING),
    ] = ()
    lora_dtype: Annotated[
        DType, doc("It must be the model's dtype.", Heading.LORA, Affects.NOTHING)
    ] = DType.AUTO

    seed: Annotated[
        int | None,
        doc("Decides the seeds that are drawn for requests without one.", Heading.SAMPLING),
    ] = None
    generation_config: Annotated[
        str,
        doc(
            "Where max_new_tokens and the sampling defaults come from: auto for "
            "the checkpoint, vllm for nowhere, or a folder.",
            Heading.SAMPLING,
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, doc("Keys to replace in the generation config.", Heading.SAMPLING)
    ] = None
    diffusion_config: Annotated[
        dict[str, Any] | None,
        doc(
            "How a diffusion model denoises: canvas_length, max_denoising_steps, model_options.",
            Heading.SAMPLING,
        ),
    ] = None

    return_sampling_mask: Annotated[
        bool,
        doc(
            "Report the ids that each token was drawn from, unless a request says otherwise.",
            Heading.OUTPUTS,
        ),
    ] = False
    logprobs_mode: Annotated[
        LogprobsMode,
        doc("Which scores to report, unless a request says otherwise.", Heading.OUTPUTS),
    ] = LogprobsMode.RAW_LOGPROBS
    enable_return_routed_experts: Annotated[
        bool,
        doc(
            "Keep the experts that each token was routed to, and report them unless a request "
            "says otherwise.",
            Heading.OUTPUTS,
        ),
    ] = False

    chat_template: Annotated[
        str | None,
        doc(
            "A Jinja file or Jinja text, in place of the checkpoint's template.",
            Heading.CHAT,
            Affects.RESOLVED,
        ),
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, doc("Defaults for the chat template's variables.", Heading.CHAT)
    ] = None
    tool_call_parser: Annotated[
        str | None,
        doc("The format of tool calls. The default is the checkpoint's own.", Heading.CHAT),
    ] = None
    enable_auto_tool_choice: Annotated[
        bool,
        doc(
            "Let the model decide whether a chat reply calls a tool.", Heading.CHAT, Affects.NOTHING
        ),
    ] = True
    reasoning_parser: Annotated[
        str | None,
        doc(
            "The format of reasoning, or none. The default is the checkpoint's own.",
            Heading.CHAT,
            Affects.NOTHING,
        ),
    ] = None

    logits_processors: Annotated[
        tuple[str, ...],
        doc(
            "Logits processors, as module:Class, in the order they run.",
            Heading.EXTENSIONS,
            Affects.RESOLVED,
        ),
    ] = ()
    sampler: Annotated[
        str | None, doc("A custom sampler, as module:Class.", Heading.EXTENSIONS, Affects.RESOLVED)
    ] = None

    max_logprobs: Annotated[
        int,
        doc(
            "The most scores a request may ask for per token; -1 is no limit.",
            Heading.LIMITS,
            ge=-1,
        ),
    ] = 1024
    max_output_bytes: Annotated[
        int,
        doc(
            "The most that a request's logits, scores, masks and routed experts may take.",
            Heading.LIMITS,
            ge=1,
        ),
    ] = 4 * 2**30

    startup_timeout: Annotated[
        float,
        doc(
            "Seconds that the workers may take to load the model.",
            Heading.FAILURES,
            Affects.NOTHING,
            gt=0,
            le=1e6,
        ),
    ] = 1800.0
    placement_timeout: Annotated[
        float,
        doc(
            "Seconds to wait for a Ray cluster to have room for the workers.",
            Heading.FAILURES,
            Affects.NOTHING,
            gt=0,
            le=1e6,
        ),
    ] = 60.0
    step_timeout: Annotated[
        float,
        doc(
            "Seconds that a step may take before its ranks count as hung.",
            Heading.FAILURES,
            Affects.NOTHING,
            gt=0,
            le=1e6,
        ),
    ] = 300.0
    max_restarts: Annotated[
        int,
        doc(
            "How many times the workers are rebuilt after a failure.",
            Heading.FAILURES,
            Affects.NOTHING,
            ge=0,
        ),
    ] = 10

    profile: Annotated[
        str | None,
        doc(
            "Write a Chrome trace of each step's stages to this file.",
            Heading.LOGS,
            Affects.NOTHING,
        ),
    ] = None
