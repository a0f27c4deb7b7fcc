"""A chat that comes back as text is held to the same grammar as on the chat route."""

import json

import pytest
from tokenizers import AddedToken

from tests.capture.commands import tokenshard
from tests.checkpoints import EOS, tiny_checkpoint, tiny_tokenizer
from tests.server.harness import CHAT, GENERATE, MESSAGES, serving
from tokenshard import LLM, Driver, InvalidRequestError, SamplingParams

TEMPLATE = (
    "{# <tool_call> </think> #}{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{{ messages[0].content }}<s>{% if opens %}<think>{% endif %}"
)
ANSWER = {"structured_outputs": {"choice": ["yes", "no"]}, "max_tokens": 99}
OPENED = {"messages": MESSAGES, "chat_template_kwargs": {"opens": True}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), tiny_tokenizer()
    tokenizer.add_tokens([AddedToken("</think>", special=True)], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tiny_checkpoint(folder, num_hidden_layers=1)
    tokenizer.save_pretrained(folder)
    return str(folder), lambda text: {"trace_decode_token_ids": [*tokenizer.encode(text), EOS]}


def start(thinker, **settings):
    return Driver({"model": thinker[0], "executor": "inline", "num_kv_blocks": 32} | settings)


def test_an_answer_follows_the_reasoning_on_every_front(thinker, tmp_path):
    model, saying = thinker
    params = ANSWER | saying("hm</think>no") | {"return_sampling_mask": True}
    line = OPENED | {"sampling_params": params}
    llm = LLM(model, executor="inline", num_kv_blocks=32)
    with llm.driver as driver, serving(driver.engine) as client:
        [expected] = client.ok(CHAT, OPENED | params)["choices"]
        results = driver.generate([OPENED], params)
        results += llm.chat(sampling_params=SamplingParams(**params), use_tqdm=False, **OPENED)
        replies = [client.ok(GENERATE, line)]
        with pytest.raises(InvalidRequestError, match="does not fit"):
            driver.generate([OPENED], ANSWER | saying("hm</think>maybe"))
    (source := tmp_path / "in.jsonl").write_text(json.dumps(line))
    files = f"--input={source}", f"--output={tmp_path / 'out.jsonl'}"
    assert tokenshard("generate", model, *files, "--reasoning-parser=qwen3").status == 0
    replies.append(json.loads((tmp_path / "out.jsonl").read_text()))

    found = [(r.outputs[0].text, r.outputs[0].sampling_mask.tolist()) for r in results]
    found += [(r["choices"][0]["text"], r["choices"][0]["sampling_mask"]) for r in replies]
    assert found == [("hm</think>no", expected["sampling_mask"])] * 4
    resumed = tokenshard("generate", model, *files, "--resume", "--reasoning-parser=none")
    assert (resumed.status, "reasoning_parser" in resumed.err) == (2, True)


@pytest.mark.parametrize(
    ("parser", "prompt", "says", "is_allowed"),
    [
        (None, MESSAGES, "<think>hm</think>no", False),
        ("qwen3", MESSAGES, "<think>hm</think>no", True),
        ("none", OPENED, "hm</think>no", False),
        ("none", OPENED, "no", True),
    ],
)
def test_the_parser_decides_whether_a_thought_may_come_first(
    thinker, parser, prompt, says, is_allowed
):
    with start(thinker, reasoning_parser=parser) as driver:
        try:
            text = driver.generate([prompt], ANSWER | thinker[1](says))[0].outputs[0].text
        except InvalidRequestError:
            text = None
    assert text == (says if is_allowed else None)


def test_a_strict_tool_is_enforced_and_automatic_calls_can_be_turned_off(thinker):
    def calling(days):
        call = json.dumps({"name": "wait", "arguments": {"days": days}})
        return thinker[1](f"<tool_call>\n{call}\n</tool_call>") | {"max_tokens": 99}

    schema = {"properties": {"days": {"type": "integer"}}}
    tool = {"function": {"name": "wait", "parameters": schema, "strict": True}}
    chat = {"messages": MESSAGES, "tools": [tool]}
    with start(thinker) as driver:
        assert '"days": 3' in driver.generate(chat, calling(3))[0].outputs[0].text
        with pytest.raises(InvalidRequestError, match="does not fit"):
            driver.generate(chat, calling("many"))
    refusal = pytest.raises(InvalidRequestError, match="enable_auto_tool_choice")
    with start(thinker, enable_auto_tool_choice=False) as driver, refusal:
        driver.generate(chat, calling(3))
