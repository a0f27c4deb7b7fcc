import base64
import io
import json

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from tokenshard import encode
from tokenshard.driver.startup.model_files import ModelFiles
from tokenshard.formats.piecewise import (
    CHUNK_BYTES,
    array,
    array_of_blocks,
    chunks,
    json_pieces,
    msgpack_pieces,
    npy,
)
from tokenshard.server.token_names import TokenNames
from tokenshard.text.tokenizer import Tokenizer


def test_a_document_is_made_only_as_far_as_it_is_read():
    rows = iter(range(100_000))
    document = {"text": "\0", "rows": array({"row": array([row])} for row in rows)}
    body = chunks(json_pieces(document))
    first = next(body)
    assert len(first) < 2 * CHUNK_BYTES and rows.__length_hint__() > 90_000
    expected = {"text": "\0", "rows": [{"row": [row]} for row in range(100_000)]}
    assert json.loads(first + b"".join(body)) == expected


@pytest.mark.parametrize("blocks", [[], [[]], [[], [1, [2]], [], [{"a": None}]]])
def test_blocks_join_into_one_array(blocks):
    text = b"".join(json_pieces(array_of_blocks(iter(blocks))))
    assert json.loads(text) == [item for block in blocks for item in block]


@pytest.mark.parametrize("shape", [(0, 283), (1, 1), (1, 2), (3, 1), (200, 283)])
def test_an_array_in_pieces_is_the_same_file(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    pieces = list(json_pieces(npy(values)))
    np.save(file := io.BytesIO(), values)
    assert base64.b64decode(json.loads(b"".join(pieces))) == file.getvalue()
    assert max(map(len, pieces)) <= CHUNK_BYTES


@pytest.mark.parametrize("size", [0, 1, 2**16 - 1, 2**16, 5 * CHUNK_BYTES + 1])
def test_messagepack_in_pieces_has_the_bytes_of_encode(size):
    values = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    document = {"first": values, "text": "a", "strided": values[::2]}
    sized = msgpack_pieces(document)
    pieces = list(sized)
    assert b"".join(pieces) == encode(document)
    assert sized.size == sum(map(len, pieces))
    assert max(map(len, pieces)) < 2 * CHUNK_BYTES


def test_byte_level_tokens_spell_their_text(engine):
    tokenizer, text = engine.model.tokenizer, "<s> the\n\0 café \xad\ufffd 🌶"
    tokens = list(map(TokenNames(tokenizer).token, tokenizer.encode(text, False)))
    assert b"".join(token.data for token in tokens) == text.encode()
    assert [token.name for token in tokens if token.is_special] == ["<s>"]
    assert TokenNames(tokenizer).token(282) == ("token_id:282", b"", False)


def test_sentencepiece_tokens_keep_their_space_and_their_bytes(tmp_path):
    pieces = ["a", "▁b", "<0xF0>", "<0x0A>", "é", "\ufffd"]
    backend = Backend(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    vocabulary = TokenNames(Tokenizer(tmp_path))
    expected = [b"a", b" b", b"\xf0", b"\n", "é".encode(), "\ufffd".encode()]
    assert [vocabulary.token(token).data for token in range(6)] == expected


def test_a_real_vocabulary_keeps_the_bytes_of_part_of_a_character():
    tokenizer = ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct").load_tokenizer(None)
    vocabulary = TokenNames(tokenizer)
    data = [list(vocabulary.token(token).data) for token in (10813, 230, 131)]
    assert data == [[240, 159], [140], [182]]
