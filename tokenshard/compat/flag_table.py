"""What each flag of `vllm serve` does here, from vLLM 0.6 to 0.36. They are `LLM`'s arguments too.

A name that ends in = takes a value. The first row that fits a flag and its value decides.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Works:
    flags: str
    # Gives our settings for the flag's value, or raises ValueError with the reason for refusing it.
    # A flag with no `convert` is the setting of the same name.
    convert: Callable[[Any], dict[str, Any]] | None = None
    notice: str | None = None  # Logged if `convert` gives no setting.


@dataclass(frozen=True)
class Passes:
    """The flag cannot change a result here."""

    flags: str
    notice: str
    only: tuple[Any, ...] = ()  # If not empty, the row fits these values alone.


@dataclass(frozen=True)
class Refused:
    flags: str
    reason: str
    unless: tuple[Any, ...] = ()  # The values that ask for nothing, besides off, 0 and empty ones.


_ONLY_TRANSFORMERS = (
    "only transformers' config, weights, fast tokenizer and Jinja template are read, and other "
    "files may give other results; leave it out to use those"
)
_OWN_KERNELS = "Tokenshard has its own kernels and CUDA graphs"
# These keys of vLLM's tables choose a kernel or size its work. Others change the maths.
_KERNEL_KEY = re.compile(
    r"(\w+_)?backend(_per_kind)?|flash_attn_\w+|flex_attn_\w+|use_(trtllm|cudnn)_\w+"
    r"|use_prefill_decode_attention|disable_flashinfer_\w+|sparse_mla_\w+"
)


def _becomes(setting: str, **renamed: Any) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {setting: renamed.get(value, value) if isinstance(value, str) else value}


def _dtype(value: Any) -> dict[str, Any]:
    name = str(value or "auto").removeprefix("torch.")
    return {"dtype": {"half": "float16", "float": "float32"}.get(name, name)}


def _lora_modules(value: Any) -> dict[str, Any]:
    """A settings file may have each module as a table."""
    listed = value if isinstance(value, list | tuple) else [value] if value else []
    return {"lora_modules": [json.dumps(m) if isinstance(m, dict) else m for m in listed]}


def _load_format(value: Any) -> dict[str, Any]:
    if value == "mistral":
        raise ValueError(_ONLY_TRANSFORMERS)
    return {"load_format": value}


def _skipped_layers(layers: Any) -> dict[str, Any]:
    if layers not in ([], (), ""):  # Unlike the 0 of other flags, this one's names a layer.
        raise ValueError("all layers have one --kv-cache-dtype; leave it out")
    return {}


def _kernel_choices(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("it must be a JSON object")
    for key, value in config.items():
        if value and value != "auto" and not _KERNEL_KEY.fullmatch(str(key)):
            raise ValueError(f"{key!r} may change results and cannot be applied; leave it out")
    return {}


def _grammar_backend(name: Any) -> dict[str, Any]:
    """Older releases of vLLM take options after the name, as in xgrammar:disable-any-whitespace."""
    if options := set(str(name).partition(":")[2].split(",")) - {"", "no-fallback"}:
        raise ValueError(f"{min(options)!r} cannot be set for all requests; see structured_outputs")
    return {}


def _served_model_name(names: Any) -> dict[str, Any]:
    return {"served_model_name": names[0] if isinstance(names, list) and len(names) == 1 else names}


def _max_model_len(value: Any) -> dict[str, Any]:
    return {"max_model_len": None if value in (-1, "auto") else value}


def _api_key(value: Any) -> dict[str, Any]:
    """A key of the wrong type is refused here, since the usual message would quote it."""
    match value:
        case str(key) | [str(key)]:
            return {"api_key": key}
    raise ValueError("the server takes one key, as text")


def _hf_token(value: Any) -> dict[str, Any]:
    """Sets HF_TOKEN, which the hub's client reads. As a setting, the token would show in /info."""
    if isinstance(value, str):
        os.environ["HF_TOKEN"] = value
    return {}


def _structured_outputs(config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("it must be a JSON object")
    for key, value in config.items():
        if value and key not in ("backend", "disable_fallback", "reasoning_parser"):
            raise ValueError(f"{key!r} cannot be set for all requests; see structured_outputs")
    _grammar_backend(config.get("backend"))
    return {key: value for key, value in config.items() if key == "reasoning_parser"}


SHORT_FORMS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_rank": "-dpn",
    "nnodes": "-n",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_address": "-dpa",
    "node_rank": "-r",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_backend": "-dpb",
    "quantization": "-q",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
    "enable_expert_parallel": "-ep",
    "api_server_count": "-asc",
    "optimization_level": "-O",
    "compilation_config": "-cc",
    "speculative_config": "-sc",
    "attention_config": "-ac",
    "diffusion_config": "-dc",
}

