"""How sampling masks are kept, and what they count for."""

import pickle

import msgspec
import numpy as np
import pytest

from tests.ranks import threaded_driver
from tokenshard import (
    InvalidRequestError,
    SamplingMask,
    decode,
    encode,
)

MASKED = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "return_sampling_mask": True}
BITMAP_WORDS = 9  # of the tiny vocabulary


@pytest.mark.parametrize("filters", [{"top_p": 0.4}, {"top_k": 8, "top_p": 0.5}])
def test_a_mask_takes_its_ids_or_its_bitmap_whichever_is_less(driver, filters):
    mask = driver.generate("a", MASKED | filters)[0].outputs[0].sampling_mask
    assert mask.sizes.min() < min(BITMAP_WORDS, mask.sizes.max())
    assert (mask.sizes.max() > BITMAP_WORDS) == mask.is_bitmap == ("top_k" not in filters)
    stored = msgspec.msgpack.decode(encode(mask))["packed"]
    assert len(stored["data"]) == 4 * np.minimum(mask.sizes, BITMAP_WORDS).sum()
    assert [len(ids) for ids in mask] == mask.sizes.tolist()
    assert mask.token_ids.tolist() == [token for ids in mask.tolist() for token in ids]
    assert decode(encode(mask), SamplingMask) == mask == pickle.loads(pickle.dumps(mask))
    assert SamplingMask(sizes=mask.sizes, words=mask.packed, is_bitmap=mask.is_bitmap) == mask


@pytest.mark.parametrize(
    ("packed", "is_bitmap", "ids"),
    [
        ([[4, 9], [7, -1]], False, [[4, 9], [7]]),
        ([[2, 1], [7, -(2**31)], [0, 4]], True, [[1, 32], [0, 1, 2, 63], [34]]),
    ],
)
def test_padded_masks_are_read_and_given_back(packed, is_bitmap, ids):
    fields = {"sizes": np.int32([*map(len, ids)]), "packed": np.int32(packed)}
    mask = decode(encode(fields | {"is_bitmap": is_bitmap}), SamplingMask)
    assert (mask.tolist(), mask[-1].tolist(), mask.packed.tolist()) == (ids, ids[-1], packed)


def test_masks_count_towards_max_output_bytes(checkpoint):
    """Each token takes 16 bytes, and 36 more with a mask of the whole vocabulary."""
    open_ended = MASKED | {"n": 5, "ignore_eos": False, "logit_bias": {1: -100}}
    with threaded_driver(checkpoint, max_output_bytes=6000) as driver:
        with pytest.raises(InvalidRequestError, match="outputs could take 10,400 bytes"):
            driver.generate("a", MASKED | {"n": 5})
        (narrow,) = driver.generate("a", MASKED | {"n": 5, "top_p": 0.001})
        (wide,) = driver.generate("a", open_ended)
    assert [len(choice.sampling_mask) for choice in narrow.outputs] == [40] * 5
    assert all("max_output_bytes" in choice.error for choice in wide.outputs)
    assert sum(len(choice.sampling_mask) for choice in wide.outputs) == 2800 // 36 + 1
