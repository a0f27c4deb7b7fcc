"""Tiny random checkpoints, written by transformers."""

import base64
import copy
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

transformers.logging.disable_progress_bar()

EOS = 1
TOKENIZER_SIZE = 280
VOCAB = 283  # the head has three ids that the tokenizer lacks, and no TP size divides it

# The default, grouped, experts refuse a width that is not a multiple of 16 bytes.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

_GAINS = re.compile(r"norm|scale$|layer_scalar$")  # the tensors whose values lie around 1
_MERGES = (
    "Ġ t|h e|Ġ a|i n|Ġt he|e r|o n|r e|Ġ s|a t|e n|o r|Ġ w|e s|Ġ c|i s|i t|a n|Ġ o|e d|Ġ b|a r"
)
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def tiny_tokenizer():
    merges = [tuple(pair.split()) for pair in _MERGES.split("|")]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    assert len(pieces) == TOKENIZER_SIZE
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def tiny_checkpoint(
    folder, family="llama", *, seed=0, dtype=torch.float32, shard=None, wrapper=None, **config
):
    """Nine query and three KV heads, like SmolLM2, and widths that split unevenly.

    With `wrapper`, these settings go into `text_config`, and `wrapper` holds the keys beside that.
    """
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "bos_token_id": 0,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    settings |= config
    if wrapper is not None:
        settings = wrapper | {"text_config": settings}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = _auto_class(config, whole=wrapper is not None).from_config(config)
    parameters = dict(model.named_parameters())
    buffers = {n: t for n, t in model.named_buffers() if n in model.state_dict()}
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in (parameters | buffers).items():  # biases and norms too, so they matter
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.2 * noise if _GAINS.search(name) else 0.2 * noise)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard or "1GB")
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def oracle(folder):
    """transformers' model of a checkpoint, in float32. It may leave a wrapper out."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    auto = _auto_class(config, whole=False)
    return auto.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False, **EAGER)


def _auto_class(config, whole):
    is_causal = not whole and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return getattr(transformers, f"AutoModelFor{'CausalLM' if is_causal else 'ImageTextToText'}")


def edit_weights(folder, edit):
    """Rewrite a single-file checkpoint after `edit` has changed its dict of tensors."""
    path = f"{folder}/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})
    return str(folder)


def edit_config(folder, file="config.json", **changes):
    """Set keys in one of a checkpoint's JSON files. None removes a key."""
    path = Path(folder, file)
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in changes}
    path.write_text(json.dumps(kept | {k: v for k, v in changes.items() if v is not None}))
    return str(folder)


def with_only_tekken(folder):
    """Replace the tokenizer by Mistral's file: three special tokens, the bytes, and "th"."""
    for path in *Path(folder).glob("tokenizer*"), Path(folder, "chat_template.jinja"):
        path.unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"th"]
    tekken = {
        "config": {
            "pattern": r" ?\w+|\W",
            "default_vocab_size": len(pieces) + 3,
            "default_num_special_tokens": 3,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    Path(folder, "tekken.json").write_text(json.dumps(tekken))
    return str(folder)


def constant_checkpoint(folder, row, vocab=VOCAB, rest=-1e30):
    """A model whose logits are `row`, then `rest`, whatever its input."""

    def edit(tensors):
        for tensor in tensors.values():
            tensor.zero_()
        tensors["model.embed_tokens.weight"].fill_(1)
        tensors["model.norm.weight"][0] = 1
        tensors["lm_head.weight"][:, 0] = torch.tensor([*row, *[rest] * (vocab - len(row))])

    tiny_checkpoint(folder, vocab_size=vocab, num_hidden_layers=1, rms_norm_eps=0.0)
    return edit_weights(folder, edit)
