"""The grammar of a whole reply: any reasoning, and then calls or an answer of a given form."""

from collections.abc import Mapping

from tokenshard.protocol.grammars import literal
from tokenshard.text.tools.calls import Tools
from tokenshard.text.tools.parser import ReplyForm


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

    def spell(marker: str) -> str:
        return f"<[{special_tokens[marker]}]>" if marker in special_tokens else literal(marker)

    def text_until(rule: str, marker: str, text: str = "TEXT") -> str:
        if marker in special_tokens:
            return f"{rule}: {text}? {spell(marker)}"
        return f"{rule}[lazy]: {text}? {spell(marker)}"

    rules, endings, thought = ["TEXT: /(?s:.+)/"], [], ""
    if reasoning := form.reasoning:
        thought = "thought /[ \\n]{1,2}/?"
        if not form.starts_in_reasoning:
            thought = f"({spell(reasoning.opener)} {thought})?"
        rules.append(text_until("thought", reasoning.closer))
    if calls := form.calls if tools else None:
        rules.append(calls.grammar(tools, parallel, spell))
        is_free = not must_call and answer is None
        if is_free:
            # Content must not begin like reasoning or a bare call, or the parser would misread it.
            starts = [calls.bare_start]
            starts += [reasoning.opener] if reasoning and not form.starts_in_reasoning else []
            banned = [f" & ~(/\\s*/ {literal(start)} TEXT?)" for start in starts if start]
            rules.append(f"CONTENT: TEXT{''.join(banned)}")
            endings.append("CONTENT")
        if is_free and calls.writes_opener:
            rules.append(text_until("preamble", calls.opener, "CONTENT"))
            endings.append("preamble calls")
        else:
            endings.append(f"{spell(calls.opener) if calls.writes_opener else ''} calls")
    if answer is not None and not must_call:
        endings.append(f"%lark {{\n{answer}\n}}")
    return "\n".join([f"start: {thought} ({' | '.join(endings)})", *rules])
