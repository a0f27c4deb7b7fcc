import pytest
import torch

from tokenshard.decoding.ngram import NgramDrafter
from tokenshard.kernels.sampling import History


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([5], []),
        ([5, 6, 7], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([1, 7, 1, 8, 9, 1], [8, 9, 1]),  # the latest match
        ([2, 1, 7, 6, 3, 1, 8, 2, 1], [7, 6, 3]),  # but the longest first
        ([4, 5, 4], [5, 4, 5]),
    ],
)
def test_ngram_drafts(tokens, drafts):
    stale = [tokens[-1], 99] * 6  # what an earlier sequence left in the slot
    table = torch.tensor([stale, (tokens + stale)[:12]], dtype=torch.int32)
    history = History(table, torch.tensor([1]), torch.tensor([len(tokens)]), torch.tensor([1]))
    proposed, counts = NgramDrafter(3).look_up(history, 12)
    assert proposed[0, : counts[0]].tolist() == drafts


@pytest.mark.parametrize(("shortest", "count"), [(2, 3), (3, 0)])
def test_a_match_may_have_to_be_several_tokens_long(shortest, count):
    tokens, one = torch.tensor([[9, 1, 2, 3, 1, 2]], dtype=torch.int32), torch.tensor([1])
    history = History(tokens, one - 1, torch.tensor([6]), one)
    assert NgramDrafter(3, shortest=shortest).look_up(history, 6)[1].tolist() == [count]
