"""The checkpoint's tokenizer: text to ids, and ids to text at once or a token at a time."""

import codecs
import copy
import functools
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenshard.api.errors import ConfigError, InvalidRequestError

_REPLACEMENT = "\ufffd"  # Part of a character decodes to this.
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece spells a byte this way.
# Byte-level BPE spells visible bytes as themselves, and the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
_BLOCK = 2**15  # `is_far_longer` counts the tokens of this many characters at a time.
_BATCH = 4096  # `token_bytes` decodes this many tokens at a time.
_TOKENS_PER_CUT = 8  # Cutting a word at a block's end may add this many tokens.


class TokenBytes(NamedTuple):
    """What a token adds to a text."""

    data: bytes  # The token's bytes in the middle of a text, with any leading space.
    is_partial: bool  # True if `data` is not whole characters.
    is_special: bool
    length_alone: int  # The token decodes to this many characters at the start of a text.


class Tokenizer:
    """Safe to use from several threads: it calls the Rust tokenizer and never reconfigures it."""

    def __init__(self, folder: Path) -> None:
        try:
            self._wrapper = _load(folder)
            self._backend = self._wrapper.backend_tokenizer
        except Exception as error:  # The tokenizers library raises plain Exception.
            hint = ""
            if (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists():
                hint = " (its tokenizer.model is read with the sentencepiece package)"
            raise ConfigError(f"cannot load the tokenizer in {folder}{hint}: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._template_defaults: Mapping[str, Any] = {}
        eos = self._wrapper.eos_token_id
        self.eos_token_ids: list[int] = [] if eos is None else [eos]
        added = self._backend.get_added_tokens_decoder()
        self._special = {i: token.content for i, token in added.items() if token.special}
        self.added_ids = frozenset(added)  # Their texts are always encoded as one token.
        self.special_tokens = {text: token for token, text in self._special.items()}
        self.decode_token = functools.cache(self._decode_token)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def fingerprint(self) -> str:
        """The SHA-256 of all that decides ids and text, the chat template included."""
        wrapper = self._wrapper
        parts = self._backend.to_str(), wrapper.chat_template, wrapper.special_tokens_map
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def settings(self) -> dict[str, Any]:
        """What tokenizer_config.json would hold, with the template in use and without paths."""
        wrapper = self._wrapper
        given = wrapper.init_kwargs | wrapper.special_tokens_map
        private = re.compile(r"\w+_(file|path)|vocab|merges|post_processor|tokenizer_object")
        settings = {name: value for name, value in given.items() if not private.fullmatch(name)}
        settings |= {"tokenizer_class": type(wrapper).__name__}
        settings |= {"chat_template": wrapper.chat_template}
        return json.loads(json.dumps(settings, default=str))  # An AddedToken becomes its text.

    def missing_ids(self, vocab_size: int) -> list[int]:
        return sorted(set(range(vocab_size)).difference(self.vocabulary().values()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the text is not valid Unicode: {error}") from error
        try:
            # Unlike `encode`, the batch form lets other threads run meanwhile.
            (encoded,) = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except Exception as error:  # A vocabulary without <unk> may lack a word.
            raise InvalidRequestError(f"the text cannot be tokenised: {error}") from error
        return encoded.ids

    def is_far_longer(self, text: str, tokens: int) -> bool:
        """Whether the text surely has over `tokens` tokens. The cost is bounded by `tokens`.

        Tokenising takes about 100 bytes a character, so this counts a block at a time and stops
        early. A cut changes the tokens beside it, which is why a caller should leave a margin.
        """
        most_bytes = len(text) if text.isascii() else 4 * len(text)
        if len(text) <= _BLOCK or most_bytes <= tokens:
            return False
        count = 0
        for start in range(0, len(text), _BLOCK):
            count += len(self.encode(text[start : start + _BLOCK], False)) - _TOKENS_PER_CUT
            if count > tokens:
                return True
        return False

    def encodings(self, text: str) -> set[tuple[int, ...]]:
        """The text's ids at the start of an output, and in the middle of one.

        They differ where the tokenizer puts a space before whatever it encodes, as SentencePiece
        does. The second is then found by encoding the text after a character that stays apart.
        """
        found = {tuple(self.encode(text, False))}
        for lead in "\n", ".", "0":
            before, ids = self.encode(lead, False), self.encode(lead + text, False)
            if ids[: len(before)] == before and self.decode(ids) == self.decode(before) + text:
                return found | {tuple(ids[len(before) :])}
        return found

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
        if _REPLACEMENT not in text:
            return text
        # With byte fallback, one stray byte makes the library replace every byte of its run.
        detokenizer = Detokenizer(self, skip_special_tokens)
        return "".join(map(detokenizer.add, ids)) + detokenizer.end()

    def text_after(self, previous: int | None, token: int) -> str:
        """The text that `token` adds after `previous`. Both must be whole characters."""
        if previous is None:
            return self._backend.decode([token], skip_special_tokens=False)
        before = self.decode_token(previous)
        assert before is not None
        both = self._backend.decode([previous, token], skip_special_tokens=False)
        return both[before.length_alone :]

    def context(self, prompt: Sequence[int], skip_special_tokens: bool) -> int | None:
        """The last token that shows in the prompt's text, which decides how the output begins."""
        for token in reversed(prompt):
            decoded = self.decode_token(token)
            if decoded and not (skip_special_tokens and decoded.is_special):
                return token
        return None

    def token_bytes(self, vocab_size: int) -> list[bytes]:
        """The bytes of every token. They are decoded in batches, which let other threads run."""
        spelled = []
        for start in range(0, vocab_size, _BATCH):
            ids = range(start, min(start + _BATCH, vocab_size))
            once, twice = (
                self._backend.decode_batch([[token] * n for token in ids], False) for n in (1, 2)
            )
            for token, alone, doubled in zip(ids, once, twice, strict=True):
                decoded = self.decode_token(token) if _REPLACEMENT in alone else None
                spelled.append(decoded.data if decoded else doubled[len(alone) :].encode())
        return spelled

    def piece(self, token: int) -> str | None:
        """A token as the vocabulary spells it."""
        return self._backend.id_to_token(token)

    def special_text(self, token: int) -> str:
        """A special token's text, or an empty string for an ordinary token."""
        return self._special.get(token, "")

    def holds_special_token(self, text: str) -> bool:
        return bool(self._special and self._special_pattern.search(text))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._wrapper.chat_template)

    def chat_template(self, tools: Sequence[Any] | None = None) -> str:
        """Some checkpoints have a second template for chats with tools."""
        if not self.has_chat_template:
            raise InvalidRequestError("this checkpoint has no chat template", "messages")
        try:
            return self._wrapper.get_chat_template(tools=tools or None)
        except ValueError as error:  # There are several templates, and none is the default.
            raise InvalidRequestError(str(error), "messages") from error

    def with_chat_template(self, template: str | None, defaults: Mapping[str, Any]) -> Self:
        """A tokenizer with another template, and with more defaults for a template's variables."""
        other = copy.copy(self)
        other._wrapper = copy.copy(self._wrapper)
        other._wrapper.chat_template = template or self._wrapper.chat_template
        other._template_defaults = {**self._template_defaults, **defaults}
        return other

    def for_transformers(self) -> Any:
        """A copy of transformers' tokenizer, whose calls may then set padding and truncation."""
        return copy.deepcopy(self._wrapper)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        options = {**self._template_defaults, **options}
        try:
            return self._wrapper.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template may raise anything.
            raise InvalidRequestError(f"the chat template failed: {error}", "messages") from error

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._special.values())))

    def _decode_token(self, token: int) -> TokenBytes | None:
        """Returns None for an id that the model's head has and the tokenizer lacks."""
        if (piece := self.piece(token)) is None:
            return None
        alone = self._backend.decode([token], skip_special_tokens=False)
        if _REPLACEMENT in alone and (data := _bytes_of(piece)) and data != alone.encode():
            return TokenBytes(data, True, False, len(alone))
        # Some decoders drop the space that leads a text, so the token is decoded after itself.
        text = self._backend.decode([token, token], skip_special_tokens=False)[len(alone) :]
        return TokenBytes(text.encode(), False, token in self._special, len(alone))


