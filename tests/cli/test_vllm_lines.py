"""Command lines that were written for `vllm serve`."""

import json
import shlex
import sys

import pytest

from tests.capture.commands import tokenshard
from tests.checkpoints import tiny_checkpoint
from tests.cli import commands
from tests.server.harness import COMPLETIONS, Client
from tokenshard import LLM, ConfigError, EngineConfig
from tokenshard.cli import serve
from tokenshard.compat import flag_table
from tokenshard.server.config import ServerConfig

YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
RECIPE = """
kv-cache-dtype: auto
compilation-config: '{"pass_config":{"enable_noop":true}}'
async-scheduling: true
no-enable-prefix-caching: true
max-num-batched-tokens: 8192
"""
# From model cards, recipes and deployment scripts. The words are those of each refusal.
LINES = {
    "M --dtype auto --api-key token-abc123": [],
    "M --enable-reasoning --reasoning-parser deepseek_r1": [],
    f"M --rope-scaling '{YARN}' --max-model-len 131072": [],
    "M --enable-auto-tool-choice --tool-call-parser qwen3_coder --max-model-len 65536 "
    "--gpu-memory-utilization 0.90": [],
    "M -tp 2 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 "
    "--enable-prefix-caching": [],
    "M --max-model-len 8192 --max-num-seqs 8 --served-model-name qwen3-32b --reasoning-parser "
    """qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'""": [],
    "M --tokenizer-mode mistral --config-format mistral --load-format mistral "
    "--limit-mm-per-prompt.image 4 --max-model-len 16384": ["--tokenizer-mode", "--load-format"],
    "M --tokenizer_mode mistral --config_format mistral --load_format mistral "
    "--tool-call-parser mistral --enable-auto-tool-choice": ["--config-format 'mistral'"],
    "M --tool-call-parser mistral --enable-auto-tool-choice --limit-mm-per-prompt.image 4": [],
    "M --disable-log-requests --tensor-parallel-size=1 --max-num-seqs=64 --max-model-len=32768 "
    "--no-enable-prefix-caching": [],
    "M --config recipe.yaml --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240": [],
    "--model M --host 0.0.0.0 --port 8000 --generation-config vllm --swap-space 16 --seed 42": [],
    "M --gpu-memory-utilization 0.4 --max-model-len 8192 --kv-offloading-size 5 "
    "--disable-hybrid-kv-cache-manager --enable-chunked-prefill --allowed-local-media-path /": [],
    """M --speculative-config '{"method": "ngram", "num_speculative_tokens": 5, """
    """"prompt_lookup_max": 4}' -O3""": [],
    """M --load-format dummy --enable-sleep-mode --weight-transfer-config '{"backend":"nccl"}' """
    "--logprobs-mode processed_logprobs --max-logprobs -1 --return-tokens-as-token-ids": [],
    "M -dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm": [],
    "M --enable-lora --enable-prompt-adapter": ["--enable-prompt-adapter:"],
    "M --served-model-name qwen3-8b --runner pooling --convert embed": ["no embedding"],
    "M --scheduling-policy priority --enable-tokenizer-info-endpoint --enable-prefill-hold": [],
    "M --kv-cache-dtype fp8_e4m3 --max-model-len 4096": [],
    "M --kv-cache-dtype fp8_e5m2": ["fp8_e5m2", "fp8_e4m3"],
    "M --kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0": ["one --kv-cache-dtype"],
    "M --quantization awq": ["is not quantised"],
    "M --data-parallel-size 1 --kv-cache-dtype fp8 --attention-backend CUSTOM -pp 2": [
        "no pipeline parallelism",
    ],
    "M --speculative-config.method mtp --speculative-config.num_speculative_tokens 1": ["no MTP"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return tiny_checkpoint(folder, num_hidden_layers=1, max_position_embeddings=65536)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(serve, "_set_up_process", lambda: None)
    (tmp_path / "recipe.yaml").write_text(RECIPE)


@pytest.mark.parametrize("line", LINES)
def test_a_public_line_starts_or_names_what_is_lacking(line, model, monkeypatch):
    replies = []

    def answer_one(server, engine, config):
        server.serve(engine)
        with Client(server.url) as client:
            headers = {"authorization": f"Bearer {config.api_key}"}
            body = {"prompt": "the", "max_tokens": 2, "ignore_eos": True}
            replies.append(client.ok(COMPLETIONS, body, headers=headers))

    monkeypatch.setattr(serve, "_serve", answer_one)
    args = [model if word == "M" else word for word in shlex.split(line)]
    run = tokenshard("serve", *args, "--host=127.0.0.1", "--port=0", "--num-kv-blocks=8")
    assert run.status == (2 if LINES[line] else 0), run.err
    assert [words for words in LINES[line] if words not in run.err] == []
    assert [r["usage"]["completion_tokens"] for r in replies] == ([] if LINES[line] else [2])


def parsed(line):
    """The engine's settings and the server's, and what was printed."""
    options, err = commands.parsed("serve", *shlex.split(line))
    return options and options.engine, options and ServerConfig(**options.server), err


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("M --max_model_len 4k --max-num-seqs=1K", {"max_model_len": 4000, "max_num_seqs": 1024}),
        ("M --max-model-len 25.6k", {"max_model_len": 25600}),
        ("M --max-model-len -1 --quantization None", {}),
        ("M --dtype half --tensor-parallel 2", {"dtype": "float16", "tensor_parallel_size": 2}),
        (
            "--trust_remote_code --served-model-name a M",
            {"trust_remote_code": True, "served_model_name": "a"},
        ),
        ("M --served-model-name a 7", {"served_model_name": ["a", "7"]}),
        ("--enable-chunked-prefill M --no-enable_prefix_caching", {"enable_prefix_caching": False}),
        ("M --enforce-eager --no-enforce-eager --enforce-eager", {"enforce_eager": True}),
        (
            "M --enforce-eager=True --async-scheduling=false",
            {"enforce_eager": True, "async_scheduling": False},
        ),
        (
            "M --no-enforce-eager=false --tp 2 -q=fp8",
            {"enforce_eager": True, "tensor_parallel_size": 2, "quantization": "fp8"},
        ),
        ("--served-model-name a b --model M", {"served_model_name": ["a", "b"]}),
        ("M --served-model-name a b --served-model-name -c", {"served_model_name": "-c"}),
        (
            "--swap-space 4 M --logits-processors a:A b:B --logits-processors c:C",
            {"logits_processors": ["a:A", "b:B", "c:C"]},
        ),
        (
            "--hf-over.a -1 --hf-overrides.b --seed 1 -- M",
            {"hf_overrides": {"a": -1, "b": True}, "seed": 1},
        ),
        ("M --distributed-executor-backend uni", {"executor": "inline"}),
        ("M --num-gpu-blocks-override 9 -cc.mode=3 -O 2", {"num_kv_blocks": 9}),
        ("M --revision 123 --tokenizer-revision 123", {"revision": "123"}),
        (
            """M --hf-overrides '{"a": 1}' --hf-overrides.b.c_d=false --hf-overrides.e+ x,2""",
            {"hf_overrides": {"a": 1, "b": {"c_d": False}, "e": ["x", 2]}},
        ),
        (
            "M --spec-tokens 3 -sc.method ngram",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        ),
    ],
)
def test_vllms_spellings(line, expected, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings, _, err = parsed(line)
    assert settings == {"model": "M"} | expected, err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yml",
            "model: M\nport: 1\napi-key: 123\nmax-model-len: 2k\nkv-cache-dtype: fp8\nseed: 1",
        ),
        (
            "a.toml",
            'model="M"\nport=1\napi_key="123"\nmax_model_len=2000\nformat_version=1\nseed=1',
        ),
    ],
)
def test_a_file_holds_server_options_too_and_flags_win(tmp_path, name, text):
    (tmp_path / name).write_text("\ufeff" + text, encoding="utf-8")
    settings, server, _ = parsed(
        f"--config {name} --seed 2 --kv-cache-dtype auto --disable-log-stats"
    )
    assert settings == {"model": "M", "max_model_len": 2000, "seed": 2, "kv_cache_dtype": "auto"}
    assert server == ServerConfig(port=1, api_key="123", log_stats_interval=0)


