"""Grammars and parsers without an engine, over a vocabulary of bytes and special markers."""

import functools
import re

from tokenshard.protocol.grammars import Vocabulary
from tokenshard.sampling.matching import Compiler
from tokenshard.text.schemas.lark import DocumentWriter, Rules
from tokenshard.text.schemas.reading import SchemaReader
from tokenshard.text.tools import formats, harmony, json_calls, xml_calls
from tokenshard.text.tools.calls import ToolCall
from tokenshard.text.tools.definitions import read_tools, schemas_of
from tokenshard.text.tools.grammar import reply_grammar
from tokenshard.text.tools.parser import ReplyForm, ReplyParser

EOS = 256
# Each format once, under the first of its names.
FORMATS = {name: f for f, name in {f: n for n, f in [*formats.CALL_FORMATS.items()][::-1]}.items()}
FORMATS |= {"mistral-named": json_calls.MistralNamed(), "glm-lines": xml_calls.Glm(gap="\n")}
TAG_FORMATS = ["qwen3_xml", "glm45", "glm-lines", "minimax_m2", "deepseek_v32"]
THINK = formats.REASONING_FORMATS["qwen3"]


class Language:
    """The texts that a grammar admits."""

    def __init__(self, lark, special=()):
        self.lark, self._special = lark, special
        self._start = _compiler(special).compile(lark)
        self._pieces = _pieces(special)

    def matcher(self):
        return self._start.copy()

    def admits(self, text):
        matcher = self.matcher()
        for token in self._encode(text):
            if token not in allowed(matcher):
                return False
            matcher.consume(token)
        return EOS in allowed(matcher)

    def walk(self, rng, most=1500):
        """A random text, or None if it has not ended. The choices lean to those that end things."""
        matcher, tokens = self.matcher(), []
        while len(tokens) < most:
            options = allowed(matcher)
            rare = [t for t in options if t >= EOS or t in _STRUCTURE]
            if len(options) > 40 and rng.random() < 0.3:
                piece = rng.choice([*_CLOSERS, *map(chr, _STRUCTURE)])
                if matcher.accepts(run := self._encode(piece)):
                    options = []
            if options:
                run = [rng.choice(rare if rare and rng.random() < 0.6 else list(options))]
            if run == [EOS]:
                return b"".join(self._pieces[token] for token in tokens).decode()
            for token in run:
                matcher.consume(token)
            tokens += run
        return None

    def _encode(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, self._special)) or '(?!)'})", text)
        ids = {marker: EOS + 1 + index for index, marker in enumerate(self._special)}
        return [t for part in parts for t in ([ids[part]] if part in ids else part.encode())]


_STRUCTURE = b"\"'}]),<"
_CLOSERS = "\n</parameter>", "</parameter>", "</arg_value>", "</｜DSML｜parameter>", '<|"|>'


class allowed:
    """The tokens of a mask."""

    def __init__(self, matcher):
        self.bits = int.from_bytes(matcher.mask(), "little")

    def __contains__(self, token):
        return bool(self.bits >> token & 1)

    def __len__(self):
        return self.bits.bit_count()

    def __iter__(self):
        return (token for token, bit in enumerate(f"{self.bits:b}"[::-1]) if bit == "1")


def _pieces(special):
    return [bytes([byte]) for byte in range(256)] + [t.encode() for t in ("<eos>", *special)]


@functools.cache
def _compiler(special):
    pieces = _pieces(special)
    return Compiler(Vocabulary(pieces, [*range(EOS, len(pieces))], [EOS]))


class Chat:
    """The reply to a chat in one format, with tools given by their names and schemas."""

    def __init__(self, name, schemas, is_special=False, **form):
        self.calls = calls = FORMATS[name]
        listed = [{"function": {"name": n, "parameters": s}} for n, s in schemas.items()]
        if isinstance(calls, harmony.Harmony):
            channels = {"reasoning": formats.REASONING_FORMATS["openai_gptoss"]}
            form = form | channels | {"answer": formats.HARMONY_ANSWER}
        self.form = ReplyForm(calls=calls, tools=schemas_of(read_tools(listed)), **form)
        tokens = re.findall(
            r"｜DSML｜|\[[A-Z_]+\]|<(?!/?｜DSML)[^<>]+>", " ".join(self.form.markers)
        )
        self._special = tuple(dict.fromkeys(tokens)) if is_special else ()

    def language(self, must_call=True, answer=None):
        ids = {marker: EOS + 1 + index for index, marker in enumerate(self._special)}
        options = {"answer": answer, "tools": self.form.tools, "must_call": must_call}
        return Language(reply_grammar(self.form, ids, parallel=True, **options), self._special)

    def write(self, *calls):
        return self.calls.write([ToolCall(*call) for call in calls])

    def read(self, text, is_cut_off=False):
        """The reasoning, content and calls, which must be the same in pieces of any size."""
        readings = []
        for size in 1, 7, len(text) or 1:
            parser = ReplyParser(self.form)
            parts = [parser.feed(text[at : at + size]) for at in range(0, len(text), size)]
            parts.append(parser.finish("", is_cut_off))
            texts = ("".join(getattr(p, name) for p in parts) for name in ("reasoning", "content"))
            readings.append((*texts, [tuple(call) for part in parts for call in part.calls]))
        assert readings[0] == readings[1] == readings[2]
        return readings[0]


def document_grammar(schema):
    rules = Rules()
    return rules.grammar(DocumentWriter(rules).value(SchemaReader().read(schema)))


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
