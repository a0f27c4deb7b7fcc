"""The flag that a field of `EngineConfig`, `ServerConfig` or `SamplingParams` becomes."""

import argparse
import contextlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import inspect

from tokenshard.api.fields import Heading, doc_of
from tokenshard.cli.parser import Parser, SeveralValues, flag_of
from tokenshard.cli.values import parse_integer
from tokenshard.compat.flag_table import SHORT_FORMS


@dataclass(frozen=True)
class Flag:
    struct: type[msgspec.Struct]
    name: str
    heading: Heading | None  # Without a heading, the flag is accepted and not listed.
    help: str
    kind: inspect.Type

    def add_to(self, parser: Parser) -> None:
        options: dict[str, Any] = {"metavar": _value_type(self.kind)[0]}
        if isinstance(self.kind, inspect.BoolType):
            options = {"action": argparse.BooleanOptionalAction}
        # Several API keys are gathered so that they can be refused without being quoted.
        elif self._is_list_of_text or self.name == "api_key":
            adds_up = self.name not in ("served_model_name", "api_key")
            options |= {"action": SeveralValues, "nargs": "+", "const": adds_up}
        parser.add(
            *spellings(self.name),
            heading=self.heading or "Options",
            dest=self.name,
            default=argparse.SUPPRESS,
            help=self.help if self.heading else argparse.SUPPRESS,
            **options,
        )

    def read(self, value: Any) -> Any:
        """A value from the command line or the settings file, as the field's type.

        A bad value is left as it is, for the check that reports all bad values together.
        """
        if type(value) is int and self._is_text:  # YAML needs no quotes around text.
            value = str(value)
        if not isinstance(value, str):
            return value
        with contextlib.suppress(ValueError, OverflowError, RecursionError):
            return _value_type(self.kind)[1](value)
        return value

    @property
    def _is_list_of_text(self) -> bool:
        return isinstance(getattr(self.kind, "item_type", None), inspect.StrType)

    @property
    def _is_text(self) -> bool:
        return isinstance(self.kind, inspect.StrType) or self._is_list_of_text


def flags_of(
    struct: type[msgspec.Struct],
    only: Collection[Heading | str] | None = None,
    without: Collection[Heading | str] = (),
) -> list[Flag]:
    """The flags of a struct's fields. `only` and `without` hold headings and names of fields."""
    flags = [_flag(struct, field) for field in msgspec.structs.fields(struct)]
    return [
        flag
        for flag in flags
        if (only is None or flag.name in only or flag.heading in only)
        and not (flag.name in without or flag.heading in without)
    ]


def spellings(name: str) -> list[str]:
    return [*([SHORT_FORMS[name]] if name in SHORT_FORMS else []), flag_of(name)]


def default_note(default: Any) -> str:
    """The end of a flag's help: its default, as a user would write it."""
    text = "on" if default is True else f"{default:g}" if type(default) is float else str(default)
    for suffix, scale in ("M", 2**20), ("G", 2**30):
        if type(default) is int and default and default % scale == 0:
            text = f"{default // scale}{suffix}"
    return f"[default: {text}]"


def _flag(struct: type[msgspec.Struct], field: msgspec.structs.FieldInfo) -> Flag:
    info, doc = inspect.type_info(field.type), doc_of(field)
    assert isinstance(info, inspect.Metadata)
    kind = info.type
    if isinstance(kind, inspect.UnionType):  # Its last member is the most general.
        kind = [member for member in kind.types if not isinstance(member, inspect.NoneType)][-1]
    text = doc.summary
    if not (field.required or field.default in (None, ()) or field.default is False):
        text += f" {default_note(field.default)}"
    return Flag(struct, field.name, doc.heading, text, kind)


def _value_type(kind: inspect.Type) -> tuple[str, Callable[[str], Any]]:
    """What stands for a value in the help, and how a value is read."""
    match kind:
        case inspect.IntType():
            return "N", parse_integer
        case inspect.FloatType():
            return "X", float
        case inspect.StrType() | inspect.BoolType():
            return "TEXT", str
        case inspect.EnumType():
            return "{" + ",".join(member.value for member in kind.cls) + "}", str
        case inspect.CollectionType(item_type=inspect.StrType()):
            return "TEXT...", lambda text: [text]
        case inspect.CollectionType(item_type=inspect.IntType()):
            return "ID,ID,...", _parse_ids
    return "JSON", json.loads


def _parse_ids(text: str) -> list[int]:
    return [parse_integer(part) for part in text.strip("[] ").replace(",", " ").split()]
