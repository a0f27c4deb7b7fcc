"""Reads a command line or a settings file in any of the spellings that vLLM's parser takes."""

import json
import re
import tomllib
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import yaml

from tokenshard.api.errors import ConfigError
from tokenshard.compat.options import TAKES_VALUE
from tokenshard.formats import input_files

CONFIG_VERSION = 1
_SHORT_FORMS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpn": "data_parallel_rank",
    "n": "nnodes",
    "dpr": "data_parallel_start_rank",
    "dpa": "data_parallel_address",
    "r": "node_rank",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "q": "quantization",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "ep": "enable_expert_parallel",
    "asc": "api_server_count",
    "O": "optimization_level",
    "cc": "compilation_config",
    "sc": "speculative_config",
    "ac": "attention_config",
    "dc": "diffusion_config",
}
_FLAG = re.compile("--?[A-Za-z]")  # A lone dash and -1 are values.
_SCALED = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")


def split_arguments(
    args: Sequence[str], settings: Mapping[str, click.Option], others: Sequence[click.Parameter]
) -> tuple[dict[str, Any], list[str]]:
    """The settings, vLLM's flags and unknown flags by name, and what is left for click to parse.

    `others` are the command's parameters that are not among its `settings`.
    """
    for_click = {
        _key(spelling): (spelling, option)
        for option in others
        if isinstance(option, click.Option)
        for spelling in (*option.opts, *option.secondary_opts)
    }
    takes_value = TAKES_VALUE | {name: not option.is_flag for name, option in settings.items()}
    switches = [f"no_{name}" for name, valued in takes_value.items() if not valued]
    known = {*for_click, *takes_value, *switches}
    # Until the model has been named, a word after a flag's first value may be the model.
    has_model = any(arg.partition("=")[0] == "--model" for arg in args)
    given: dict[str, Any] = {}
    rest: list[str] = []
    queue = deque(args)
    while queue:
        if (arg := queue.popleft()) == "--":
            return given, [*rest, arg, *queue]
        if not _FLAG.match(arg):
            rest.append(arg)
            has_model = True
            continue
        flag, equals, attached = re.sub(r"^-O(?=\d)", "-O=", arg).partition("=")
        head, dot, path = flag.partition(".")
        name, values = _completed(_key(head), known), [attached] if equals else []
        if name in for_click and not dot:
            spelling, option = for_click[name]
            if name == "help":  # vLLM's takes a topic.
                equals = attached = ""
            needs_value = not (option.is_flag or equals) and queue
            rest += [spelling, queue.popleft()] if needs_value else [spelling + equals + attached]
            continue
        if name in switches or (takes_value.get(name) is False and not dot):
            given[name] = _loose(attached.lower()) if equals else True
            given = _without_negations(given)
            continue
        setting = None if dot else settings.get(name)
        takes_several = setting is None or setting.multiple or name == "api_key"
        while queue and not _FLAG.match(queue[0]):
            if values and not (takes_several and (has_model or name not in known)):
                break
            values.append(queue.popleft())
        if setting and not values:
            if not queue or _key(queue[0].partition("=")[0]) in known:
                raise click.UsageError(f"{flag} needs a value.")
            values.append(queue.popleft())  # A key or a name may begin with a dash.
        if path.endswith("+"):
            key = f"{name}.{path[:-1]}"
            given[key] = [*given.get(key, ()), *map(_loose, ",".join(values).split(","))]
        elif setting and setting.multiple:
            # Only this flag adds up when it is repeated. For any other, the last one wins.
            given[name] = [*given.get(name, ()), *values] if name == "logits_processors" else values
        else:
            read = values if setting else [_loose(value) for value in values] or [True]
            given[name + dot + path] = read[0] if len(read) == 1 else read
    return given, rest


def read_config(path: Path) -> dict[str, Any]:
    """The options in a YAML or TOML file. Keys may be spelled as flags are."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    try:
        with path.open("rb") as file:
            text = input_files.as_text(file)
            # Given a stream, YAML's errors quote no line, which might hold the API key.
            content = (yaml.safe_load(text) or {}) if is_yaml else tomllib.loads(text.read())
    except (OSError, ValueError, yaml.YAMLError) as error:
        kind = "YAML" if is_yaml else "TOML"
        raise ConfigError(f"cannot read {path} as {kind}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold lines of the form 'name: value'")
    if (version := content.pop("format_version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise ConfigError(
            f"{path} has format_version {version!r}; this release reads {CONFIG_VERSION}"
        )
    options = {}
    for key, value in content.items():
        head, dot, inner = str(key).partition(".")
        is_json = isinstance(value, str) and value.startswith('{"')
        options[_key(head) + dot + inner] = _loose(value) if is_json else value
    return _without_negations(options)


def parse_integer(text: str) -> int:
    """4k is 4,000 and 4K is 4,096, as in vLLM. A script that reads a table may write 4 as 4.0."""
    if not (match := _SCALED.fullmatch(text.strip())):
        return int(re.sub(r"\.0*$", "", text))
    if match[1]:
        return round(float(match[1]) * 1000 ** (1 + "kmgt".index(match[2])))
    return int(match[3]) * 1024 ** (1 + "KMGT".index(match[4]))


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _completed(name: str, known: Collection[str]) -> str:
    """A short form, or the beginning of exactly one flag, stands for that flag."""
    if name in known:
        return name
    longer = [flag for flag in known if flag.startswith(name)]
    return _SHORT_FORMS.get(name) or (longer[0] if len(longer) == 1 else name)


def _without_negations(options: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for name, value in options.items():
        negated = name.startswith("no_") and isinstance(value, bool)
        plain[name.removeprefix("no_") if negated else name] = not value if negated else value
    return plain


def _loose(text: str) -> Any:
    """A value whose type no setting declares: JSON if it reads as such, and otherwise text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
