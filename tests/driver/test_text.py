import random

import pytest
from transformers import AutoTokenizer

from tokenshard import InvalidRequestError, SamplingParams
from tokenshard.text.stop_strings import StopFinder, StopStrings
from tokenshard.text.tokenizer import Detokenizer


@pytest.fixture
def tokenizer(smollm):
    return smollm.engine.model.tokenizer


def texts(tokenizer, tokens, **params):
    """The visible text after each token and at the end, and the stop string that was found."""
    params = SamplingParams(**params)
    detokenizer, own = (Detokenizer(tokenizer, params.skip_special_tokens) for _ in range(2))
    finder, text, seen = StopFinder(StopStrings(tokenizer, params), own), "", []
    for token in tokens:
        text, stop = text + detokenizer.add(token), finder.add(token)
        seen.append(text[: finder.settled])
        if stop:
            return seen, stop
    return [*seen, text + detokenizer.end()], None


def test_a_character_is_sent_once_it_is_whole(tokenizer):
    assert texts(tokenizer, [10813, 230, 131])[0] == ["", "", "\U0001f336", "\U0001f336"]
    assert texts(tokenizer, [253, 10813])[0] == [" a", " a", " a\ufffd"]


def test_text_only_grows_and_ends_as_the_tokenizer_decodes_it(tokenizer):
    rng, oracle = random.Random(0), tokenizer._backend
    for _ in range(300):
        tokens = [rng.randrange(rng.choice([260, 49152])) for _ in range(20)]
        seen, _ = texts(tokenizer, tokens)
        assert all(map(str.startswith, seen[1:], seen))
        assert seen[-1] == oracle.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("params", "text", "stop"),
    [
        ({"stop": ["o th"]}, "one tw", "o th"),
        ({"stop": ["o th"], "include_stop_str_in_output": True}, "one two th", "o th"),
        ({"stop": ["two three", "hr"]}, "one two t", "hr"),  # the earliest end wins
        ({"stop": ["wo", "two"]}, "one t", "wo"),  # then the order of the list
        ({"stop": ["o"], "min_tokens": 2}, "one two three f", "o"),
        ({"stop": ["fours"]}, "one two three four", None),
    ],
)
def test_stop_strings(tokenizer, params, text, stop):
    seen, found = texts(tokenizer, tokenizer.encode("one two three four", False), **params)
    assert (seen[-1], found) == (text, stop)
    assert all(text.startswith(earlier) for earlier in seen)


def test_stop_strings_are_found_as_a_plain_search_finds_them(tokenizer):
    rng = random.Random(1)
    for _ in range(400):
        stops = ["".join(rng.choices("ab", k=rng.randint(3, 7))) for _ in range(rng.randint(1, 6))]
        text = "".join(rng.choices("ab", k=24))
        ends = {stop: text.index(stop) + len(stop) for stop in stops if stop in text}
        first = min(ends, key=ends.get, default=None)
        seen, found = texts(tokenizer, tokenizer.encode(text, False), stop=stops)
        assert (seen[-1], found) == (text[: text.index(first)] if first else text, first)
        assert all(map(str.startswith, seen[1:], seen))


def test_only_text_that_could_begin_a_stop_string_is_held_back(tokenizer):
    seen, _ = texts(tokenizer, tokenizer.encode("one two three", False), stop=["two four"])
    assert seen == ["one", "one ", "one two three", "one two three"]


@pytest.mark.parametrize(
    ("params", "text", "stop"),
    [
        ({"stop": ["<|im_start|>"]}, "one\n", "<|im_start|>"),
        ({"stop": ["\n<|im_start|>user"]}, "one", "\n<|im_start|>user"),
        (
            {"stop": ["<|im_start|>us"], "include_stop_str_in_output": True},
            "one\nus",
            "<|im_start|>us",
        ),
        ({"stop": ["<|im_start|>"], "skip_special_tokens": False}, "one\n", "<|im_start|>"),
        ({"stop": ["start", "|", "<|im_start|>system"]}, "one\nuser two", None),
        ({"stop": ["\nuser", "<|im_start|>system"]}, "one", "\nuser"),
    ],
)
def test_a_stop_string_may_spell_out_a_special_token(tokenizer, params, text, stop):
    seen, found = texts(tokenizer, tokenizer.encode("one\n<|im_start|>user two", False), **params)
    assert (seen[-1], found) == (text, stop)
    assert all(text.startswith(earlier) for earlier in seen)


def test_a_stop_string_ends_the_tokens_and_their_outputs_too(smollm):
    params = {"temperature": 0, "stop": " 7", "logprobs": 0, "max_tokens": 30}
    choice = smollm.generate("1, 2, 3, 4,", params)[0].outputs[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5, 6,", "stop", " 7")
    assert len(choice.token_ids) == len(choice.logprobs) == 8


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"stop_token_ids": [253]}, ""),
        ({"stop_token_ids": [253], "include_stop_str_in_output": True}, " a"),
        ({"detokenize": False}, ""),
        ({"allowed_token_ids": [1]}, ""),
        ({"allowed_token_ids": [1], "skip_special_tokens": False}, "<|im_start|>"),
    ],
)
def test_text_flags(smollm, params, text):
    (result,) = smollm.generate("Hi", {"allowed_token_ids": [253], "max_tokens": 1} | params)
    assert result.outputs[0].text == text


def test_both_spellings_of_a_bad_word_are_banned_whatever_their_lengths(smollm, tokenizer):
    bare, led = tokenizer.encode("pelican", False), tokenizer.encode(" pelican", False)
    assert bare != led
    for spelling in (
        bare,
        led,
        tokenizer.encode("France", False),
        tokenizer.encode(" France", False),
    ):
        params = {
            "trace_decode_token_ids": spelling,
            "logprobs": 0,
            "bad_words": ["pelican", " France"],
        }
        (result,) = smollm.generate("A", params | {"logprobs_mode": "processed_logits"})
        banned = result.outputs[0].logprobs.logprobs == float("-inf")
        assert banned.tolist() == [False] * (len(spelling) - 1) + [True]


def test_a_bad_word_is_matched_in_the_output_only(smollm):
    (result,) = smollm.generate([[421]], {"allowed_token_ids": [421], "bad_words": [" ha ha"]})
    assert result.outputs[0].token_ids == [421]


def test_chat_goes_through_the_checkpoints_template(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    oracle = AutoTokenizer.from_pretrained(smollm.config.model)
    (result,) = smollm.generate(messages, {"temperature": 0, "max_tokens": 10})
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == expected
    assert "Paris" in result.outputs[0].text

    parts = [{"role": "assistant", "content": [{"type": "text", "text": "It is"}]}]
    (result,) = smollm.generate(
        {"messages": messages + parts, "continue_final_message": True}, {"max_tokens": 1}
    )
    assert result.prompt.endswith("assistant\nIt is")
    with pytest.raises(InvalidRequestError, match=r"messages\[0\] needs a role and text"):
        smollm.generate([{"role": "user", "content": [{"type": "image_url"}]}])
