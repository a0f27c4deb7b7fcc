"""Engine settings. A field here is also a command-line flag and a key of the settings file."""

import enum
from typing import Annotated, Any

import msgspec

from tokenshard.api.params import LogprobsMode
from tokenshard.api.validation import doc

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]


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


class LoadFormat(enum.StrEnum):
    AUTO = "auto"
    SAFETENSORS = "safetensors"
    DUMMY = "dummy"


class Numerics(enum.StrEnum):
    EXACT = "exact"
    FAST = "fast"


class EngineConfig(msgspec.Struct, frozen=True):
    """How to run a model. `Driver` checks the settings and reports all bad ones together."""

    # Callers may pass these by position, so a new setting goes at the end. If it cannot change a
    # result, also list it in cli/fingerprints.py, so that `--resume` lets it differ.

    model: Annotated[str, doc("A Hugging Face hub name or a checkpoint folder.", min_length=1)]
    tokenizer: Annotated[str | None, doc("Where to load the tokenizer from, if not the model.")] = (
        None
    )
    served_model_name: Annotated[
        str | tuple[str, ...] | None, doc("Names that requests may use. Replies have the first.")
    ] = None
    trust_remote_code: Annotated[
        bool, doc("Accepted with a notice: code in a checkpoint is never run.")
    ] = False

    tensor_parallel_size: Annotated[
        Positive, doc("Ranks to split the model over, up to its number of query heads.")
    ] = 1
    executor: Annotated[
        ExecutorKind, doc("auto is ray for several ranks or inside a Ray cluster, else inline.")
    ] = ExecutorKind.AUTO
    device: Annotated[Device, doc("auto is cuda if the workers have it.")] = Device.AUTO
    dtype: Annotated[
        DType,
        doc("auto is the checkpoint's on CUDA. The CPU has float32, which is auto, and bfloat16."),
    ] = DType.AUTO
    numerics: Annotated[
        Numerics,
        doc(
            "exact gives the same bits at any batch, schedule and TP size. fast gives that up for "
            "torch's matrix product and less traffic between ranks."
        ),
    ] = Numerics.EXACT
    enforce_eager: Annotated[
        bool, doc("Do not record the forward pass, on CUDA or on the CPU.")
    ] = False

    enable_batch_sharded_sampling: Annotated[
        bool, doc("Sample each request on its owner rank. Off, every rank samples every request.")
    ] = True
    return_sampling_mask: Annotated[bool, doc("The default for requests.")] = False
    logprobs_mode: Annotated[LogprobsMode, doc("The default for requests.")] = (
        LogprobsMode.RAW_LOGPROBS
    )
    max_logprobs: Annotated[
        int, doc("The most scores a request may ask for per token; -1 is no limit.", ge=-1)
    ] = 1024
    max_output_bytes: Annotated[
        int, doc("The most that a request's logits, scores, masks and routes may take.", ge=1)
    ] = 4 * 2**30
    logits_processors: Annotated[
        tuple[str, ...], doc("Logits processors, as module:Class, in the order they run.")
    ] = ()
    sampler: Annotated[str | None, doc("A custom sampler, as module:Class.")] = None

    max_model_len: Annotated[
        Positive | None, doc("The longest prompt plus output. The default is the model's.")
    ] = None
    max_num_seqs: Annotated[Positive, doc("The most sequences that a replica runs at once.")] = 256
    max_num_batched_tokens: Annotated[
        Positive, doc("The most tokens in one step. Longer prompts run in chunks.")
    ] = 2048
    async_scheduling: Annotated[bool, doc("Plan each step while the one before runs.")] = True
    enable_prefix_caching: Annotated[bool, doc("Reuse KV blocks across requests.")] = True
    num_speculative_tokens: Annotated[
        int, doc("Tokens to draft a step, by n-gram lookup by default.", ge=0, le=64)
    ] = 0

    block_size: Annotated[
        int, doc("Tokens per KV block: a multiple of 16.", ge=16, le=4096, multiple_of=16)
    ] = 16
    num_kv_blocks: Annotated[
        Positive | None, doc("Blocks in the KV cache. The default follows from free memory.")
    ] = None
    gpu_memory_utilization: Annotated[
        float, doc("The share of each device's memory that the engine may fill.", gt=0, le=1)
    ] = 0.92
    profile: Annotated[
        str | None, doc("Write a Chrome trace of each step's stages to this file.")
    ] = None

    startup_timeout: Annotated[
        float, doc("Seconds that the workers may take to load the model.", gt=0, le=1e6)
    ] = 1800.0
    placement_timeout: Annotated[
        float, doc("Seconds to wait for a Ray cluster to have room for the workers.", gt=0, le=1e6)
    ] = 60.0
    step_timeout: Annotated[
        float, doc("Seconds that a step may take before its ranks count as hung.", gt=0, le=1e6)
    ] = 300.0
    max_restarts: Annotated[
        int, doc("How often the workers are rebuilt after a failure.", ge=0)
    ] = 10
    enable_return_routed_experts: Annotated[
        bool, doc("Keep the experts that each token was routed to. Also the default for requests.")
    ] = False
    speculative_config: Annotated[
        dict[str, Any] | None,
        doc("How to draft: method (ngram, mtp or draft_model), num_speculative_tokens and model."),
    ] = None
    enable_auto_tool_choice: Annotated[
        bool, doc("Let the model decide whether a chat reply calls a tool.")
    ] = True
    tool_call_parser: Annotated[
        str | None, doc("The format of tool calls. The default is the checkpoint's own.")
    ] = None
    reasoning_parser: Annotated[
        str | None, doc("The format of reasoning, or none. The default is the checkpoint's own.")
    ] = None
    revision: Annotated[str | None, doc("The hub model's branch, tag or commit.")] = None
    download_dir: Annotated[str | None, doc("Where to keep what is fetched from the hub.")] = None
    load_format: Annotated[LoadFormat, doc("dummy makes random weights.")] = LoadFormat.AUTO
    quantization: Annotated[str | None, doc("Refuse a checkpoint that is not quantised.")] = None
    hf_overrides: Annotated[dict[str, Any] | None, doc("Keys to replace in config.json.")] = None
    generation_config: Annotated[
        str, doc("Sampling defaults: auto is the checkpoint's, vllm is none, or give a folder.")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, doc("Sampling defaults on top of those.")
    ] = None
    chat_template: Annotated[str | None, doc("A Jinja file, or the template itself.")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, doc("Defaults for the template's variables.")
    ] = None
    seed: Annotated[
        int | None, doc("Decides the seeds that are drawn for requests without one.")
    ] = None
    data_parallel_size: Annotated[
        Positive, doc("Replicas of the model behind one driver, each on ranks of its own.")
    ] = 1
    decode_context_parallel_size: Annotated[
        Positive, doc("How many of the ranks split each sequence's latent cache: 1, 2, 4 or 8.")
    ] = 1
    diffusion_config: Annotated[
        dict[str, Any] | None,
        doc("How a diffusion model denoises: canvas_length, max_denoising_steps, model_options."),
    ] = None
