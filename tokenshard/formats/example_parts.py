"""Tells the parts of an example from the labels that data sets and clients keep beside it.

A label may be left out of a prompt, and a part may not. The words of a field's name decide where
they can. Under any other name, a number or a single word is a label, and the rest is a part.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from tokenshard.api.validation import is_empty

# A name that ends in one of these describes the example, as `question_id` does.
_LABELS = {
    *("id", "uid", "uuid", "idx", "index", "key", "hash", "fingerprint", "signature", "version"),
    *("name", "type", "kind", "category", "tag", "topic", "subject", "domain", "task", "ability"),
    *("source", "origin", "split", "subset", "dataset", "set", "group", "lang", "language"),
    *("url", "link", "path", "filename", "date", "time", "timestamp", "at", "license", "author"),
    *("model", "generator", "annotator", "sender", "agent", "recipient", "status", "reason"),
    *("score", "rating", "rank", "difficulty", "level", "count", "length", "len", "size"),
    *("token", "mask", "logprob"),
}
# These hold remarks about the example, of any length.
_REMARKS = {"meta", "metadata", "info", "note", "title", "annotation", "citation"}
_MEDIA = {"image", "audio", "video", "attachment"}
_INPUTS = {
    *("input", "context", "instruction", "question", "query", "prompt", "system", "problem"),
    *("passage", "document", "doc", "paragraph", "article", "background", "evidence", "hint"),
    *("premise", "hypothesis", "sentence", "choice", "option", "ending", "example", "persona"),
    *("history", "conversation", "dialog", "dialogue", "chat", "turn", "message"),
    *("table", "schema", "tool", "function", "prefix", "prefill", "suffix"),
}
_ANSWERS = {
    *("answer", "response", "output", "completion", "reply", "continuation", "generation"),
    *("chosen", "rejected", "target", "solution", "result", "prediction", "assistant", "label"),
    *("reference", "truth", "gold", "expected", "summary", "translation", "test", "ideal"),
    *("explanation", "rationale", "reasoning", "thinking", "thought", "cot"),
}
_TEXTS = {"text", "content", "body"}  # `answer_text` is an answer, and `text` alone is an input.
# A number under one of these is no row number or class.
_NUMERIC_PARTS = {
    *("input", "answer", "response", "output", "completion", "solution", "target", "truth"),
    *("gold", "expected"),
}
# These are labels in some data sets. In others they hold a text to translate or an instruction.
_SOMETIMES_TEXTS = {"source", "task"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Two words, or a phrase in a script that has no spaces, from Thai to the CJK ideographs.
_PROSE = re.compile(r"[^\W\d]\W{0,3}\s[\W\d]{0,20}[^\W\d]|[\u0e00-\u109f\u3040-\u9fff]{4}")
_FORMULA = re.compile(r"\w[()\[\]{}*=<>^;]|[=<>^*]\w")  # Code and sums may have no space.
_LONGEST_LABEL = 80
_CHARACTERS_READ = 1000


def is_request_part(name: str, value: Any) -> bool:
    """A request is to get an answer of its own, so the answer that a data set gives is a label."""
    return is_example_part(name, value, with_answers=False)


def is_example_part(name: str, value: Any, with_answers: bool = True) -> bool:
    words = [_singular(word.lower()) for word in _WORD.findall(name[:_LONGEST_LABEL])] or [""]
    leaves = [leaf for leaf in _leaves(value) if not is_empty(leaf)]
    texts = [leaf[:_CHARACTERS_READ].strip() for leaf in leaves if isinstance(leaf, str)]
    last, is_input = words[-1], not _INPUTS.isdisjoint(words)
    is_answer, is_list = not _ANSWERS.isdisjoint(words), isinstance(value, list) and len(leaves) > 1
    if last in _REMARKS or words[0] in ("meta", "metadata"):
        return is_input and any(map(_is_sentence, texts))
    if _MEDIA.intersection(words) and last != "id":
        return bool(texts)
    if is_answer and not (is_input or with_answers):
        return False
    if is_answer and (last == "key" or (is_list and last in ("id", "token"))):
        return bool(leaves)
    if last in _SOMETIMES_TEXTS and any(len(text.split()) > 2 for text in texts):
        return True
    if last in _LABELS:
        return any(map(_is_sentence, texts))
    if last in _NUMERIC_PARTS and not name.startswith(("num_", "n_", "is_", "has_")):
        return bool(leaves)
    # A single letter names one of a question's options.
    if is_input or is_answer or _TEXTS.intersection(words) or len(name) == 1:
        return is_list or any(texts)
    is_numbers = is_list and not texts
    return is_numbers or any(_PROSE.search(text) or _FORMULA.search(text) for text in texts)


def _is_sentence(text: str) -> bool:
    """A column such as `source` or `task` holds a label in some data sets, and text in others."""
    is_long = len(text) > _LONGEST_LABEL
    return bool(_PROSE.search(text)) and (is_long or text.endswith((".", "?", "!", "。")))


def _singular(word: str) -> str:
    if word.endswith("ies"):
        return word.removesuffix("ies") + "y"
    return word if word.endswith(("ss", "us", "is")) else word.removesuffix("s")


def _leaves(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif not (isinstance(item, float) and math.isnan(item)):  # This is a dataframe's null.
            yield item
