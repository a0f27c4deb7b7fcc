import re
import shlex
import subprocess
import sys

import pytest

from tests.capture.commands import tokenshard
from tests.cli.commands import parsed
from tokenshard import EngineConfig, SamplingParams, __version__
from tokenshard.cli import SUMMARIES
from tokenshard.server.config import ServerConfig

LINES = {
    "generate": "M --prompt a",
    "serve": "M",
    "run-batch": "M -i in -o out",
    "capture": "M --text in --output out",
    "kld": "M --reference reference",
}
# Flags that only other commands have a use for.
FOREIGN = {
    "generate": ["--port 1", "--no-access-log", "--enable-auto-tool-choice", "--output-kind 1"],
    "serve": ["--temperature 0", "--max-tokens 1"],
    "run-batch": ["--host localhost", "--drain-timeout 1", "--top-k 1"],
    "capture": ["--return-sampling-mask", "--max-logprobs 1", "--diffusion-config.a 1"],
    "kld": ["--sampler a:B", "--chat-template a", "--logprobs-mode raw_logits", "--seed 1"],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").touch()


def listed(command):
    """The names of the flags in a command's help."""
    flags = re.findall(r"(?m)^  (?:-\w+, )?--(?:\[no-\])?([\w-]+)", tokenshard(command, "-h").out)
    return {flag.replace("-", "_") for flag in flags}


def test_the_first_help_gives_each_commands_whole_summary():
    asked, bare = tokenshard("--help"), tokenshard()
    assert (asked.status, bare.status, bare.err) == (0, 2, asked.out)
    assert all(summary in asked.out for summary in SUMMARIES.values())
    assert tokenshard("--version")[:2] == (0, f"tokenshard, version {__version__}\n")
    status, _, err = tokenshard("genrate")
    assert status == 2 and "'genrate'" in err and "generate" in err


def test_help_lists_every_field_that_has_an_effect_and_no_flag_of_vllms():
    fields = {*EngineConfig.__struct_fields__, *ServerConfig.__struct_fields__}
    assert listed("serve") ^ fields == {"help", "config", "log_level", "trust_remote_code"}
    unlisted = {*SamplingParams.__struct_fields__} - listed("generate")
    assert unlisted == {"output_kind", "spaces_between_special_tokens"}
    assert "\nScheduling and memory:\n  --max-num-seqs N" in tokenshard("serve", "--help=all").out


@pytest.mark.parametrize("command", SUMMARIES)
def test_help_fits_the_terminal_and_breaks_no_flag(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = tokenshard(command, "--help").out.splitlines()
    assert max(map(len, lines)) <= 80
    assert [line for line in lines if re.search(r"(\w-|default:)$", line)] == []


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "tokenshard", "serve", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "argparse" in modules
    assert not modules & {"torch", "ray", "transformers", "numba", "uvicorn", "click"}


@pytest.mark.parametrize("command", FOREIGN)
def test_another_commands_flag_is_refused_and_not_listed(command):
    assert parsed(command, *LINES[command].split())[0]
    options, err = parsed(command, *" ".join([LINES[command], *FOREIGN[command]]).split())
    assert options is None
    for flag in (re.match(r"[\w-]+", words)[0] for words in FOREIGN[command]):
        assert f"{flag} does not apply to tokenshard {command}" in err
        assert flag[2:].removeprefix("no-").replace("-", "_") not in listed(command)


def test_a_file_may_hold_another_commands_settings(tmp_path):
    (tmp_path / "a.toml").write_text("port = 1\nreturn_sampling_mask = true\nblock_size = 32")
    options, err = parsed("kld", *LINES["kld"].split(), "--config=a.toml")
    assert options.engine == {"model": "M", "block_size": 32}
    assert err.count("has no effect here") == 2


@pytest.mark.parametrize(
    "text", ["-x", "---", "--", "- a", "--not a flag", "-O3 is", "a_b.c=d", ""]
)
def test_text_is_kept_as_written(text):
    options, err = parsed("generate", "M", "--prompt", text, f"--prompt={text}", "--stop", text)
    assert (options.prompts, options.sampling) == ([text, text], {"stop": [text]}), err


@pytest.mark.parametrize("text", ["-n", "-h", "--seed", "--seed=1 is a flag", "-q. what"])
def test_a_prompt_may_look_like_a_flag(text):
    assert parsed("generate", "M", "--prompt", text)[0].prompts == [text]


def test_a_key_takes_several_values_once_the_model_is_named():
    line = "M --extra-args.a+ x,y 1 --extra-args.b 1 2 --prompt p"
    assert parsed("generate", *line.split())[0].sampling["extra_args"] == {
        "a": ["x", "y", 1],
        "b": [1, 2],
    }
    assert parsed("generate", "--extra-args.b", "1", "M")[0].positionals == ["M"]


def test_sampling_flags_take_the_spellings_of_settings():
    line = (
        "--stop a M --stop b c --max_tok 1k --frequency-penalty -1e-1 -n 2 --no-detokenize "
        "--stop-token-ids 1,2 --extra-args.a_b 1.5 --extra-args.c+ x"
    )
    assert parsed("generate", *line.split())[0].sampling == {
        "stop": ["a", "b", "c"],
        "max_tokens": 1000,
        "frequency_penalty": -0.1,
        "n": 2,
        "detokenize": False,
        "stop_token_ids": [1, 2],
        "extra_args": {"a_b": 1.5, "c": ["x"]},
    }


def test_models_may_stand_between_flags():
    line = "--swap-space 4 A --reference r B C --worst 1 -- -D"
    assert parsed("kld", *line.split())[0].positionals == ["A", "B", "C", "-D"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve", "MODEL is missing"),
        ("kld --reference r", "MODEL is missing"),
        ("serve M --model N", "MODEL or --model, not both"),
        ("generate M --prompt two words", "unexpected argument 'words'"),
        ("serve M --port --host a", "--port: expected one argument"),
        ("serve M --api=s3cret", "--api is ambiguous: it begins --api-key, --api-server-count"),
        ("serve --api-kye s3cret M", "did you mean --api-key?"),
        ("serve M --no-port", "unknown option '--no-port'"),
        ("serve M --enforce-eager=maybe", "--enforce-eager"),
        ("serve M --log-level loud", "log_level='loud'"),
        ("""serve M --served-model-name a --hf-overides='{"a": 1}'""", "mean --hf-overrides?"),
        ("generate M --prompt.a b", "unknown option '--prompt.a'"),
        ("generate M --promt a", "did you mean --prompt?"),
        ("generate M --input .", "'.' is a folder"),
        ("capture M --text in", "required: --output"),
        ("capture M --text in --output in", "'in' is a file"),
        ("capture M --text in --output out --context 1", "--context: 1 is less than 2"),
        ("capture M --text in --output out --context 1g", "is more than 10000000"),
        ("capture M --text in --output out --generate x", "invalid integer value: 'x'"),
        ("kld --logits in --reference r -tp 2", "--tensor-parallel-size does not go with --logits"),
        ("kld A B --reference r --profile p", "--profile goes with one MODEL only"),
        ("export --token-ids out", "give one CAPTURE folder"),
        ("export C --token-ids out -tp 2", "unknown option '--tp'"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(line, cause):
    status, out, err = tokenshard(*shlex.split(line))
    assert (status, out) == (2, "")
    assert cause in err and "s3cret" not in err


def test_a_reader_that_has_left_is_no_error_to_report():
    script = """if True:
        import os
        from tokenshard.cli import export, main
        export.run = lambda options: print("a result", flush=True)
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        main()
    """
    run = subprocess.run([sys.executable, "-c", script, "export"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "")
