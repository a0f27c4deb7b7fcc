"""Flags made from a struct's fields, and the settings file that they override."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec import inspect

from tokenshard.api.config import EngineConfig
from tokenshard.api.errors import ConfigError
from tokenshard.api.fields import Heading
from tokenshard.api.params import SamplingParams
from tokenshard.api.validation import check_fields
from tokenshard.cli import spellings, terminal
from tokenshard.compat.options import translate
from tokenshard.server.config import ServerConfig

logger = logging.getLogger(__name__)

_SHORT = {
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "decode_context_parallel_size": ["-dcp"],
}
_LEVELS = "debug", "info", "warning", "error", "critical"
_LEVEL_VARIABLES = "TOKENSHARD_LOG_LEVEL", "VLLM_LOGGING_LEVEL"


class _Lenient(click.ParamType):
    """Leaves what it cannot parse as text, for the check that reports all bad values together."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        with contextlib.suppress(ValueError, TypeError):
            return self._parse(value)
        return value


class Flag(click.Option):
    """An option for a field of `struct`."""

    struct: type[msgspec.Struct]

    heading: str

    def read(self, value: Any) -> Any:
        """A value from the command line or the settings file, as the field's type if it can be."""
        if isinstance(self.type, _Lenient) and isinstance(value, str):
            value = self.type.convert(value, self, None)
        elif self.type is click.STRING and type(value) is int:  # YAML needs no quotes around text.
            value = str(value)
        if value == "None" and self.name != "api_key":
            return None
        return [value] if self.multiple and isinstance(value, str) else value


class Command(click.Command):
    """Takes the engine's and the server's settings from flags and a file, also under vLLM's names.

    The callback gets them like any other parameter.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        settings = self._settings()
        others = [param for param in self.get_params(ctx) if param not in settings.values()]
        ctx.meta[__name__], rest = spellings.split_arguments(args, settings, others)
        return super().parse_args(ctx, rest)

    def invoke(self, ctx: click.Context) -> Any:
        settings, options = self._settings(), self._options(ctx)
        names = [param.name or "" for param in self.params]
        found = translate(options, {"model", "log_level", *settings}, _spelled, names)
        level = str(found.settings.pop("log_level", None) or ctx.params["log_level"]).lower()
        if level not in _LEVELS:
            found.problems.append(f"log_level={level!r}: expected one of {', '.join(_LEVELS)}")

        def bad_values(struct: type[msgspec.Struct]) -> list[str]:
            own = {k: v for k, v in found.settings.items() if k in struct.__struct_fields__}
            return [problem.message for problem in check_fields(struct, own, "setting")[1]]

        # If only the engine's values are bad, start-up reports them along with the model's faults.
        if problems := found.problems + bad_values(ServerConfig):
            raise ConfigError.listing(problems + bad_values(EngineConfig))
        terminal.start_logging(level, with_times="port" in settings)
        for notice in found.notices:
            logger.warning("%s", notice)
        model = ctx.params["model"] or found.settings.get("model") or ctx.params["model"]
        ctx.params |= found.settings | {"model": model}
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        order = "Options", *Heading
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in order}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                names = f"--[no-]{param.opts[0][2:]}" if param.secondary_opts else record[0]
                heading = param.heading if isinstance(param, Flag) else "Options"
                sections[heading].append((names, record[1]))
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records, col_max=36)

    def _settings(self) -> dict[str, Flag]:
        flags = [param for param in self.params if isinstance(param, Flag)]
        return {flag.name or "": flag for flag in flags if flag.struct is not SamplingParams}

    def _options(self, ctx: click.Context) -> dict[str, Any]:
        """The file's options and then the flags, so that the flags win."""
        flags, path, settings = ctx.meta[__name__], ctx.params["config"], self._settings()
        if ctx.params["model"] and "model" in flags:
            raise click.UsageError("Give MODEL or --model, not both.")
        stored = spellings.read_config(path) if path else {}
        options = {name: value for name, value in stored.items() if name not in flags} | flags
        return {k: settings[k].read(v) if k in settings else v for k, v in options.items()}


def flags_for(struct: type[msgspec.Struct], skip: Collection[str] = ()) -> list[click.Parameter]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    return [_flag(struct, field) for field in info.fields if field.name not in skip]


def engine_parameters(skip: Collection[str] = ()) -> list[click.Parameter]:
    """`skip` names the settings whose flags mean something else to this command."""
    config = click.Option(
        ["--config"],
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A TOML or YAML file of settings. Flags win over it.",
    )
    level = click.Option(
        ["--log-level"],
        default="info",
        envvar=_LEVEL_VARIABLES,
        metavar="LEVEL",
        help=f"One of {', '.join(_LEVELS)}.  [default: info]",
    )
    model = click.Argument(["model"], required=False)
    return [model, config, level, *flags_for(EngineConfig, ["model", *skip])]


def given(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Those of `names` that the user set."""
    return {name: values[name] for name in names if values.get(name) not in (None, ())}


def engine_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's settings among a command's parameters, not yet checked."""
    params = click.get_current_context().command.params
    names = [p.name or "" for p in params if isinstance(p, Flag) and p.struct is EngineConfig]
    settings = given(values, ["model", *names])
    if "model" not in settings:
        raise click.UsageError("Missing argument 'MODEL'.")
    if settings.get("sampler") or settings.get("logits_processors"):
        sys.path.append(os.getcwd())  # `python -m tokenshard` looks for modules there too.
    return settings


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag(struct: type[msgspec.Struct], field: inspect.Field) -> Flag:
    assert isinstance(field.type, inspect.Metadata) and field.type.extra
    text, kind = field.type.extra["doc"].summary, field.type.type
    if isinstance(kind, inspect.UnionType):  # Its last member is the most general.
        kind = [member for member in kind.types if not isinstance(member, inspect.NoneType)][-1]
    if field.default not in (None, ()) and field.default is not False:
        text += f"  [default: {str(field.default).lower()}]"

    name, options = field.name.replace("_", "-"), {}
    if isinstance(kind, inspect.BoolType):
        name = f"{name}/--no-{name}"
    else:
        options = _value_options(kind)
    flag = Flag(
        [f"--{name}", *_SHORT.get(field.name, ()), field.name], default=None, help=text, **options
    )
    flag.struct, flag.heading = struct, field.type.extra["doc"].heading
    return flag


def _value_options(kind: inspect.Type) -> dict[str, Any]:
    match kind:
        case inspect.IntType():
            return {"type": _Lenient("integer", spellings.parse_integer), "metavar": "N"}
        case inspect.FloatType():
            return {"type": _Lenient("number", float), "metavar": "X"}
        case inspect.StrType():
            return {}
        case inspect.EnumType():
            return {"metavar": "[" + "|".join(member.value for member in kind.cls) + "]"}
        case inspect.CollectionType(item_type=inspect.StrType()):
            return {"multiple": True, "metavar": "TEXT..."}
        case inspect.CollectionType(item_type=inspect.IntType()):
            return {"type": _Lenient("id,id,...", _parse_ids)}
    return {"type": _Lenient("json", json.loads)}


def _parse_ids(text: str) -> list[int]:
    return [spellings.parse_integer(part) for part in text.strip("[] ").replace(",", " ").split()]
