"""A tiny checkpoint whose template has reasoning and tools, and shows every part of a chat."""

import functools
import json

from tests.checkpoints import tiny_checkpoint, tiny_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
ARGUMENTS = {"city": "Oslo"}
CALL = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}\n</tool_call>"
_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }};{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}: "
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% if enable_thinking is defined %}"
    "<think>{{ '' if enable_thinking else '</think>' }}{% endif %}{% endif %}"
)


@functools.cache
def thinker_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def ids_of(text):
    return thinker_tokenizer().encode(text)


def thinker_checkpoint(folder, **config):
    tokenizer = thinker_tokenizer()
    tiny_checkpoint(folder, num_hidden_layers=1, vocab_size=len(tokenizer), **config)
    tokenizer.save_pretrained(folder)
    return str(folder)
