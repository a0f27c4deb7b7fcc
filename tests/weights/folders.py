"""Reading a weight from a checkpoint, editing how it is quantised, and what an engine holds."""

import json

from tests.ranks import executor_of
from tests.updates import unversioned
from tokenshard import SamplingParams
from tokenshard.kernels.quantised import QuantisedWeight
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.parameters import Matrix

DOWN = "model.layers.0.mlp.down_proj.weight"
PARAMS = SamplingParams(seed=1, max_tokens=3, return_prompt_logits=True, return_sample_logits=True)


def read(folder, name=DOWN, shape=(72, 120), part=(slice(None), slice(None))):
    with open_checkpoint(str(folder), None) as checkpoint:
        return checkpoint.read(name, shape, part)


def set_quantisation(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = edit(config.get("quantization_config"))
    (folder / "config.json").write_text(json.dumps(config))


def answer(driver):
    return unversioned(driver.generate([list(range(5, 25))], PARAMS))


def quantised_products(driver):
    """The prepared products of the last rank that hold codes."""
    parameters = executor_of(driver)._workers[-1]._weights._parameters
    matrices = [parameter for parameter in parameters if isinstance(parameter, Matrix)]
    return [m._linear for m in matrices if isinstance(m.read(), QuantisedWeight)]
