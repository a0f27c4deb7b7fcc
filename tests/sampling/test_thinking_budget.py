"""`thinking_token_budget` ends a model's reasoning, whatever else the engine is doing."""

import re

import pytest

from tests.checkpoints import tiny_checkpoint, tiny_tokenizer
from tests.compare import assert_same
from tests.ranks import PLAINEST, run, threaded_driver
from tests.server.harness import CHAT, body_for, serving, start_engine
from tests.server.thinkers import ids_of, thinker_checkpoint
from tests.text.test_templates import published
from tokenshard import InvalidRequestError
from tokenshard.text.tools import harmony

OPEN, CLOSE, CALL, A = ids_of("<think></think><tool_call>a")
QUESTION = [{"role": "user", "content": "Hi <think>"}]
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
THINKING = {"messages": QUESTION} | THINKS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return thinker_checkpoint(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def plain(model):
    with threaded_driver(model, **PLAINEST) as driver:
        yield driver


@pytest.mark.parametrize(
    ("prompt", "trace", "budget", "forced"),
    [
        (THINKING, [A, A, CLOSE, A, A], 2, [2]),
        (THINKING, [CLOSE, A], 0, [0]),
        (THINKING, [A, CLOSE, A, A, A], 2, []),
        (THINKING, [A, CALL, A, A, A], 2, []),
        (THINKING, [A, A, A], -1, []),
        (QUESTION, [A, A, A, A], 1, []),
        (QUESTION, [A, OPEN, A, A, A, CLOSE, A], 2, [4, 5]),
        ([OPEN, A], [A, CLOSE, A], 1, [1]),
        ([OPEN, A, CLOSE], [A, A, A], 1, []),
    ],
)
def test_only_the_closer_is_left_while_spent_reasoning_is_open(
    plain, prompt, trace, budget, forced
):
    scores = {"logprob_token_ids": [CLOSE], "logprobs_mode": "processed_logprobs"}
    params = {"trace_decode_token_ids": trace, "thinking_token_budget": budget} | scores
    closer = plain.generate([prompt], params)[0].outputs[0].logprobs.top_logprobs[:, 0]
    assert (closer == 0).nonzero()[0].tolist() == forced


def test_a_closer_that_is_banned_is_not_forced(plain):
    params = {"thinking_token_budget": 1, "allowed_token_ids": [A], "max_tokens": 3}
    assert plain.generate([THINKING], params)[0].outputs[0].token_ids == [A] * 3


def test_the_budget_holds_with_drafts_grammars_and_ranks(model, plain):
    repeating = {"logit_bias": {A: 50}, "max_tokens": 14, "return_sampling_mask": True}
    batch = [repeating | {"thinking_token_budget": b, "seed": 1} for b in (0, 5, None, 9, 7)]
    batch[-1]["structured_outputs"] = {"choice": ["yes"]}
    alone = plain.generate([THINKING] * 5, batch)
    outputs = [result.outputs[0].token_ids for result in alone]
    assert [ids.index(CLOSE) if CLOSE in ids else None for ids in outputs] == [0, 5, None, 9, 7]
    assert alone[-1].outputs[0].text.endswith("yes")
    settings = {"tensor_parallel_size": 2, "num_speculative_tokens": 3}
    assert_same(run(model, [THINKING] * 5, batch, **settings), alone)


def test_a_model_with_no_known_reasoning_refuses_a_budget(driver):
    with pytest.raises(InvalidRequestError, match=r"thinking_token_budget: .* reasoning_parser"):
        driver.generate([QUESTION], {"thinking_token_budget": 5})


@pytest.mark.parametrize(
    ("template", "opener", "closer", "answer"),
    [
        ("gptoss", harmony.ANALYSIS, harmony.END, harmony.START + harmony.FINAL),
        ("gemma4", "<|channel>thought", "<channel|>", ""),
    ],
)
def test_a_family_with_channels_spends_and_counts_its_budget(
    tmp_path, template, opener, closer, answer
):
    tokenizer = tiny_tokenizer()
    markers = re.findall(r"<[^>]+>", opener + closer + answer)
    tokenizer.add_tokens(markers, special_tokens=True)
    tiny_checkpoint(
        tmp_path, num_hidden_layers=1, vocab_size=len(tokenizer), max_position_embeddings=1024
    )
    tokenizer.chat_template = published(template)
    tokenizer.save_pretrained(tmp_path)
    trace = tokenizer.encode(f"{opener}xyz{closer}{answer}zzzzz")
    body = body_for(CHAT, thinking_token_budget=3, trace_decode_token_ids=trace, **THINKS)
    with start_engine(str(tmp_path)) as engine, serving(engine) as client:
        scores = {"logprobs": True, "logprobs_mode": "processed_logprobs"}
        reply = client.ok(CHAT, body | scores)
    [choice] = reply["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("xyz", "zzzzz")
    assert [e["token"] for e in choice["logprobs"]["content"] if e["logprob"] == 0] == [closer]
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}