class Detokenizer:
    """Turns tokens, one at a time, into text that only ever grows. Each costs the same.

    The library's `DecodeStream` (0.23) does not serve. With byte fallback, it raises "Invalid
    prefix" when a stray byte follows an emoji. It decodes a whole run of stray bytes or skipped
    special tokens again at each token, which is quadratic. And it has no way to give up the bytes
    that it still holds at the end.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special_tokens: bool,
        context: int | None = None,
        shown: Collection[int] = (),
    ) -> None:
        """`context` is the token before the first, as `Tokenizer.context` finds it.

        The special tokens in `shown` are never skipped.
        """
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._previous, self._shown = context, shown
        self._incomplete = b""  # The first bytes of a character whose other bytes are to come.

    def add(self, token: int) -> str:
        """The characters that the token completes."""
        tokenizer, previous = self._tokenizer, self._previous
        decoded = tokenizer.decode_token(token)
        skips = self._skip_special_tokens and token not in self._shown
        if decoded is None or (decoded.is_special and skips):
            return ""
        self._previous = token
        before = None if previous is None else tokenizer.decode_token(previous)
        if not (decoded.is_partial or (before and before.is_partial)):
            return tokenizer.text_after(previous, token)
        data = self._incomplete + decoded.data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._incomplete = data[used:]
        return text

    def skipped_text(self, token: int) -> str:
        """The text of a special token that `add` leaves out."""
        return self._tokenizer.special_text(token) if self._skip_special_tokens else ""

    def end(self) -> str:
        """No token follows, so bytes that never became a character show as U+FFFD."""
        data, self._incomplete = self._incomplete, b""
        return data.decode(errors="replace")


def _load(folder: Path) -> Any:
    from tokenizers.decoders import ByteLevel
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # This import takes seconds.

    # Where mistral-common is installed, transformers would otherwise pick that package's
    # tokenizer, which has no Rust backend.
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    # DeepSeek's checkpoints name LlamaTokenizer over a byte-level tokenizer.json. Some versions of
    # transformers then impose SentencePiece's rules, which lose every space.
    file = folder / "tokenizer.json"
    if file.exists() and not isinstance(loaded.backend_tokenizer.decoder, ByteLevel):
        decoder = json.loads(file.read_bytes()).get("decoder") or {}
        if decoder.get("type") == "ByteLevel":
            return PreTrainedTokenizerFast.from_pretrained(folder)
    return loaded


def _bytes_of(piece: str) -> bytes | None:
    if match := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return bytes(map(_BYTES.__getitem__, piece)) if _BYTES.keys() >= set(piece) else None
