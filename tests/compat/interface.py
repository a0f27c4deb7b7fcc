"""Lists the public interface as one fact a line, so that two releases can be compared as sets.

At a release, add to the lists in released/ the facts whose names the docs show:

    python -m tests.compat.interface
"""

import dataclasses
import enum
import inspect
import re
import typing
from argparse import SUPPRESS
from pathlib import Path

import msgspec

import tokenshard
import tokenshard.training
from tokenshard.cli import SUMMARIES
from tokenshard.cli.commands import choose

ROOT = Path(__file__).parents[2]
_PROTOCOLS = {
    "__aiter__",
    "__await__",
    "__call__",
    "__enter__",
    "__getitem__",
    "__iter__",
    "__len__",
}
# Programs get these from the engine, so their fields count and their constructors do not.
_RESULTS = {
    *("CompletionOutput", "EngineStats", "GenerateReply", "RequestHandle", "RequestOutput"),
    *("Rollouts", "SamplingMask", "Scores", "TeacherScores"),
}


def python_names():
    for module in tokenshard, tokenshard.training:
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}"
            yield from (_class if inspect.isclass(value) else _parameters)(name, value)


def flags():
    """The flags that a command's help lists."""
    for name in SUMMARIES:
        command = choose([name])
        parser = command.parser()
        listed = {flag: action for flag, action in parser.flags.items() if action.help != SUPPRESS}
        yield from (f"tokenshard {name} {flag}" for flag in listed)
        required = {action.option_strings[0] for action in listed.values() if action.required}
        yield f"tokenshard {name} requires {sorted(required)}"


def user_docs(root=ROOT):
    """The code in the README and the manual, the examples, and the fields left to `--help`."""
    pages = [root / "README.md", *(root / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    code = re.findall(r"```.*?```|`[^`]+`|^    [^\n]+", text, re.DOTALL | re.MULTILINE)
    examples = [path.read_text() for path in (root / "examples").glob("*.py")]
    fields = (
        *tokenshard.EngineConfig.__struct_fields__,
        *tokenshard.SamplingParams.__struct_fields__,
    )
    return "\n".join([*code, *examples, *fields])


def documented(facts, docs):
    """The facts all of whose names occur in `docs`. A setting's name stands for its flag too."""
    words = set(re.findall(r"\w+", docs))
    words |= {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--?([\w-]+)", docs)}
    return sorted(fact for fact in set(facts) if _names(fact) <= words)


def _names(fact):
    """The names that a program must spell to depend on `fact`."""
    if fact.startswith("tokenshard "):
        return {flag.replace("-", "_") for flag in re.findall(r" --?(?:no-)?([\w-]+)$", fact)}
    fact = re.sub(r"\.[A-Z_\d]+ = '(.*)'", r".\1", fact)  # A program gives an enum as its text.
    fact = re.sub(r" (requires .*|at \d+|= \d+|is a)|\.__\w+__", " ", fact)
    # A program can use a result without naming its class.
    return set(re.findall(r"\w+", fact)) - (set() if fact.startswith("tokenshard.") else _RESULTS)


def _class(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in cls)
        return
    if typing.is_typeddict(cls):
        yield from (f"{name}[{key!r}]" for key in cls.__annotations__)
        return
    if issubclass(cls, Exception):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-3])
    elif name.partition(".")[0] not in _RESULTS and not getattr(cls, "_is_protocol", False):
        yield from _parameters(name, cls)
    for field, annotation in _fields(cls).items():
        yield f"{name}.{field}"
        for inner in _our_classes(annotation):
            yield from _class(f"{name}.{field}", inner) if _is_unexported(inner) else ()
    if "." in name:  # Of a class that programs reach through a field, only the fields count.
        return
    for member, value in inspect.getmembers(cls):
        inherited = hasattr(Exception, member) or member in _fields(cls)
        if not inherited and (member in _PROTOCOLS or not member.startswith("_")):
            yield f"{name}.{member}"
            if inspect.isroutine(value) and callable(value) and not member.startswith("_"):
                yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        yield f"{name}({parameter.name}=)"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name} at {position})"
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires {[p.name for p in named if p.default is p.empty]}"


def _fields(cls):
    if issubclass(cls, msgspec.Struct):
        return {field.name: field.type for field in msgspec.structs.fields(cls)}
    if dataclasses.is_dataclass(cls):
        return {field.name: field.type for field in dataclasses.fields(cls)}
    return {}


def _our_classes(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("tokenshard"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _our_classes(argument)


def _is_unexported(cls):
    return cls.__name__ not in tokenshard.__all__


if __name__ == "__main__":
    print(*documented([*python_names(), *flags()], user_docs()), sep="\n")
