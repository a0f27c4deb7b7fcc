"""Tokens as OpenAI's routes list them: by their text, or by their bytes if they have none."""

import functools
from typing import NamedTuple

from tokenshard.text.tokenizer import Tokenizer


class NamedToken(NamedTuple):
    name: str  # The token's text, or `bytes:\xf0\x9f` for part of a character.
    data: bytes
    is_special: bool


class TokenNames:
    def __init__(self, tokenizer: Tokenizer | None, as_ids_by_default: bool = False) -> None:
        self._tokenizer, self._as_ids_by_default = tokenizer, as_ids_by_default
        self.token = functools.cache(self._look_up)

    def name(self, token: int, as_id: bool | None) -> str:
        as_id = self._as_ids_by_default if as_id is None else as_id
        return _by_id(token) if as_id else self.token(token).name

    def _look_up(self, token: int) -> NamedToken:
        if self._tokenizer is None or (decoded := self._tokenizer.decode_token(token)) is None:
            return NamedToken(_by_id(token), b"", is_special=False)
        data = decoded.data
        if decoded.is_partial:
            return NamedToken("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data, False)
        return NamedToken(data.decode(), data, decoded.is_special)


def _by_id(token: int) -> str:
    return f"token_id:{token}"
