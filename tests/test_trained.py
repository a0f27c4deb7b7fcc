"""Trained models, whose activations have the outliers that random weights lack."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.server.harness import CHAT, serving, start_engine
from tokenshard import Driver, EngineConfig, SamplingParams

pytestmark = pytest.mark.slow

GRANITE, SMOLLM3 = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"
TEXT = "After 40 years of fog, the keeper wrote `import numpy as np`. The capital of France is"
SMALL = {"max_model_len": 512, "num_kv_blocks": 32, "max_num_seqs": 1}


@torch.no_grad()
def logprobs_in(dtype, model, tokens):
    """A model's logprobs in a wider dtype. Only one module is wide at a time, to save memory."""

    def widen(module, inputs):
        module.stored = {name: p.data for name, p in module.named_parameters(recurse=False)}
        module.to(dtype)

    def restore(module, inputs, output):
        for name, value in module.stored.items():
            getattr(module, name).data = value

    hooks = []
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Embedding):
            hooks.append(module.register_forward_hook(lambda _, __, rows: rows.to(dtype)))
        elif list(module.parameters(recurse=False)):
            hooks += module.register_forward_pre_hook(widen), module.register_forward_hook(restore)
    hidden = model.base_model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    head = model.get_output_embeddings().weight
    logits = torch.cat([hidden @ rows.to(dtype).T for rows in head.split(4096)], dim=1)
    return (logits / getattr(model.config, "logits_scaling", 1)).double().log_softmax(1)


@pytest.mark.parametrize(
    "name", [GRANITE, SMOLLM3, "EleutherAI/pythia-70m", "openai-community/gpt2"]
)
def test_logprobs_are_about_as_near_to_float64_as_those_of_transformers(name):
    params = SamplingParams(
        temperature=0, max_tokens=2, return_prompt_logits=True, return_sample_logits=True
    )
    with Driver(EngineConfig(name, executor="inline", **SMALL)) as driver:
        (result,) = driver.generate(TEXT, params)
    choice = result.outputs[0]
    logits = np.concatenate([result.prompt_logits, choice.sample_logits])
    ours = torch.from_numpy(logits).double().log_softmax(1)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", attn_implementation="sdpa")
    tokens = result.prompt_token_ids + choice.token_ids[:-1]
    exact, theirs = (logprobs_in(dtype, model, tokens) for dtype in (torch.float64, torch.float32))
    errors = [(found - exact).abs().max().item() for found in (ours, theirs)]
    print(f"{name}: {errors[0]:.1e} from float64, where transformers' float32 is {errors[1]:.1e}")
    assert errors[0] <= 4 * errors[1] < 0.1


@pytest.mark.timeout(1200)
def test_smollm3_has_its_reasoning_split_from_its_answer():
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 400}
    with start_engine(SMOLLM3, **SMALL) as engine, serving(engine) as client:
        client.timeout = 1100
        message = client.ok(CHAT, body)["choices"][0]["message"]
    print(message)
    assert message["reasoning"].strip() and "Paris" in message["content"]
    assert "think>" not in message["reasoning"] + message["content"]
