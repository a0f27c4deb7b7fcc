"""The formats under vLLM's names for their parsers, and the one that a chat template uses."""

import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

import jinja2

from tokenshard.api.config import EngineConfig
from tokenshard.text.tools.calls import CallFormat, Granite, Hermes, Llama3, Mistral, MistralNamed
from tokenshard.text.tools.xml_calls import Glm, QwenXml


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str


_THINK_TAGS = ReasoningFormat("<think>", "</think>")
_OWN = "auto", "hf"  # Both names stand for the checkpoint's own format.

CALL_FORMATS: dict[str, CallFormat] = {
    "hermes": Hermes(),
    "granite4": Hermes(),
    "granite": Granite(),
    "llama3_json": Llama3(),
    "llama4_json": Llama3(),
    "mistral": Mistral(),
    "qwen3_xml": QwenXml(),
    "qwen3_coder": QwenXml(),
    "glm45": Glm(),
    "glm47": Glm(),
}
REASONING_FORMATS: dict[str, ReasoningFormat | None] = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47"), _THINK_TAGS),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
    "none": None,
}
# The first of these signs that a template holds gives its format. GLM's comes before Hermes',
# because both formats have the tag <tool_call>.
_SIGNS = {
    "<arg_key>": "glm47",
    "<function=": "qwen3_xml",
    "[TOOL_CALLS]": "mistral",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "<|start_header_id|>": "llama3_json",
}


def call_format(template: str, parser: str | None) -> CallFormat | None:
    """Returns None if the template describes tools in a way that no format here reads."""
    if parser is None or parser in _OWN:
        fallback = None if knows_tools(template) else "hermes"
        parser = next((name for sign, name in _SIGNS.items() if sign in template), fallback)
    if parser == "mistral" and "[ARGS]" in template:
        return MistralNamed()
    return CALL_FORMATS[parser] if parser else None


def reasoning_format(template: str, parser: str | None) -> ReasoningFormat | None:
    if parser is not None and parser not in _OWN:
        return REASONING_FORMATS[parser]
    known = filter(None, REASONING_FORMATS.values())
    return next((tags for tags in known if any(tag in template for tag in tags)), None)


def knows_tools(template: str) -> bool:
    return uses_variable(template, "tools")


def uses_variable(template: str, name: str) -> bool:
    return name in _variables(template)


@functools.lru_cache(maxsize=8)
def _variables(template: str) -> frozenset[str]:
    """The names in a template's code, other than attributes."""
    try:
        tokens = [token[1:] for token in jinja2.Environment().lex(template)]
    except jinja2.TemplateSyntaxError:
        return frozenset()  # Rendering it will say what is wrong.
    pairs = itertools.pairwise(tokens)
    return frozenset(name for (_, last), (kind, name) in pairs if kind == "name" and last != ".")


def unknown_parsers(config: EngineConfig) -> list[str]:
    settings: dict[str, Collection[str]] = {
        "tool_call_parser": CALL_FORMATS,
        "reasoning_parser": REASONING_FORMATS,
    }
    return [
        f"{setting}={name!r}: there is no such parser; leave it out to use the checkpoint's own "
        f"format, or give one of {', '.join(known)}"
        for setting, known in settings.items()
        if (name := getattr(config, setting)) not in (None, *_OWN, *known)
    ]
