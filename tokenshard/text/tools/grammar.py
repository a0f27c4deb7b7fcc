"""The grammar of a whole reply: any reasoning, and then calls or an answer of a given form."""

from collections.abc import Mapping

from tokenshard.protocol.grammars import literal
from tokenshard.text.schemas import terminals
from tokenshard.text.schemas.lark import Rules
from tokenshard.text.tools import harmony
from tokenshard.text.tools.calls import Tools
from tokenshard.text.tools.parser import ReplyForm

_TEXT = "/(?s:.*)/"


def special_markers(form: ReplyForm, special_tokens: Mapping[str, int]) -> dict[str, int]:
    """The special tokens that stand in the markers of a reply."""
    markers = "\0".join(form.markers)
    return {text: token for text, token in special_tokens.items() if text in markers}


def reply_grammar(
    form: ReplyForm,
    special_tokens: Mapping[str, int],
    *,
    answer: str | None,
    tools: Tools,
    must_call: bool,
    parallel: bool,
) -> str:
    """`answer` is the Lark grammar of the content, and `tools` are those that may be called."""
    rules = Rules(special_markers(form, special_tokens))
    calls = form.calls.grammar(tools, parallel, rules) if form.calls and tools else None
    content = None if answer is None else rules.rule(f"%lark {{\n{answer}\n}}")
    write = _messages if form.has_channels else _parts
    return rules.grammar(write(form, rules, calls, content, is_free=not (must_call or content)))


def _parts(
    form: ReplyForm, rules: Rules, calls: str | None, content: str | None, is_free: bool
) -> str:
    call_format, reasoning = form.calls if calls else None, form.reasoning
    endings = []
    if is_free:
        text = rules.terminal(_free_text(form))
        content = rules.terminal(rf"{text} & /\s*\S(?s:.*)/")
    if content:
        endings += _enclosed(form, rules, content, is_free)
    if call_format:
        opening = rules.spell(call_format.opener) if call_format.writes_opener else ""
        if is_free and opening:
            opening = rules.ended(text, call_format.opener, lazy=True)
        endings.append(f"{opening} {call_format.lead_rule(rules)} {calls}")
    ending = rules.rule(" | ".join(endings))
    if not reasoning:
        return ending

    # The parser would take the closer as such also if it were spelt in ordinary tokens.
    thought = f"{_TEXT} & ~{terminals.holding(literal(reasoning.closer))}"
    thoughts = [f"{rules.ended(thought, reasoning.closer, lazy=True)} /[ \\n]{{1,2}}/? {ending}"]
    if call_format and call_format.writes_opener:
        # A call may end the reasoning, but the mere mention of its opener must not force one.
        opening = call_format.opener + call_format.lead
        if call_format.lead or not rules.is_text(opening):
            thoughts.append(f"{rules.ended(thought, opening, lazy=True)} {calls}")
    after_opener = rules.either(thoughts)
    if form.starts_in_reasoning:
        return after_opener
    # GLM-4.5 begins with a line break, which free text may not have before the opener.
    openers = reasoning.opener, *["\n" + reasoning.opener] * is_free
    return f"{rules.either(map(rules.spell, openers))} {after_opener} | {ending}"


def _free_text(form: ReplyForm) -> str:
    """Content in which the parser finds neither reasoning nor a call that no grammar has held."""
    assert form.calls
    calls, reasoning = form.calls, None if form.starts_in_reasoning else form.reasoning
    starts = filter(None, [calls.bare_start, reasoning and reasoning.opener])
    giveaways = [calls.giveaway] if calls.giveaway else calls.call_starts(form.tools)
    markers = [calls.opener, *calls.other_openers, *giveaways]
    banned = [f"(/\\s*/ {literal(start)} {terminals.ANY})" for start in starts]
    return " & ~".join([_TEXT, terminals.holding(*map(literal, markers)), *banned])


def _enclosed(form: ReplyForm, rules: Rules, content: str, is_free: bool) -> list[str]:
    """The content, with and without the markers of an answer. Free text covers ordinary ones."""
    if not form.answer or (is_free and rules.is_text("".join(form.answer))):
        return [content]
    opener, closer = map(rules.spell, form.answer)
    closed = f"{content} ({closer})?"
    return [closed] if form.starts_in_answer else [content, f"{opener} {closed}"]


def _messages(
    form: ReplyForm, rules: Rules, calls: str | None, content: str | None, is_free: bool
) -> str:
    """A reply in Harmony: any reasoning, and then the answer or a call with any preamble."""
    ends = *harmony.NEXT_MESSAGE, harmony.END, harmony.RETURN
    markers = terminals.holding(*map(literal, ends))
    text = rules.terminal(f"{_TEXT} & ~{markers}")
    body = f"{rules.ended(text, harmony.END, lazy=True)} {rules.spell(harmony.START)}"
    answer = f"{content} ({rules.spell(harmony.RETURN)})?" if content else None
    if is_free:
        answer = f"{text} | {rules.ended(text, harmony.RETURN)}"
    if form.starts_in_answer:
        return " | ".join(
            filter(None, [answer, calls and f"{rules.spell(harmony.END + harmony.START)} {calls}"])
        )
    endings = [f"{rules.spell(harmony.FINAL)} ({answer})"] if answer else []
    if calls:
        endings.append(f"({rules.spell(harmony.COMMENTARY)} {body})? {calls}" if is_free else calls)
    thought = body if form.starts_in_reasoning else f"({rules.spell(harmony.ANALYSIS)} {body})?"
    return f"{thought if form.reasoning else ''} ({' | '.join(endings)})"
