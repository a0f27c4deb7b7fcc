"""argparse, after a pass that respells what vLLM's parser takes and argparse does not."""

import argparse
import json
import re
import shutil
import textwrap
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tokenshard.api.errors import ConfigError
from tokenshard.api.fields import Heading
from tokenshard.api.params import SamplingParams
from tokenshard.compat.options import unknown_option

_FLAG = re.compile(r"--?(?P<name>[A-Za-z][^.=]*)(?P<path>\.[^=]*)?(?:=(?P<value>.*))?", re.DOTALL)
_MAX_HELP_WIDTH = 100


@dataclass
class _Respelled:
    words: list[str] = field(default_factory=list)  # what argparse is to parse
    keys: dict[str, Any] = field(default_factory=dict)  # `--a.b 1` as {"a.b": 1}
    unknown: list[str] = field(default_factory=list)  # names of flags
    positionals: list[str] = field(default_factory=list)  # the words after `--`

    def set_key(self, key: str, values: list[str]) -> None:
        """A key that ends in + adds to a list, and a key without a value is true."""
        if key.endswith("+"):
            items = (untyped(item) for value in values if value for item in value.split(","))
            self.keys[key[:-1]] = [*as_list(self.keys.get(key[:-1], [])), *items]
        else:
            read = [untyped(value) for value in values] or [True]
            self.keys[key] = read if len(read) > 1 else read[0]


class Parser(argparse.ArgumentParser):
    """The parser of one command. Bad usage raises ConfigError."""

    def __init__(
        self, command: str, usage: str, description: str, epilog: str | None = None
    ) -> None:
        super().__init__(
            f"tokenshard {command}",
            f"%(prog)s {usage}",
            description,
            epilog,
            formatter_class=_HelpFormatter,
            add_help=False,
        )
        self.flags: dict[str, argparse.Action] = {}  # by each spelling
        self.has_model_flag = False
        self._groups = {title: self.add_argument_group(title) for title in ("Options", *Heading)}
        self.add_argument("positionals", nargs="*", action="extend", help=argparse.SUPPRESS)
        self.add("-h", "--help", action="help", help="Show this help.")

    def add(self, *spellings: str, heading: str = "Options", **options: Any) -> None:
        """Like `add_argument`, in the section of the help that `heading` names."""
        action = self._groups[heading].add_argument(*spellings, **options)
        self.flags |= dict.fromkeys(action.option_strings, action)

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        options, unknown = self.parse_known(words)
        if unknown:
            raise ConfigError.listing([self.refusal(name) for name in unknown])
        return options

    def parse_known(self, words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """The options, and the names of the flags that this command does not have."""
        line = self._respelled(words)
        self.has_model_flag = any(word.partition("=")[0] == "--model" for word in line.words)
        options, later_positionals = self.parse_known_args(line.words)
        options.positionals += later_positionals + line.positionals
        vars(options).update(line.keys)
        return options, line.unknown

    def refusal(self, name: str) -> str:
        """The message for a flag that this command does not have."""
        return unknown_option(name, map(name_of, self.flags), flag_of)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.removesuffix('.')}; see {self.prog} --help")

    def _respelled(self, words: Sequence[str]) -> _Respelled:
        line, queue = _Respelled(), deque(words)
        # Unless the model comes first, the word after a key's value may be the model.
        model_is_first = bool(words) and (words[0] == "--model" or not words[0].startswith("-"))
        while queue:
            if (word := queue.popleft()) == "--":
                line.positionals += queue
                break
            if not (parts := _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word))):
                line.words.append(word)
                continue
            name, path, value = name_of(parts["name"]), parts["path"] or "", parts["value"]
            action = self.flags.get(flag := self._whole_flag(name))
            if action is None or (path and action.default is not argparse.SUPPRESS):
                line.unknown.append(name + path)
                continue
            if path:
                values = [] if value is None else [value]
                while queue and not _FLAG.match(queue[0]) and (model_is_first or not values):
                    values.append(queue.popleft())
                line.set_key(action.dest + path, values)
                continue
            if value is None and queue and self._must_attach(queue[0], action):
                value = queue.popleft()
            if value is None or action.dest == "help":  # vLLM's --help takes a topic.
                line.words.append(flag)
            elif action.nargs == 0 and value.lower() in ("true", "false"):
                line.words += self._switched(flag, value.lower() == "true")
            else:
                line.words.append(f"{flag}={value}")
        return line

    def _whole_flag(self, name: str) -> str:
        """The flag that `name` spells or abbreviates, or nothing.

        argparse would complete it too late: the flag decides whether the next word is its value.
        """
        flag = flag_of(name)
        for spelling in flag, flag[1:]:
            if spelling in self.flags:
                return spelling
        longer = [spelling for spelling in self.flags if spelling.startswith(flag)]
        # A flag that vLLM adds to its server must not make a sampling flag's short form ambiguous.
        listed = [each for each in longer if self.flags[each].help != argparse.SUPPRESS]
        if listed and self.flags[listed[0]].dest in SamplingParams.__struct_fields__:
            longer = listed
        if len(longer) > 1:
            self.error(f"{flag} is ambiguous: it begins {', '.join(longer)}")
        return longer[0] if longer else ""

    def _must_attach(self, word: str, action: argparse.Action) -> bool:
        """Whether `word` is a value of the flag before it, that argparse would not take as one."""
        if action.nargs in (0, "*") or not word.startswith("-"):
            return False
        # A prompt may be any text. A setting's value may begin with a dash, but is no long flag.
        is_setting = action.default is argparse.SUPPRESS
        flag = word.partition("=")[0].replace("_", "-")
        return not (is_setting and flag.startswith("--") and flag in self.flags)

    def _switched(self, flag: str, on: bool) -> list[str]:
        """`--switch=true` or `--switch=false` without its value."""
        spellings = self.flags[flag].option_strings
        if on:
            return [flag]
        if flag.startswith("--no-"):
            return [spellings[0]]
        return [spelling for spelling in spellings if spelling.startswith("--no-")]

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if arg_strings == ["--"]:  # Python 3.11 would drop this value, even from `--stop=--`.
            value = self._get_value(action, "--")
            return [value] if action.nargs else value
        return super()._get_values(action, arg_strings)


