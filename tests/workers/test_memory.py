import resource
import sys

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.forks import in_new_process
from tokenshard import Driver, EngineConfig


def peaks_without_and_with_scoring(model):
    config = EngineConfig(model, executor="inline", device="cpu", enable_prefix_caching=False)
    peaks = []
    with Driver(config) as driver:
        for params in {}, {"prompt_logprobs": 1}:
            (result,) = driver.generate([i % 280 for i in range(8000)], {"max_tokens": 1} | params)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert len(result.prompt_logprobs) == 7999
    return peaks


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux only")
def test_scoring_a_long_prompt_takes_a_tile_of_logits_not_all_of_them(tmp_path):
    """All of them would be 1,570 MB, and one chunk's 400 MB."""
    model = tiny_checkpoint(
        tmp_path, vocab_size=49152, max_position_embeddings=8192, num_hidden_layers=1
    )
    plain, scored = in_new_process(peaks_without_and_with_scoring, model)
    assert (scored - plain) * 1024 < 300e6
