"""Turns options under our names or vLLM's into our settings, by the table of flags."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenshard.api.config import EngineConfig
from tokenshard.api.validation import typo_of
from tokenshard.compat.flag_table import TABLE, Passes, Refused, Works
from tokenshard.server.config import ServerConfig

SETTINGS = {*EngineConfig.__struct_fields__, *ServerConfig.__struct_fields__}

_ROWS: defaultdict[str, list[Works | Passes | Refused]] = defaultdict(list)
TAKES_VALUE: dict[str, bool] = {}  # for each of vLLM's flags, spelled with underscores
for _row in TABLE:
    for _flag in _row.flags.replace("-", "_").split():
        _ROWS[_flag.rstrip("=")].append(_row)
        TAKES_VALUE[_flag.rstrip("=")] = _flag.endswith("=")


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)  # Their values are not yet checked.
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def translate(
    options: Mapping[str, Any],
    taken: Collection[str],
    spell: Callable[[str], str] = str,
) -> Translation:
    """Our settings for `options`, with a notice or a problem for each option that gives none.

    Of two options that give one setting, the later wins. A name with dots sets a key in a table.
    `taken` are the settings that the caller uses. Other settings pass with a notice, so that one
    file can serve several commands. `spell` writes a name as the user would.
    """
    result, options = Translation(), nested(options)
    found: dict[str, Any] = {}
    is_models = options.get("tokenizer") in (None, options.get("model"))
    if is_models and str(options.get("tokenizer_revision")) == str(options.get("revision")):
        options.pop("tokenizer_revision", None)
    for name, value in options.items():
        row = _row_for(name, value)
        no_effect = f"{spell(name)} has no effect"
        match row:
            case None:
                result.problems.append(unknown_option(name, [*taken, *TAKES_VALUE], spell))
            case _ if value is None and name not in SETTINGS:
                pass
            case Passes():
                result.notices.append(f"{no_effect}: {row.notice}")
            case Refused() if not value or value in row.unless:
                result.notices.append(f"{no_effect} with this value")
            case Refused():
                # JSON is not shown, since it may hold credentials.
                shown = f" {reprlib.repr(value)}" if type(value) in (int, float, str) else ""
                result.problems.append(f"{spell(name)}{shown}: {row.reason}")
            case Works():
                try:
                    settings = row.convert(value) if row.convert else {name: value}
                except ValueError as error:
                    result.problems.append(f"{spell(name)}: {error}")
                    continue
                if row.notice and not settings:
                    result.notices.append(f"{no_effect}: {row.notice}")
                elif all(setting.partition(".")[0] in taken for setting in settings):
                    found |= settings
                else:
                    result.notices.append(f"{no_effect} here")
    result.settings = nested(found)
    return result


def unknown_option(name: str, known: Iterable[str], spell: Callable[[str], str]) -> str:
    guess = f"; did you mean {spell(meant)}?" if (meant := typo_of(name, known)) else ""
    return f"unknown option {spell(name)!r}{guess}"


def _row_for(name: str, value: Any) -> Works | Passes | Refused | None:
    for row in _ROWS.get(name, ()):
        if isinstance(row, Passes) and row.only:
            if value in row.only:
                return row
        elif isinstance(row, Works) or name not in SETTINGS:
            return row
    return Works(name) if name in SETTINGS else None


def nested(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with {"a.b": 1} folded into {"a": {"b": 1}}."""
    nested = {name: value for name, value in options.items() if "." not in name}
    for name, value in options.items():
        if "." in name:
            nested = _with_key(nested, name.split("."), value)
    return nested


def _with_key(table: Any, path: list[str], value: Any) -> dict[str, Any]:
    table = table if isinstance(table, dict) else {}
    key, *rest = path
    return table | {key: _with_key(table.get(key), rest, value) if rest else value}
