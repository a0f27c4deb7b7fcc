"""Tokenizers that are not byte-level BPE."""

import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from tests.ranks import threaded_driver
from tokenshard import RequestOutput, RequestOutputKind
from tokenshard.text.tokenizer import Detokenizer, Tokenizer

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "n", "o", "no", "▁no"]
NO, SPACE_NO = PIECES.index("no"), PIECES.index("▁no")


def byte_ids(data):
    return [3 + byte for byte in data]


@pytest.fixture(scope="module")
def llama2(checkpoint, tmp_path_factory):
    """A space is put before the text, and unknown characters become bytes."""
    folder = tmp_path_factory.mktemp("llama2")
    vocabulary = {piece: i for i, piece in enumerate(PIECES)}
    merges = [("n", "o"), ("▁", "no")]
    transformers.LlamaTokenizer(vocab=vocabulary, merges=merges).save_pretrained(folder)
    with threaded_driver(checkpoint, tokenizer=str(folder)) as driver:
        yield driver


def text_of(driver, prompt, tokens, **params):
    params |= {"trace_decode_token_ids": tokens, "output_kind": RequestOutputKind.DELTA}
    handle = driver.submit(prompt, params | {"max_tokens": len(tokens)})
    return RequestOutput.join(list(handle)).outputs[0].text


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("no", " no"),
        ("no 😀\n", " no"),
        ("no 뭐였", " no"),
        ([SPACE_NO, *[1] * 9], " no"),
        ([SPACE_NO, *byte_ids(b"\xf0\x9f")], " no"),
        ([1], "no"),  # the start of the whole text
    ],
)
def test_the_first_space_is_kept_as_in_the_whole_text(llama2, prompt, text):
    assert text_of(llama2, prompt, [SPACE_NO]) == text


@pytest.mark.parametrize("data", ["😀".encode() + b"\xf0", b"\xc3\xa9\x80\xc3\xa9", b"a\n\xffb"])
def test_a_stray_byte_spoils_no_whole_character(llama2, data):
    tokens, expected = [*byte_ids(data), SPACE_NO], data.decode(errors="replace")
    assert text_of(llama2, "no", tokens[:-1]) == expected
    assert text_of(llama2, "no", tokens) == expected + " no"
    assert llama2.engine.model.tokenizer.decode(tokens) == expected + " no"


def test_a_stop_string_is_found_across_a_leading_space(llama2):
    params = {"allowed_token_ids": [SPACE_NO], "stop": "o n"}
    choice = llama2.generate("😀😀", params)[0].outputs[0]
    assert (choice.text, choice.token_ids, choice.stop_reason) == (" n", [SPACE_NO] * 2, "o n")


def test_a_bad_word_is_banned_without_the_space_that_the_tokenizer_adds(llama2):
    params = {"allowed_token_ids": [NO, SPACE_NO, 7], "bad_words": ["no"], "max_tokens": 2}
    choice = llama2.generate("no", params | {"return_sampling_mask": True})[0].outputs[0]
    assert choice.sampling_mask.tolist() == [[7], [7]]


def test_a_token_costs_the_same_however_long_a_run_without_text(llama2, monkeypatch):
    tokenizer, decoded = llama2.engine.model.tokenizer, []

    class Counting:
        id_to_token = staticmethod(tokenizer._backend.id_to_token)

        def decode(self, ids, decode=tokenizer._backend.decode, **options):
            decoded.extend(ids)
            return decode(ids, **options)

    monkeypatch.setattr(tokenizer, "_backend", Counting())
    tokens = [1] * 100 + byte_ids(b"\x80") * 100 + [NO] * 100
    assert text_of(llama2, [NO], tokens) == "\ufffd" * 100 + "no" * 100
    assert len(decoded) < 2 * len(tokens)


@pytest.mark.parametrize(
    ("decoder", "pieces"),
    [
        (decoders.Metaspace(), ["▁", "▁a", "b", "▁▁"]),
        (decoders.WordPiece(), ["a", "##b", ".", "c"]),
        (decoders.BPEDecoder(), ["a</w>", "b", "c</w>"]),
        (None, ["a", "b"]),
    ],
    ids=["metaspace", "wordpiece", "suffix", "none"],
)
def test_any_decoder_streams_what_it_decodes_at_once(tmp_path, decoder, pieces):
    backend = Backend(models.WordLevel({p: i for i, p in enumerate(["<s>", *pieces])}, "<s>"))
    backend.decoder = decoder
    backend.add_special_tokens(["<s>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tokenizer, rng = Tokenizer(tmp_path), random.Random(0)
    for skip in [True, False] * 50:
        prompt, tokens = (rng.choices(range(len(pieces) + 1), k=k) for k in (2, 6))
        detokenizer = Detokenizer(tokenizer, skip, tokenizer.context(prompt, skip))
        text = backend.decode(prompt, skip) + "".join(map(detokenizer.add, tokens))
        assert text == backend.decode(prompt + tokens, skip)


def test_a_sentencepiece_model_alone_is_enough(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the rest is in the tree"]),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        byte_fallback=True,
        vocab_size=275,
        minloglevel=2,
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    oracle = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert Tokenizer(tmp_path).encode("the tree 🌶", False) == oracle.encode("the tree 🌶")


def test_a_byte_level_file_wins_over_the_class_that_the_config_names(
    checkpoint, tmp_path, monkeypatch
):
    shutil.copy(Path(checkpoint, "tokenizer.json"), tmp_path)
    config = {"tokenizer_class": "LlamaTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    expected = Backend.from_file(str(tmp_path / "tokenizer.json")).encode("the rest is").ids
    assert Tokenizer(tmp_path).encode("the rest is", False) == expected
    # Older versions of transformers take the class at its word.
    by_class = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    assert by_class.encode("the rest is", add_special_tokens=False) != expected
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: by_class)
    assert Tokenizer(tmp_path).encode("the rest is", False) == expected


def test_mistral_common_is_not_used_where_it_is_installed(checkpoint, tmp_path, monkeypatch):
    for file in Path(checkpoint).glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "tekken.json").write_text("{}")
    asked = []
    auto = transformers.models.auto.tokenization_auto
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(auto, "_use_mistral_format", lambda _, **given: asked.append(given))
    tokenizer = Tokenizer(tmp_path)
    assert [given["mistral_format"] for given in asked] == [False]
    assert tokenizer.decode(tokenizer.encode("the rest", False)) == "the rest"
