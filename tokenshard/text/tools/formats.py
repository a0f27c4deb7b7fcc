"""The formats under vLLM's names for their parsers, and the ones that a chat template uses."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import jinja2

from tokenshard.api.config import EngineConfig
from tokenshard.text.tools import harmony, json_calls, literal_calls, xml_calls
from tokenshard.text.tools.calls import CallFormat, ToolCall, dumps
from tokenshard.text.tools.cursor import Cursor


class Tags(NamedTuple):
    opener: str
    closer: str


_OWN = "auto", "hf"  # Both names stand for the checkpoint's own format.
_THINK_TAGS, _ANALYSIS = Tags("<think>", "</think>"), Tags(harmony.ANALYSIS, harmony.END)
HARMONY_ANSWER = Tags(harmony.FINAL, harmony.END)

CALL_FORMATS: dict[str, CallFormat] = {
    **dict.fromkeys(("hermes", "granite4"), json_calls.Hermes()),
    **dict.fromkeys(("qwen3_xml", "qwen3_coder"), xml_calls.QwenXml()),
    **dict.fromkeys(("glm45", "glm47"), xml_calls.Glm()),
    **dict.fromkeys(("llama3_json", "llama4_json"), json_calls.Llama3()),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), literal_calls.Pythonic()),
    **dict.fromkeys(("cohere_command3", "cohere_command4"), json_calls.Cohere()),
    "deepseek_v3": json_calls.DeepSeekV3(),
    "deepseek_v31": json_calls.DeepSeekV31(),
    "deepseek_v32": xml_calls.DeepSeekV32(),
    "gemma4": literal_calls.Gemma4(),
    "glm4": json_calls.Glm4(),
    "granite": json_calls.Granite(),
    "kimi_k2": json_calls.Kimi(),
    "lfm2": literal_calls.Lfm2(),
    "minimax_m2": xml_calls.MiniMaxM2(),
    "mistral": json_calls.Mistral(),
    "nemotron_json": json_calls.Nemotron(),
    "olmo3": literal_calls.Olmo3(),
    "openai": harmony.Harmony(),
    "phi4_mini_json": json_calls.Phi4(),
}
REASONING_FORMATS: dict[str, Tags | None] = {
    "openai_gptoss": _ANALYSIS,
    "gemma4": Tags("<|channel>thought", "<channel|>"),
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47"), _THINK_TAGS),
    **dict.fromkeys(("kimi_k2", "minimax_m2", "nemotron_v3", "olmo3"), _THINK_TAGS),
    **dict.fromkeys(
        ("cohere_command3", "cohere_command4"), Tags("<|START_THINKING|>", "<|END_THINKING|>")
    ),
    "mistral": Tags("[THINK]", "[/THINK]"),
    "granite": Tags("Here is my thought process:", "Here is my response:"),
    "none": None,
}
# A template's format is the first that has all its signs there. Several share the tag <tool_call>.
_SIGNS = {
    ("<|tool_call>",): "gemma4",
    (harmony.CHANNEL, harmony.MESSAGE): "openai",
    ("｜DSML｜",): "deepseek_v32",
    ("<｜tool▁sep｜>", "```json"): "deepseek_v3",
    ("<｜tool▁sep｜>",): "deepseek_v31",
    ("<|tool_call_argument_begin|>",): "kimi_k2",
    ("<minimax:tool_call>",): "minimax_m2",
    ("<|START_ACTION|>",): "cohere_command3",
    ("<|tool_call_start|>",): "lfm2",
    ("<|tool_list_start|>",): "lfm2",
    ("List of tools: [",): "lfm2",
    ("<function_calls>",): "olmo3",
    ("<functions></functions>",): "olmo3",
    ("<|/tool|>",): "phi4_mini_json",
    ("<TOOLCALL>",): "nemotron_json",
    ("<arg_key>",): "glm47",
    ("<|observation|>", "metadata"): "glm4",
    ("<function=",): "qwen3_xml",
    ("[TOOL_CALLS]",): "mistral",
    ("<|tool_call|>",): "granite",
    ("<tool_call>",): "hermes",
    ("<|python_start|>",): "pythonic",
    ("<|start_header_id|>",): "llama3_json",
}
_QUESTION, _PROBE = "A_QUESTION", ToolCall("A_TOOL", {"KEY": "A_VALUE"})
_LONGEST_SAMPLE = 200


def call_format(template: str, parser: str | None) -> CallFormat | None:
    """Returns None if the template describes or writes calls in a way that no format reads."""
    if parser is not None and parser not in _OWN:
        return _variant(parser, template)
    return _detect(template)[0]


def unknown_format(template: str) -> str:
    """Why `call_format` has returned None."""
    sample = _detect(template)[1]
    example = f", which writes one as {sample[-_LONGEST_SAMPLE:]!r}" if sample else ""
    return f"the format of calls is unknown in this checkpoint's chat template{example}"


@functools.lru_cache(maxsize=8)
def _detect(template: str) -> tuple[CallFormat | None, str | None]:
    """The format that the template's signs show, if it reads a call as the template writes it."""
    found = (name for signs, name in _SIGNS.items() if all(sign in template for sign in signs))
    parser = next(found, None if knows_tools(template) else "hermes")
    calls = _variant(parser, template) if parser else None
    sample = _written_call(template, calls)
    return calls if calls and (sample is None or _reads(calls, sample)) else None, sample


