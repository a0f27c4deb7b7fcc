"""The windows that the tests capture, and their logits according to transformers."""

import torch
import transformers

from tests.capture.commands import CONTEXT, TEXT
from tests.checkpoints import tiny_tokenizer

IDS = tiny_tokenizer().encode(TEXT)
WINDOWS = [IDS[start : start + CONTEXT] for start in range(0, len(IDS), CONTEXT)]


@torch.no_grad()
def float64_logits(model, windows=WINDOWS):
    """Per window, [tokens, vocab]."""
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64)
    return [oracle(torch.tensor([ids])).logits[0] for ids in windows]
