"""The settings of a command that runs a model: from our flags, vLLM's flags and a file."""

import argparse
import logging
import os
import sys
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.fields import Heading
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import check_fields
from tokenshard.cli import terminal
from tokenshard.cli.flags import Flag, spellings
from tokenshard.cli.parser import Parser, SeveralValues, flag_of, name_of, untyped
from tokenshard.cli.values import input_file
from tokenshard.compat.options import SETTINGS, TAKES_VALUE, Translation, nested, translate
from tokenshard.formats import input_files
from tokenshard.server.config import ServerConfig

logger = logging.getLogger(__name__)

CONFIG_VERSION = 1
_LEVELS = "debug", "info", "warning", "error", "critical"
_LEVEL_VARIABLES = "TOKENSHARD_LOG_LEVEL", "VLLM_LOGGING_LEVEL"
_EPILOG = (
    "MODEL is a Hugging Face hub name or a folder. vLLM's flags work too, or say what to use in "
    "their place. An integer may be written as 4k (4000) or 4K (4096), and JSON a key at a time, "
    "as in --hf-overrides.rope_theta 1e6."
)


class SettingsParser(Parser):
    """Adds to the parsed options `engine`, `server` and `sampling`: the fields that the user set.

    The engine's and the sampling values are not yet checked. The first positional argument is
    `engine["model"]`.
    """

    def __init__(self, command: str, usage: str, description: str) -> None:
        super().__init__(command, usage, description, _EPILOG)
        self._settings: dict[str, Flag] = {}  # The settings file may hold these too.
        self._sampling: dict[str, Flag] = {}
        self._vllm_names: set[str] = set()

    def add_settings(self, *flags: Flag) -> None:
        """Call this last: vLLM's flags take the spellings that are left."""
        self.add(
            "--config",
            type=input_file,
            metavar="FILE",
            help="A TOML or YAML file of settings. Flags win over it.",
        )
        self.add(
            "--log-level",
            heading=Heading.LOGS,
            metavar="LEVEL",
            help=f"One of {', '.join(_LEVELS)}. Or set {_LEVEL_VARIABLES[0]}. [default: info]",
        )
        for flag in flags:
            flag.add_to(self)
            (self._sampling if flag.struct is SamplingParams else self._settings)[flag.name] = flag
        self._vllm_names = {name for name in TAKES_VALUE if flag_of(name) not in self.flags}
        for name in sorted(self._vllm_names):
            options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if TAKES_VALUE[name]:
                options = {"action": SeveralValues, "nargs": "*"}
            hidden = argparse.SUPPRESS
            self.add(*spellings(name), dest=name, default=hidden, help=hidden, **options)

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """Raises one ConfigError with every refused flag. If there is none, the log starts."""
        options, unknown = self.parse_known(words)
        given = self._given_settings(options)
        if options.positionals and "model" in given and not unknown:
            self.error("give MODEL or --model, not both")
        # A file may serve several commands, so only a flag is refused for being another command's.
        foreign = [name for name in given if self._is_foreign(name)]
        stored = read_config(options.config) if options.config else {}
        found = self._translated(stored, {k: v for k, v in given.items() if k not in foreign})
        problems = [*map(self.refusal, unknown + foreign), *found.problems]
        level = _log_level(options.log_level or found.settings.get("log_level"))
        if level not in _LEVELS:
            problems.append(f"log_level={level!r}: expected one of {', '.join(_LEVELS)}")
        options.engine = _fields_of(EngineConfig, found.settings)
        server = _fields_of(ServerConfig, found.settings)
        options.server, bad = check_fields(ServerConfig, server, "setting")
        # If only the engine's values are bad, start-up reports them along with the model's faults.
        if problems or bad:
            bad += check_fields(EngineConfig, options.engine, "setting")[1]
            raise ConfigError.listing(problems + [problem.message for problem in bad])

        terminal.start_logging(level, with_times="port" in self._settings)
        for notice in found.notices:
            logger.warning("%s", notice)
        options.sampling = self._given_sampling(options)
        if options.positionals:
            options.engine["model"] = options.positionals[0]
        if options.engine.get("sampler") or options.engine.get("logits_processors"):
            sys.path.append(os.getcwd())  # `python -m tokenshard` looks for modules there too.
        return options

    def refusal(self, name: str) -> str:
        if self._is_foreign(name.removeprefix("no_")):
            return f"{flag_of(name.partition('.')[0])} does not apply to {self.prog}; leave it out"
        return super().refusal(name)

    def _is_foreign(self, name: str) -> bool:
        """Whether `name` is a setting or a sampling parameter that only other commands take."""
        field = name.partition(".")[0]
        is_ours = field in SETTINGS or field in SamplingParams.__struct_fields__
        return is_ours and field not in self._settings and field not in self._sampling

    def _given_settings(self, options: argparse.Namespace) -> dict[str, Any]:
        """Our settings and vLLM's flags, in the order of the command line."""
        given = _among(options, {*self._settings, *self._vllm_names})
        return {k: _vllm_value(v) if k in self._vllm_names else v for k, v in given.items()}

    def _given_sampling(self, options: argparse.Namespace) -> dict[str, Any]:
        flags, given = self._sampling, _among(options, self._sampling)
        values = {k: flags[k].read(v) if k in flags else v for k, v in given.items()}
        return _fields_of(SamplingParams, nested(values))

    def _translated(self, stored: Mapping[str, Any], given: dict[str, Any]) -> Translation:
        # The later of two options for one setting wins, so the flags come after the file's keys.
        options = {name: value for name, value in stored.items() if name not in given} | given
        values = {name: self._read(name, value) for name, value in options.items()}
        return translate(values, {"log_level", *self._settings}, flag_of)

    def _read(self, name: str, value: Any) -> Any:
        if name not in self._settings:
            return value
        if value == "None" and name != "api_key":
            return None
        return self._settings[name].read(value)


def one_model(options: argparse.Namespace) -> dict[str, Any]:
    """The engine's settings, for a command that takes exactly one MODEL."""
    if "model" not in options.engine:
        raise ConfigError("MODEL is missing: give a hub name or a folder")
    if extra := options.positionals[1:]:
        raise ConfigError(f"unexpected argument {extra[0]!r}: MODEL is {options.positionals[0]!r}")
    return options.engine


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
        name = name_of(head) + dot + inner
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        is_json = isinstance(value, str) and value.startswith('{"')
        options[name] = untyped(value) if is_json else value
    return options


def _among(options: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """The options that set one of `names`, or a key within one."""
    return {k: v for k, v in vars(options).items() if k.partition(".")[0] in names}


def _vllm_value(words: list[str] | bool) -> Any:
    """A flag with no value is on, and a flag with several gives a list."""
    if isinstance(words, bool):
        return words
    values = [untyped(word) for word in words] or [True]
    return values[0] if len(values) == 1 else values


def _log_level(given: Any) -> str:
    return str(next(filter(None, [given, *map(os.environ.get, _LEVEL_VARIABLES)]), "info")).lower()


def _fields_of(struct: type[msgspec.Struct], values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if k in struct.__struct_fields__ and v is not None}
