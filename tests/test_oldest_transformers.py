"""With another release of transformers, every family has the same spec, token ids and bits.

An old release is no oracle, since its models have faults that were mended later. So the installed
one writes the checkpoints, and only the engine runs with the one in `--transformers FOLDER`.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import transformers

from tests.checkpoints import edit_config, tiny_checkpoint, with_only_tekken
from tests.families import TABLE
from tests.hybrids import oracle, tiny_hybrid
from tests.latents import as_published, tiny_latent
from tests.readings import reading
from tokenshard.models import FAMILIES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def decoder_alone(folder, family):
    decoder = oracle(tiny_hybrid(folder, family))
    decoder.save_pretrained(folder)


def kimi(folder):
    tiny_latent(folder, "deepseek_v3")
    scaling = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    edit_config(folder, model_type="kimi_k2", rope_parameters=None, rope_scaling=scaling)


WRITERS = {name: row.write for name, row in TABLE.items()} | {
    "attn_factor": partial(
        tiny_checkpoint, family="qwen3", rope_parameters=YARN | {"attn_factor": 0.9}
    ),
    "tekken": lambda folder: with_only_tekken(tiny_checkpoint(folder, "mistral")),
    "hybrid-decoder": partial(decoder_alone, family="qwen3_5"),
    "hybrid-experts-decoder": partial(decoder_alone, family="qwen3_5_moe"),
    "glm-as-published": lambda folder: as_published(tiny_latent(folder)),
    "kimi": kimi,
}


@pytest.fixture(scope="module")
def other(request, tmp_path_factory):
    """The other release's number, and each checkpoint's folder and its reading there."""
    if not (packages := request.config.getoption("--transformers")):
        pytest.skip("make test-oldest-transformers runs this")
    folders = {name: tmp_path_factory.mktemp(name) for name in WRITERS}
    for name, write in WRITERS.items():
        write(folders[name])
        # Newer releases would add Qwen's token for each of these.
        if name.startswith(("hybrid", "qwen3_5")):
            edit_config(folders[name], "tokenizer_config.json", unk_token="</s>", pad_token="</s>")
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.readings", *folders.values()],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": packages},
    )
    version, readings = json.loads(printed)
    assert version != transformers.__version__
    release = tuple(map(int, version.split(".")[:2]))
    return release, {name: (str(path), readings[str(path)]) for name, path in folders.items()}


@pytest.mark.parametrize("name", WRITERS)
def test_a_checkpoint_runs_alike_or_its_refusal_names_the_release_that_it_takes(other, name):
    release, (folder, found) = other[0], other[1][name]
    expected = reading(folder)
    assert isinstance(expected, dict), expected
    oldest = (
        (5, 15) if name == "tekken" else FAMILIES[expected["spec"]["family"]].oldest_transformers
    )
    if release < oldest:
        assert f"takes transformers {oldest[0]}.{oldest[1]} or later" in found
    else:
        assert found == expected
