"""The CPU's fused sampler must give the bits of the separate kernels, which a GPU runs."""

import itertools
import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.kernels.sampling import SHAPES
from tokenshard import SamplingParams
from tokenshard.api.params import LogprobsMode
from tokenshard.driver.startup.settings import prepare
from tokenshard.kernels import cpu
from tokenshard.kernels.sampling import History
from tokenshard.protocol.plan import Join, RowKind, SequenceSettings
from tokenshard.protocol.records import Status
from tokenshard.sampling.rows import Rows, Segment
from tokenshard.sampling.sampler import BatchSampler, Packed
from tokenshard.sampling.settings import SlotSettings
from tokenshard.workers.readouts import record_words

CPU = torch.device("cpu")
VOCAB, ROWS, UNDRAWABLE = 1100, 12, [3, 1098, 1099]
FILTERS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1e-45, "top_k": 3},
    {"top_k": 20, "top_p": 0.9},
    {"temperature": 1.3, "top_p": 0.5},
    {"min_p": 0.2, "top_k": 400},
]
PENALTIES = [{}, {"repetition_penalty": 1.7}, {"frequency_penalty": 0.3, "presence_penalty": -1}]


def both_ways(setup, params, logits):
    """The records of the fused sampler, and of the separate kernels."""
    rules = SequenceSettings(
        params=params,
        prompt_length=4,
        end_ids=[],
        bad_word_ids=[],
        processors=[],
        custom_sampler=False,
    )
    settings = SlotSettings(setup, CPU)
    settings.update([], [Join(slot, [0], 4, 0, slot - 5, rules) for slot in range(ROWS)])
    # A history repeats some of the best tokens, and holds an undrawable one.
    tokens = logits.topk(6).indices[:, torch.randint(6, (16,))].int().flip(0)
    tokens[:, 1] = UNDRAWABLE[0]
    slots = torch.arange(ROWS).flip(0)
    history = History(tokens, slots, 4 + slots, torch.full_like(slots, 4))
    rows = Rows([Segment(settings.requests[0], RowKind.SAMPLE, 0, ROWS)], history, 16)
    sampler = BatchSampler(cpu, settings, setup, CPU)
    [fused] = sampler(logits.clone(), rows)
    assert isinstance(fused, Packed)
    sampler.fused = None
    [separate] = sampler(logits.clone(), rows)
    [words] = record_words(separate.columns, separate.format.gathered)
    return fused.gathered.view(ROWS, -1).numpy(), words.view(ROWS, -1).numpy()


@pytest.mark.parametrize("mode", LogprobsMode)
def test_the_fused_sampler_has_the_bits_of_the_separate_kernels(checkpoint, mode):
    setup = prepare({"model": checkpoint, "max_num_seqs": ROWS}).setup
    setup = replace(setup, spec=replace(setup.spec, vocab_size=VOCAB), undrawable_ids=UNDRAWABLE)
    rng, statuses = random.Random(mode.value), set()
    torch.manual_seed(0)
    for shape, filters, penalties in itertools.product(SHAPES, FILTERS, PENALTIES):
        outputs = {
            "logprobs": rng.choice([None, 0, 5, 64]),
            "return_sampling_mask": rng.random() < 0.7,
        }
        params = SamplingParams(**filters, **penalties, **outputs, seed=0, logprobs_mode=mode)
        logits = shape(ROWS, VOCAB)
        logits[0, 700], logits[1, UNDRAWABLE[1]], logits[2] = torch.inf, torch.nan, -torch.inf
        logits[3, 2:] = -torch.inf
        fused, separate = both_ways(setup, params, logits)
        np.testing.assert_array_equal(fused[:, 0], separate[:, 0], str(params))
        drawn = separate[:, 0] == Status.OK
        np.testing.assert_array_equal(fused[drawn], separate[drawn], str(params))
        statuses.update(separate[:, 0])
    assert statuses == {Status.OK, Status.NOT_FINITE, Status.EMPTY}
