from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, processors, trainers

from examples.quantisation import sample_text
from tokenshard.capture import texts
from tokenshard.text.tokenizer import Tokenizer

TEXT = "Thé 🌶 tea,\n\n  and 中文.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_any_encoding_reads_as_plain_utf_8(encoding, newline, checkpoint, tmp_path):
    tokenizer = Tokenizer(Path(checkpoint))
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert list(texts.text_tokens(tmp_path / "text", tokenizer)) == tokenizer.encode(TEXT, True)


def like_sentencepiece(folder):
    """It merges across words, marks the start of the text, and frames it in special tokens."""
    backend = Backend(models.BPE(unk_token="<unk>"))
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(marks)
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<s>", "</s>", "<unk>"])
    backend.train_from_iterator([*sample_text(20_000).splitlines(), "77777777"], trainer)
    framing = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=framing)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_blocks_give_the_ids_of_the_whole_text(kind, checkpoint, tmp_path, monkeypatch):
    tokenizer = Tokenizer(Path(checkpoint) if kind == "bytes" else like_sentencepiece(tmp_path))
    text = sample_text(60_000) + " " * 9001 + "7" * 9001 + TEXT * 700
    (tmp_path / "text").write_text(text, encoding="utf-8")
    expected, encode, sizes = tokenizer.encode(text, True), tokenizer.encode, []
    monkeypatch.setattr(texts, "BLOCK", 4999)
    monkeypatch.setattr(tokenizer, "encode", lambda t, s: sizes.append(len(t)) or encode(t, s))
    assert list(texts.text_tokens(tmp_path / "text", tokenizer)) == expected
    assert max(sizes) < len(text) / 3
