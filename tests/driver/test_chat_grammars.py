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


class Recite:
    """Makes the model say given tokens. A trace would too, but no stop string ends one."""

    def __call__(self, scores, params, history, position):
        scores[params.extra_args["says"][position]] += 1000
        return scores


@pytest.fixture(scope="module")
def reciter(thinker):
    def saying(text):
        tokens = thinker[1](text)["trace_decode_token_ids"]
        return {"extra_args": {"says": tokens + [EOS] * 9}, "max_tokens": len(tokens)}

    settings = {"reasoning_parser": "qwen3", "logits_processors": [f"{__name__}:Recite"]}
    with start(thinker, **settings) as driver, serving(driver.engine) as client:
        yield driver, client, saying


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
        ("auto", MESSAGES, "<think>hm</think>no", True),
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


@pytest.mark.parametrize(
    ("prompt", "says", "stop", "text", "content"),
    [
        (OPENED, "a\nb</think>\n\nc\nd", "\n", "a\nb</think>\n\nc", "c"),
        (OPENED, "a b</think>c", "</think>", "a b", None),
        (MESSAGES, "\n<think>a\n</think>b\nc", "\n", "\n<think>a\n</think>b", "b"),
        (MESSAGES, "a\nb", "\n", "a", "a"),
        (MESSAGES, "<thin air", "th", "<", "<"),
    ],
)
def test_a_stop_string_leaves_the_reasoning_alone(reciter, prompt, says, stop, text, content):
    driver, client, saying = reciter
    params = saying(says) | {"stop": [stop]}
    [choice] = driver.generate([prompt], params)[0].outputs
    assert (choice.text, choice.stop_reason) == (text, stop)
    chat = prompt if isinstance(prompt, dict) else {"messages": prompt}
    message = client.ok(CHAT, chat | params)["choices"][0]["message"]
    assert message["content"] == content


@pytest.mark.parametrize(
    ("sign", "markers", "says"),
    [
        ("<channel|>", ["<|channel>", "<channel|>"], "<|channel>thought\nHm.<channel|>no"),
        (
            "<|channel|><|message|>",
            ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"],
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final<|message|>no",
        ),
    ],
    ids=["gemma", "harmony"],
)
def test_markers_that_are_special_tokens_stay_in_a_text(tmp_path, sign, markers, says):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(m, special=True) for m in markers], special_tokens=True)
    tokenizer.chat_template = f"{{# {sign} #}}{{{{ messages[0].content }}}}"
    tiny_checkpoint(tmp_path, num_hidden_layers=1, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path)
    params = {"trace_decode_token_ids": [*tokenizer.encode(says), EOS], "max_tokens": 99}
    with start([str(tmp_path)]) as driver, serving(driver.engine) as client:
        assert driver.generate([MESSAGES], params)[0].outputs[0].text == says
        for asked in params, params | ANSWER:
            message = client.ok(CHAT, {"messages": MESSAGES} | asked)["choices"][0]["message"]
            assert (message["reasoning"], message["content"]) == ("Hm.", "no")
