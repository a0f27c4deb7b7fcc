"""What the engine makes of a checkpoint. As a program, it prints that for each given folder."""

import hashlib
import json
import sys

import msgspec

from tokenshard import ConfigError, Driver, EngineConfig

PROMPT = [(5 * i * i + i) % 250 + 4 for i in range(48)]


def reading(folder):
    """The model's spec, its tokenizer's ids and a hash of its scores, or why it is refused."""
    try:
        driver = Driver(EngineConfig(folder, executor="inline", num_kv_blocks=64, max_num_seqs=4))
    except ConfigError as error:
        return str(error)
    with driver:
        model, params = driver.engine.model, {"seed": 0, "max_tokens": 2, "logprobs": 5}
        (result,) = driver.generate([PROMPT], params)
    scores = result.outputs[0].logprobs.top_logprobs
    found = {
        "spec": model.setup.spec,
        "ids": model.tokenizer.encode("the tea, 1234 é\n", True),
        "eos": sorted(model.eos_token_ids),
        "scores": hashlib.sha256(scores.tobytes()).hexdigest(),
    }
    return json.loads(msgspec.json.encode(found))


if __name__ == "__main__":
    import transformers

    readings = {folder: reading(folder) for folder in sys.argv[1:]}
    print(json.dumps([transformers.__version__, readings]))
