"""How often the Triton sampler reads the logits, counted in the interpreter."""

from unittest import mock

import pytest
import torch
import triton.language as tl

from tests.kernels.sampling import draw, peaked, rank
from tokenshard.kernels import cuda

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

VOCAB = 2**15


@pytest.fixture
def reads():
    """A function that gives the float32 values loaded so far, in rows of logits."""
    from triton.runtime.interpreter import interpreter_builder

    counts, load = [], interpreter_builder.create_masked_load

    def counted(pointers, mask, *rest):
        counts.append(mask.data.sum() if pointers.get_element_ty() == tl.float32 else 0)
        return load(pointers, mask, *rest)

    torch.manual_seed(0)
    with mock.patch.object(interpreter_builder, "create_masked_load", counted):
        yield lambda: sum(counts) / VOCAB


@pytest.mark.parametrize(
    ("filters", "whole"), [({"temperature": 0.0}, 1), ({"top_k": 5, "top_p": 0.9}, 1), ({}, 2)]
)
def test_a_draw_reads_again_only_the_blocks_that_it_may_keep(reads, filters, whole):
    draw(cuda, peaked(1, VOCAB), [filters])
    assert whole <= reads() < whole + 0.2  # Finding the token reads a chunk, an eighth of this row.


def test_ranking_a_likely_token_reads_the_row_twice(reads):
    scores = peaked(1, VOCAB)
    assert rank(cuda, scores, scores.topk(4).indices[:, 3:], 5).ranks.tolist() == [[4]]
    assert 2 <= reads() < 2.05