class SeveralValues(argparse.Action):
    """Takes one value before the model is named, and any number after.

    If `const` is true, the values of a repeated flag add up. Otherwise the last flag wins.
    """

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if not (namespace.positionals or parser.has_model_flag):
            values, namespace.positionals = values[:1], values[1:]
        earlier = getattr(namespace, self.dest, []) if self.const else []
        setattr(namespace, self.dest, earlier + values)


class _HelpFormatter(argparse.HelpFormatter):
    """Shows a switch as `--[no-]name` and a value once, and never breaks a line within a flag."""

    def __init__(self, prog: str) -> None:
        width = min(shutil.get_terminal_size().columns - 2, _MAX_HELP_WIDTH)
        super().__init__(prog, max_help_position=34, width=width)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        if isinstance(action, argparse.BooleanOptionalAction):
            return f"--[no-]{action.option_strings[0][2:]}"
        if action.option_strings and action.metavar:
            return f"{', '.join(action.option_strings)} {action.metavar}"
        return super()._format_action_invocation(action)

    def _split_lines(self, text: str, width: int) -> list[str]:
        joined = text.replace("[default: ", "[default:\N{NO-BREAK SPACE}")
        lines = textwrap.wrap(joined, width, break_on_hyphens=False, break_long_words=False)
        return [line.replace("\N{NO-BREAK SPACE}", " ") for line in lines]

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(self._split_lines(text, width))


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def untyped(text: str) -> Any:
    """A value whose type no setting declares: JSON if it reads as such, and otherwise text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