TABLE: list[Works | Passes | Refused] = [
    # The model and its files
    Passes(
        "load-format=",
        "weights are read from the checkpoint's safetensors files, in transformers' layout",
        only=("hf", "fastsafetensors", "instanttensor", "runai_streamer"),
    ),
    Works("""
        model= tokenizer= revision= download-dir= hf-overrides= quantization= trust-remote-code
        device= seed= generation-config= override-generation-config=
    """),
    Works("load-format=", _load_format),
    Works("dtype=", _dtype),
    Works("served-model-name=", _served_model_name),
    Works("max-model-len=", _max_model_len),
    Works("rope-scaling=", _becomes("hf_overrides.rope_scaling")),
    Works("rope-theta=", _becomes("hf_overrides.rope_theta")),
    Works("hf-token=", _hf_token),
    Passes(
        "tokenizer-mode= config-format=",
        "the checkpoint's files for transformers give the config, tokenizer and chat template",
        only=("auto", "hf"),
    ),
    Refused("tokenizer-mode= config-format=", _ONLY_TRANSFORMERS),
    Refused(
        "tokenizer-revision=",
        "only the model's own tokenizer at --revision can be chosen; give a folder as --tokenizer",
    ),
    Refused("hf-config-path= model-weights=", "put the files in one folder, or use --hf-overrides"),
    Passes("skip-tokenizer-init", "a tokenizer is loaded if there is one; see detokenize"),
    Refused("code-revision=", "code in a checkpoint is never run; leave it out"),
    Refused("model-impl=", "models run on Tokenshard's own code; leave it out", ("auto", "vllm")),
    Passes(
        """safetensors-load-strategy= safetensors-prefetch-num-threads= pt-load-map-location=
        safetensors-prefetch-block-size= model-loader-extra-config= ignore-patterns=
        use-tqdm-on-load max-parallel-loading-workers= allow-deprecated-quantization
        release-weight-page-cache shuffle-safetensors-files model-share-config=""",
        "each rank reads just its own slices of the safetensors files",
    ),
    Refused("quantization-config=", "give --quantization fp8 or int8, or a quantised checkpoint"),
    Refused("disable-sliding-window", "windows follow the config; change it with --hf-overrides"),
    Passes(
        "runner= task= convert=",
        "a checkpoint of a class ...ForSequenceClassification is scored, and any other generates",
        only=("pooling", "classify", "reward"),
    ),
    Refused(
        "runner= task= convert= io-processor-plugin=",
        "there are no embeddings or rerankers; only a score head is served, at /classify",
        unless=("auto", "generate", "none"),
    ),
    Refused(
        "pooler-config= override-pooler-config=",
        "a score head reads the last token; give use_activation in each request",
    ),
    Refused("enable-prompt-embeds", "prompts cannot be embeddings; send text or token ids"),
    Refused("omni mm-encoder-only", "only text is generated; leave it out"),
    Passes(
        """language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains=
        enable-mm-embeds interleave-mm-strings media-io-kwargs= mm-processor-kwargs= mm-tensor-ipc=
        mm-processor-cache-gb= mm-processor-cache-type= mm-hasher-algorithm= mm-encoder-tp-mode=
        mm-shm-cache-max-object-size-mb= mm-encoder-attn-backend= mm-encoder-attn-dtype=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin=
        skip-mm-profiling video-pruning-rate= video-pruning-method= mm-processor-device=
        mm-ipc-gpu-memory-gb= mm-device-do-normalize disable-mm-preprocessor-cache
        disable-chunked-mm-input enable-mm-processor-stats ec-manager-config= ec-events-config=
        encoder-cache-size= mm-encoder-fp8-scale-save-every-wrap mm-shm-cache-buffer-name=
        mm-tensor-refs-config= trust-request-mm-kwargs""",
        "only text is served, and a request with images, audio or video is refused",
    ),
    # Adapters
    Works("enable-lora max-loras= max-lora-rank= max-expert-lora-rank= lora-target-modules="),
    Works("lora-modules=", _lora_modules),
    Works("lora-dtype=", lambda value: {"lora_dtype": _dtype(value)["dtype"]}),
    Refused(
        "default-mm-loras= enable-prompt-adapter prompt-adapters= qlora-adapter-name-or-path=",
        "only LoRA adapters of the language model are applied; give those to --lora-modules",
    ),
    Passes(
        "max-cpu-loras=", "a server keeps each adapter until it is unloaded, and LLM the last 16"
    ),
    Passes(
        """fully-sharded-loras enable-tower-connector-lora specialize-active-lora enable-lora-bias
        enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels=
        lora-extra-vocab-size= long-lora-scaling-factors= max-prompt-adapters=
        max-prompt-adapter-token=""",
        "adapters are split and run in one way, and one that needs more is refused as it loads",
    ),
    # Parallelism
    Works("tensor-parallel-size= data-parallel-size= enable-batch-sharded-sampling"),
    Passes("distributed-executor-backend=", "several ranks always run as Ray actors", only=("mp",)),
    Works("distributed-executor-backend=", _becomes("executor", uni="inline")),
    Works("worker-use-ray", lambda on: {"executor": "ray" if on else "auto"}),
    Refused(
        "pipeline-parallel-size=",
        "there is no pipeline parallelism; --tensor-parallel-size also spans nodes",
        unless=(1,),
    ),
    Passes("data-parallel-size-local=", "the replicas run wherever Ray has room"),
    Refused(
        "prefill-context-parallel-size=",
        "prefill has no ranks of its own; --decode-context-parallel-size applies to it too",
        unless=(1,),
    ),
    Passes("nnodes=", "the ranks run wherever Ray has room", only=(1,)),
    Refused(
        """nnodes= node-rank= headless data-parallel-rank= data-parallel-start-rank=
        headless-client-handshake-address=""",
        "one command drives all nodes; join them in a Ray cluster, and start it once",
    ),
    Passes(
        """data-parallel-address= data-parallel-rpc-port= data-parallel-backend= dp-sync-interval=
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb
        data-parallel-supervisor-port= dp-supervisor-probe-interval-s= aggregate-engine-logging
        dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= dcp-comm-backend=
        disable-nccl-for-dp-synchronization dcp-q-replicate dcp-kv-cache-interleave-size=
        cp-kv-cache-interleave-size= enable-elastic-ep elastic-ep-max-dp-size=
        data-parallel-coordinator-startup-timeout-seconds=""",
        "one driver routes to all replicas, and context parallelism has one layout",
    ),
    Passes(
        """enable-expert-parallel enable-ep-weight-filter all2all-backend= enable-eplb eplb-config=
        expert-placement-strategy= num-redundant-experts= eplb-window-size= eplb-step-interval=
        eplb-log-balancedness""",
        "each replica holds every expert, split evenly over its tensor-parallel ranks",
    ),
    Passes(
        """master-addr= master-port= numa-bind numa-bind-nodes= numa-bind-cpus=
        ray-workers-use-nsight disable-custom-all-reduce enable-shm-tensor-arena
        shm-tensor-arena-slots= shm-tensor-arena-slot-mb= enable-hc-sp""",
        "Ray places the ranks, and they talk through torch.distributed",
    ),
    Passes(
        """distributed-timeout-seconds= cpu-distributed-timeout-seconds= enable-fault-tolerance
        fault-tolerance-config= watchdog-config= all2all-timeout-seconds=""",
        "--step-timeout and --max-restarts decide when failed workers are rebuilt",
    ),
    Refused("device-ids=", "choose the GPUs with CUDA_VISIBLE_DEVICES"),
    Refused(
        "worker-cls= worker-extension-cls= scheduler-cls= model-class-overrides=",
        "vLLM's classes cannot run here; send weights with WeightSender, and extend sampling "
        "with --logits-processors",
        unless=("auto",),
    ),
    # Scheduling and the KV cache
    Works("""
        max-num-seqs= max-num-batched-tokens= async-scheduling enable-prefix-caching block-size=
        gpu-memory-utilization= enforce-eager
    """),
    Works("num-gpu-blocks-override=", _becomes("num_kv_blocks")),
    Works("max-num-queued-reqs=", _becomes("max_pending_sequences")),
    Passes(
        """enable-chunked-prefill max-num-partial-prefills= max-long-partial-prefills=
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive
        max-num-scheduled-tokens= prefill-schedule-interval=""",
        "long prompts always run in chunks of --max-num-batched-tokens",
    ),
    Passes(
        """max-num-active-seqs= max-num-queued-tokens= scheduler-reserve-full-isl watermark=
        scheduler-delay-factor= num-scheduler-steps= multi-step-stream-outputs stream-interval=
        num-lookahead-slots= disable-async-output-proc use-v2-block-manager enable-dbo ubatch-size=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
        async-scheduling-depth= cache-aware-admission-threshold= cache-aware-admission-window=
        enable-prefill-hold prefill-hold-max-wait= prefill-hold-ttft-weight=
        pp-microbatch-min-tokens= max-async-kv-loads-per-step= max-num-inflight-kv-loads=""",
        "it tunes vLLM's scheduler",
    ),
    Passes("scheduling-policy=", "requests run by their priority, and then in order of arrival"),
    Passes(
        "swap-space= preemption-mode= kv-offloading-size= kv-offloading-backend=",
        "the KV cache stays on the device, and what is evicted is computed again",
    ),
    Passes(
        """prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit=
        disable-hybrid-kv-cache-manager enable-extensible-kv-cache
        mamba-block-size= mamba-cache-mode= enable-mamba-shared-prefix-checkpoint use-replayssm
        replayssm-buffer-len= mamba-cache-philox-rounds=""",
        "it tunes vLLM's cache",
    ),
    Refused(
        "kv-sharing-fast-prefill swa-bounded-replay",
        "no layer leaves out tokens that a result depends on; leave it out",
    ),
    Works("kv-cache-dtype="),
    Refused(
        "calculate-kv-scales quantization-param-path=",
        "an FP8 cache has the checkpoint's scales, or else one for each token; leave it out",
    ),
    Works("kv-cache-dtype-skip-layers=", _skipped_layers, "it names no layer"),
    Refused(
        "mamba-cache-dtype= mamba-ssm-cache-dtype= enable-mamba-cache-stochastic-rounding",
        "recurrent states stay in float32, which keeps results exact; leave it out",
        unless=("auto", "float32"),
    ),
    Refused(
        "kv-cache-memory-bytes=",
        "the cache is not sized in bytes; use --num-kv-blocks or --gpu-memory-utilization",
    ),
    Refused(
        "cpu-offload-gb= offload-group-size=",
        "weights stay on the device; raise --tensor-parallel-size to make room",
    ),
    Passes(
        """offload-backend= cpu-offload-params= offload-num-in-group= offload-prefetch-step=
        offload-params=""",
        "it only tunes the offloading of weights",
    ),
    Refused(
        "kv-transfer-config= kv-events-config= ec-transfer-config= enable-prompt-token-ids",
        "the KV cache is not shared with other servers; let one server prefill and decode",
    ),
    Passes(
        """compilation-config= optimization-level= performance-mode= cudagraph-capture-sizes=
        cuda-graph-sizes= max-cudagraph-capture-size= max-seq-len-to-capture= attention-backend=
        max-context-len-to-capture= kernel-config= disable-cascade-attn moe-backend= linear-backend=
        sparse-indexer-topk-backend= monokernel ir-op-priority= enable-flashinfer-autotune
        mamba-backend= mamba-ssu-algorithm= gdn-prefill-backend= kda-prefill-backend=
        kda-decode-backend= mamba-prefill-backend= fail-on-environ-validation""",
        _OWN_KERNELS,
    ),
    Works(
        "attention-config= mamba-config= engram-config= additional-config= override-neuron-config=",
        _kernel_choices,
        _OWN_KERNELS,
    ),
    Refused("override-attention-dtype=", "attention runs in --dtype; leave it out", ("auto",)),
    # Sampling and outputs
    Works("""
        max-logprobs= logprobs-mode= return-sampling-mask enable-return-routed-experts
        logits-processors= speculative-config= num-speculative-tokens= diffusion-config=
    """),
    Works("spec-method=", _becomes("speculative_config.method")),
    Works("spec-model= speculative-model=", _becomes("speculative_config.model")),
    Works("spec-tokens=", _becomes("speculative_config.num_speculative_tokens")),
    Works("ngram-prompt-lookup-max=", _becomes("speculative_config.prompt_lookup_max")),
    Works("ngram-prompt-lookup-min=", _becomes("speculative_config.prompt_lookup_min")),
    Passes(
        """speculative-draft-tensor-parallel-size= speculative-max-model-len=
        speculative-disable-by-batch-size= speculative-disable-mqa-scorer""",
        "there is one way to draw a token, with or without drafts",
    ),
    Refused("use-fp64-gumbel", "there is one way to draw a token; leave it out"),
    Refused(
        "masked-token-ids=",
        "ids that the tokenizer lacks are always masked; ban others with --logits-processors",
    ),
    Passes("enable-trace-replay", "any request may give trace_decode_token_ids"),
    Refused("aux-output-config=", "for routes, use --enable-return-routed-experts"),
    Refused(
        "watermark-config= logits-processor-pattern=",
        "write the rule as a class, and give it to --logits-processors",
    ),
    # Chats, tools and grammars
    Works("""
        chat-template= default-chat-template-kwargs= enable-auto-tool-choice tool-call-parser=
        reasoning-parser=
    """),
    Works("structured-outputs-config=", _structured_outputs, "grammars use llguidance"),
    Works("guided-decoding-backend=", _grammar_backend, "grammars use llguidance"),
    Passes("guided-decoding-disable-fallback", "grammars use llguidance"),
    Passes("enable-reasoning", "--reasoning-parser is enough"),
    Passes("cohere-is-reasoning-model cohere-format=", "it only concerns Cohere's models"),
    Refused(
        "guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties",
        "say so in each request's structured_outputs or schema",
    ),
    Refused(
        "tool-parser-plugin= reasoning-parser-plugin= reasoning-config=",
        "parsers cannot be added or changed; leave it out to use the checkpoint's own format",
    ),
    Refused("tool-strict-level=", "give each tool `strict`, or a tool_choice", unless=("auto",)),
    Refused(
        "reasoning-effort-map= anthropic-disabled-thinking-effort=",
        "the template gets each request's own effort; send the one that it knows",
        unless=("auto",),
    ),
    Refused("tool-server=", "the server runs no tools; run them in the client"),
    Refused("exclude-tools-when-tool-choice-none", "leave tools out of such requests"),
    Refused("trust-request-chat-template", "requests cannot bring one; use --chat-template"),
    Refused("response-role=", "replies always have the role assistant", unless=("assistant",)),
    Refused(
        "chat-template-content-format=",
        "a template gets each message's content as one string; leave it out",
        unless=("auto", "string"),
    ),
    # The server
    Works("host= port= return-tokens-as-token-ids enable-prompt-tokens-details"),
    Works("enable-tokenizer-info-endpoint"),
    Works("api-key=", _api_key),
    Works("shutdown-timeout=", _becomes("drain_timeout")),
    Passes(
        """enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph enable-cumem-allocator
        sleep-preserve-parameter-names= enable-nccl-comm-suspend checkpoint-prepare-on-startup
        weight-transfer-config=""",
        "the engine can always sleep and take weights; over HTTP, add --enable-admin-routes",
    ),
    Passes("enable-scale-out tokens-only", "/inference/v1/generate is always served"),
    Passes(
        """api-server-count= disable-frontend-multiprocessing renderer-num-workers=
        tokenizer-pool-size= tokenizer-pool-type= tokenizer-pool-extra-config= disable-fastapi-docs
        enable-offline-docs h11-max-incomplete-event-size= h11-max-header-count=
        enable-flash-late-interaction enable-ssl-refresh ssl-ciphers=
        endpoint-plugin-stop-timeout=""",
        "it tunes vLLM's HTTP server",
    ),
    Passes(
        "enable-request-id-headers fingerprint-mode= fingerprint-value=",
        "a reply has its id in the body, and no system_fingerprint",
    ),
    Passes("max-tokenize-tokens=", "/tokenize and /detokenize take about a million tokens"),
    Passes("sse-keep-alive-interval=", "an idle stream sends nothing; let your proxy wait longer"),
    Refused("enable-force-include-usage", "send stream_options.include_usage with each request"),
    Refused(
        """ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= allowed-origins= allowed-methods=
        allowed-headers= allow-credentials root-path= middleware= uds= grpc grpc-port=""",
        "the server speaks plain HTTP over TCP, with no TLS, CORS or prefix; put a proxy in front",
    ),
    # Logs and metrics
    Works("log-level="),
    Works("disable-log-stats", lambda off: {"log_stats_interval": 0} if off else {}),
    Works("enable-log-requests", _becomes("access_log")),
    Works("disable-uvicorn-access-log", lambda off: {"access_log": not off}),
    Works("uvicorn-log-level=", lambda level: {"access_log": level in ("trace", "debug", "info")}),
    Passes(
        """disable-log-requests enable-log-outputs enable-log-deltas max-log-len=
        disable-access-log-for-endpoints=""",
        "prompts and outputs are never logged, and --access-log gives a line for each request",
    ),
    Passes(
        "logging-config= log-config-file= log-error-stack enable-logging-iteration-details",
        "the log goes to standard error, at --log-level",
    ),
    Passes(
        """otlp-traces-endpoint= collect-detailed-traces= show-hidden-metrics-for-version=
        kv-cache-metrics kv-cache-metrics-sample= cudagraph-metrics enable-mfu-metrics
        custom-histogram-buckets= per-request-spec-decode-metrics= enable-per-request-metrics
        enable-server-load-tracking enable-layerwise-nvtx-tracing profiler-config=
        jit-monitor-mode= jit-monitor-verbose""",
        "/metrics has a fixed set of metrics, and the only traces are those of --profile",
    ),
]