def test_the_log_level_is_the_flags_then_the_files_then_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    (tmp_path / "a.toml").write_text('log_level = "info"')
    lines = "", "--config a.toml", "--config a.toml --log-level error"
    assert [bool(parsed(f"M --swap-space 4 {line}")[2]) for line in lines] == [False, True, False]


def test_a_flag_without_effect_gets_one_line_unless_the_level_hides_it():
    line = "M --swap-space 4 --pipeline-parallel-size 1"
    swap, pipeline = parsed(line)[2].splitlines()
    assert "WARNING --swap-space has no effect" in swap and "--pipeline-parallel-size" in pipeline
    assert parsed(line + " --log-level ERROR")[2] == ""


@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("attention_config", {"use_non_causal": True}, {"backend": "FLASH_ATTN"}),
        ("attention_config", {"indexer_kv_dtype": "mxfp4"}, {"indexer_kv_dtype": "auto"}),
        ("mamba_config", {"enable_stochastic_rounding": True}, {"backend": "triton"}),
        ("additional_config", {"quantize": "int8"}, {}),
        ("override_attention_dtype", "fp8", "auto"),
        ("tokenizer_mode", "mistral", "auto"),
        ("tokenizer_mode", "slow", "hf"),
        ("config_format", "mistral", "hf"),
        ("load_format", "mistral", "safetensors"),
        ("model_impl", "transformers", "vllm"),
        ("code_revision", "v2", None),
        ("guided_decoding_backend", "xgrammar:disable-any-whitespace", "xgrammar:no-fallback"),
        ("kv_sharing_fast_prefill", True, False),
        ("swa_bounded_replay", True, False),
        ("calculate_kv_scales", True, False),
        ("enable_mamba_cache_stochastic_rounding", True, False),
        ("use_fp64_gumbel", True, False),
    ],
)
def test_a_value_that_changes_results_in_vllm_is_refused_on_every_front(
    tmp_path, name, value, harmless
):
    flag = "--" + name.replace("_", "-")
    for given in value, harmless:
        (tmp_path / "a.yaml").write_text(json.dumps({name: given}))
        word = given if isinstance(given, str) else json.dumps(given)
        for line in f"M {flag}={shlex.quote(word)}", "M --config a.yaml":
            settings, _, err = parsed(line)
            assert (settings is None and flag in err) if given is value else settings, err
    with pytest.raises(ConfigError, match=f"{name}.*leave it out|{name}.*cannot be set"):
        LLM("M", **{name: value})


def test_another_tokenizer_does_not_take_the_models_revision():
    settings, _, err = parsed("M --tokenizer T --revision v2 --tokenizer-revision v2")
    assert settings is None and "--tokenizer-revision" in err


def test_every_refusal_comes_in_one_run_and_only_typos_get_a_guess():
    err = parsed(
        "M -pcp 2 --pooler-config.task embed --port 70000 --max-num-seqs 0 --api-key "
        "s3cret s4cret --disable-prefix-caching --expert-parallel-size 2 --data-paralel-size 2"
    )[2]
    assert "8 problems" in err and "cret" not in err
    assert err.count("did you mean") == err.count("did you mean --data-parallel-size?") == 1


def test_the_table_gives_a_flag_one_shape_and_names_only_settings_that_exist():
    flags = {flag for row in flag_table.TABLE for flag in row.flags.split()}
    assert not {flag + "=" for flag in flags} & flags
    same = [r.flags for r in flag_table.TABLE if isinstance(r, flag_table.Works) and not r.convert]
    names = set(" ".join(same).replace("-", "_").replace("=", "").split()) - {"log_level"}
    assert names <= {*EngineConfig.__struct_fields__, *ServerConfig.__struct_fields__}
