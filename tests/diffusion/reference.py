"""The generation loop in plain float64, around transformers' model.

At low temperatures, self-conditioning magnifies rounding errors from step to step. So each step's
logits are compared with the engine's, and the loop then goes on from the engine's.
"""

from typing import NamedTuple

import torch

from tests.checkpoints import TOKENIZER_SIZE, VOCAB
from tokenshard.kernels import cpu


class Canvas(NamedTuple):
    tokens: list[int]
    logits: torch.Tensor  # These and the temperature are those of its last step.
    temperature: float
    steps: int


def judge(entropy, options):
    """Which positions of one canvas keep their draws, and whether it is confident."""
    kept, spent = [False] * len(entropy), 0.0
    for place in sorted(range(len(entropy)), key=entropy.__getitem__):
        kept[place] = spent <= options.entropy_bound
        spent += entropy[place]
    return kept, spent / len(entropy) < options.confidence_threshold


def denoise(model, tokens, config, seed, bias, engine_logits):
    """The canvas after `tokens`. It takes one item of `engine_logits` for each step."""
    options, most = config.model_options, config.max_denoising_steps
    positions = len(tokens) + torch.arange(config.canvas_length)

    def noise(step, purpose):
        counters = (positions * most + step) * 2 + purpose
        return cpu.noise(torch.tensor([seed]), torch.zeros_like(positions), counters)

    canvas, inputs, history = noise(0, 0) % VOCAB, {"input_ids": torch.tensor([tokens])}, []
    for step in range(most):
        output, logits = model(decoder_input_ids=canvas[None], **inputs), next(engine_logits)
        torch.testing.assert_close(logits, output.logits[0], rtol=0, atol=2e-4)
        temperature = options.t_min + (options.t_max - options.t_min) * (most - step) / most
        scores = (logits.double() + bias) / temperature
        scores[:, TOKENIZER_SIZE:] = -torch.inf
        shares = scores.softmax(1)
        uniform = noise(step, 1).double() / 2.0**64 % 1
        drawn = (shares.cumsum(1) <= uniform[:, None]).sum(1)
        kept, confident = judge(torch.special.entr(shares).sum(1).tolist(), options)
        history.append(scores.argmax(1).tolist())
        needed = options.stability_threshold + 1
        if confident and history[-needed:] == [history[-1]] * needed:
            break
        canvas = torch.where(torch.tensor(kept), drawn, noise(step + 1, 0) % VOCAB)
        inputs = {"cache": output.cache, "self_conditioning_logits": shares.log().float()[None]}
    return Canvas(history[-1], logits, temperature, len(history))
