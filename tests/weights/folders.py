"""Reading a weight from a checkpoint, and editing how the checkpoint is quantised."""

import json

from tokenshard.weights.checkpoint import open_checkpoint

DOWN = "model.layers.0.mlp.down_proj.weight"


def read(folder, name=DOWN, shape=(72, 120), part=(slice(None), slice(None))):
    with open_checkpoint(str(folder), None) as checkpoint:
        return checkpoint.read(name, shape, part)


def set_quantisation(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = edit(config.get("quantization_config"))
    (folder / "config.json").write_text(json.dumps(config))