def _variant(parser: str, template: str) -> CallFormat:
    """vLLM has one name for each of these pairs of formats."""
    calls = CALL_FORMATS[parser]
    if parser == "mistral" and "[ARGS]" in template:
        return json_calls.MistralNamed()
    if isinstance(calls, xml_calls.Glm) and re.search(r"</arg_key>(\n|\\n)", template):
        return xml_calls.Glm(gap="\n")
    return calls


def _written_call(template: str, calls: CallFormat | None) -> str | None:
    """A call as the template writes it, or None if the template has no place for one."""
    label = {"id": (calls or CallFormat()).new_id(_PROBE.name, 0), "type": "function"}
    for arguments in _PROBE.arguments, dumps(_PROBE.arguments):
        call = label | {"function": {"name": _PROBE.name, "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = trial_rendering(template, [{"role": "user", "content": _QUESTION}, turn]) or ""
        if _PROBE.name in text and _PROBE.arguments["KEY"] in text:
            return text.rpartition(_QUESTION)[2]
    return None


def trial_rendering(template: str, chat: list[Any], tools: list[Any] | None = None) -> str | None:
    """A made-up chat as the template writes it, or None if the template fails on it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    options = {"chat_template": template, "bos_token": "", "eos_token": ""}
    try:
        return render_jinja_template([chat], tools=tools, **options)[0][0]
    except Exception:  # A template may raise anything.
        return None


def _reads(calls: CallFormat, sample: str) -> bool:
    """Whether the format finds the probe after its opener, or anywhere if it needs no opener."""
    needs_opener = calls.writes_opener and not calls.bare_start
    for opener in re.finditer(re.escape(calls.opener) if needs_opener else "", sample):
        with contextlib.suppress(ValueError):
            if calls.read_call(Cursor(sample, opener.end()), {}) == [_PROBE]:
                return True
    return False


def reasoning_format(template: str, parser: str | None) -> Tags | None:
    if parser is not None and parser not in _OWN:
        return REASONING_FORMATS[parser]
    if _has_channels(template):
        return _ANALYSIS
    known = (tags for tags in REASONING_FORMATS.values() if tags and tags != _ANALYSIS)
    return next((tags for tags in known if any(tag in template for tag in tags)), None)


def answer_format(template: str, calls: CallFormat | None, reasoning: Tags | None) -> Tags | None:
    """The markers around the content. Granite 3.3 has them only after reasoning."""
    if isinstance(calls, harmony.Harmony) or reasoning == _ANALYSIS or _has_channels(template):
        return HARMONY_ANSWER
    if "<|START_RESPONSE|>" in template:
        return Tags("<|START_RESPONSE|>", "<|END_RESPONSE|>")
    is_granite = reasoning and "<response></response>" in template
    return Tags("<response>", "</response>") if is_granite else None


def _has_channels(template: str) -> bool:
    return harmony.CHANNEL in template and harmony.MESSAGE in template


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
