import subprocess
import sys

import pytest

from tests.checkpoints import tiny_checkpoint

SCRIPT = """
import resource, sys
from tokenshard import Driver, EngineConfig

config = EngineConfig(sys.argv[1], executor="inline", device="cpu", enable_prefix_caching=False)
with Driver(config) as driver:
    for params in {}, {"prompt_logprobs": 1}:
        (result,) = driver.generate([i % 280 for i in range(8000)], {"max_tokens": 1} | params)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert len(result.prompt_logprobs) == 7999
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux only")
def test_scoring_a_long_prompt_takes_a_tile_of_logits_not_all_of_them(tmp_path):
    """All of them would be 1,570 MB, and one chunk's 400 MB."""
    model = tiny_checkpoint(
        tmp_path, vocab_size=49152, max_position_embeddings=8192, num_hidden_layers=1
    )
    output = subprocess.run(
        [sys.executable, "-c", SCRIPT, model], stdout=subprocess.PIPE, check=True
    )
    plain, scored = map(int, output.stdout.split())
    assert (scored - plain) * 1024 < 300e6
