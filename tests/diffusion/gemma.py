"""A tiny DiffusionGemma, which transformers writes and also runs as the oracle."""

import re

import torch
import transformers

from tests.checkpoints import EAGER, EOS, VOCAB, tiny_tokenizer

CANVAS, WINDOW = 8, 12
# With these, a random model settles some canvases early, and takes every step for others.
CONVERGING = {
    "max_denoising_steps": 5,
    "model_options": {
        "t_min": 0.02,
        "t_max": 0.3,
        "entropy_bound": 1.5,
        "confidence_threshold": 0.2,
    },
}
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": EOS,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "num_global_key_value_heads": 2,
    "global_head_dim": 16,
    "intermediate_size": 101,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 19,
    "use_bidirectional_attention": "vision",
}
GEMMA4_TOWER = {
    "model_type": "gemma4_vision",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 16,
}


def random_gemma(seed=0, **text):
    """Every norm and scalar is random, and the encoder's scalars differ from the decoder's."""
    config = transformers.AutoConfig.for_model(
        "diffusion_gemma",
        canvas_length=CANVAS,
        text_config=_TEXT | text,
        vision_config=dict(GEMMA4_TOWER),
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, **EAGER)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        is_gain = bool(re.search(r"norm(_\d)?\.weight$|scale$|layer_scalar$", name))
        tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator) + is_gain)
    return model.eval().requires_grad_(False)


def tiny_gemma(folder, seed=0, **text):
    random_gemma(seed, **text).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
