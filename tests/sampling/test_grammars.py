"""Structured outputs: what is drawn, what the masks hold, and what a bad grammar does."""

import json
import re
import threading
from unittest import mock

import jsonschema
import pytest

from tests.checkpoints import EOS, TOKENIZER_SIZE, tiny_tokenizer
from tests.compare import assert_same
from tests.ranks import threaded_driver
from tokenshard import InvalidRequestError, SamplingParams, StructuredOutputsParams
from tokenshard.api.errors import WorkerError
from tokenshard.kernels.transfer import Download
from tokenshard.sampling.matching import Compiler, GrammarError, Matcher
from tokenshard.workers.forward import Forward

TOKENIZER = tiny_tokenizer()
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 2, "maxItems": 4},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["the", "é", None]}},
}
COMPACT = StructuredOutputsParams(json=SCHEMA, disable_any_whitespace=True)


def choices(driver, structured, **params):
    params = {"seed": 0, "max_tokens": 400, "structured_outputs": structured} | params
    return driver.generate("hi", SamplingParams(**params))[0].outputs


@pytest.mark.parametrize("given", [COMPACT, {"json": json.dumps(SCHEMA)}])
def test_sampled_json_validates_and_each_token_lies_in_its_mask(driver, given):
    for choice in choices(driver, given, n=12, temperature=2, return_sampling_mask=True):
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), SCHEMA)
        masks = choice.sampling_mask.tolist()
        assert all(token in mask for token, mask in zip(choice.token_ids, masks, strict=True))


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"regex": r"\d{2}/\w\n(é|<s>)"}, r"[0-9]{2}/\w\n(é|<s>)"),
        ({"choice": ['a "b"', "", "c\\\n😀"]}, r'a "b"||c\\\n😀'),
        ({"grammar": 'root ::= "x" [0-3] ("y" | "z")'}, "x[0-3][yz]"),
        ({"grammar": 'start: A "," A\nA: /[ab]/'}, "[ab],[ab]"),
        ({"json": {"const": [1, 2]}, "whitespace_pattern": "_"}, r"\[_?1_?,_?2_?\]"),
    ],
)
def test_each_kind_of_grammar(driver, given, pattern):
    for choice in choices(driver, given, n=8, temperature=5):
        assert re.fullmatch(pattern, choice.text) and choice.token_ids[-1] == EOS


def test_a_mask_holds_every_token_that_keeps_the_output_valid(driver):
    words = [" the cat", " the", "there in"]
    texts = {token: TOKENIZER.decode([token]) for token in range(2, TOKENIZER_SIZE)}
    for choice in choices(driver, {"choice": words}, n=6, temperature=9, return_sampling_mask=True):
        for place, mask in enumerate(choice.sampling_mask.tolist()):
            before = TOKENIZER.decode(choice.token_ids[:place])
            fit = {t for t in texts if any(word.startswith(before + texts[t]) for word in words)}
            assert set(mask) == fit | ({EOS} if before in words else set())


def test_processed_scores_reflect_the_grammar_and_raw_ones_do_not(driver):
    def first(mode, structured):
        (choice,) = choices(driver, structured, max_tokens=1, logprobs=2, logprobs_mode=mode)
        return choice.logprobs

    assert first("processed_logprobs", {"regex": "x"}).logprobs.tolist() == [0]
    assert_same(
        first("raw_logprobs", {"regex": "x"}).top_logprobs, first("raw_logprobs", None).top_logprobs
    )


def test_a_finished_grammar_overrides_min_tokens_and_repeats_an_ignored_eos(driver):
    x = TOKENIZER.convert_tokens_to_ids("x")
    assert choices(driver, {"regex": "x{1,3}"}, min_tokens=9)[0].token_ids == [x, x, x, EOS]
    (choice,) = choices(
        driver, {"regex": "x+"}, ignore_eos=True, max_tokens=4, logit_bias={EOS: 99}
    )
    assert choice.token_ids == [x, EOS, EOS, EOS]


def test_a_trace_is_scored_as_it_was_drawn(driver):
    outputs = {"logprobs": 1, "logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    (drawn,) = choices(driver, COMPACT, **outputs)
    (traced,) = choices(driver, COMPACT, trace_decode_token_ids=drawn.token_ids, **outputs)
    assert_same(traced.logprobs, drawn.logprobs)
    assert_same(traced.sampling_mask, drawn.sampling_mask)
    with pytest.raises(InvalidRequestError, match=r"trace_decode_token_ids\[2\]"):
        choices(driver, COMPACT, trace_decode_token_ids=[*drawn.token_ids[:2], EOS])


def test_the_bits_survive_two_ranks_drafts_preemption_and_a_crash(driver, checkpoint):
    steps = iter(range(10**6))

    def crash_once(plan):
        if next(steps) == 20:
            raise WorkerError("a rank died")

    params = {"n": 5, "logprobs": 2, "return_sampling_mask": True, "max_tokens": 90}
    settings = {"tensor_parallel_size": 2, "num_speculative_tokens": 3, "num_kv_blocks": 9}
    with threaded_driver(checkpoint, crash_once, **settings) as busy:
        for structured in COMPACT, {"regex": "(the cat ){9}"}:
            assert_same(choices(busy, structured, **params), choices(driver, structured, **params))
        stats = busy.stats()
    assert stats.preemptions and stats.accepted_draft_tokens and stats.restarts == 1


def test_only_a_grammar_reads_tokens_back_and_it_waits_under_the_forward_pass(driver, monkeypatch):
    events, forward = [], Forward.__call__

    class NotedDownload(Download):
        def __init__(self, tensor):
            events.append("download")
            super().__init__(tensor)

        def wait(self):
            events.append("wait")
            return super().wait()

    monkeypatch.setattr("tokenshard.workers.grammars.Download", NotedDownload)
    monkeypatch.setattr(
        Forward, "__call__", lambda *a, **k: events.append("forward") or forward(*a, **k)
    )
    choices(driver, {"regex": "x+"}, max_tokens=2, ignore_eos=True)
    assert events[-6:] == ["download", "forward", "wait"] * 2
    events.clear()
    choices(driver, None, max_tokens=2, ignore_eos=True)
    assert events == ["forward"] * 2


def test_no_extension_brings_back_a_banned_token(checkpoint):
    with threaded_driver(checkpoint, logits_processors=(f"{__name__}:Flatten",)) as engine:
        assert {choice.text for choice in choices(engine, {"regex": "ab"}, n=4)} == {"ab"}


class Flatten:
    def __call__(self, scores, params, history, position):
        return scores.zero_()


def test_each_token_is_matched_a_bounded_number_of_times(checkpoint):
    with (
        threaded_driver(checkpoint, num_speculative_tokens=2) as engine,
        mock.patch.object(Matcher, "consume", autospec=True, side_effect=Matcher.consume) as spy,
    ):
        (choice,) = choices(engine, {"regex": "[xy]{200}"})
    assert len(choice.token_ids) == 201 and spy.call_count < 4 * 201


def test_requests_run_while_a_rank_compiles_and_more_grammars_come_than_it_holds(checkpoint):
    compiling, may_finish, compile_now = threading.Event(), threading.Event(), Compiler.compile

    def compile_slowly(self, lark):
        if "slow" in lark and threading.current_thread().name.startswith("tokenshard-grammar"):
            compiling.set()
            assert may_finish.wait(120)
        return compile_now(self, lark)

    def only(word):
        return SamplingParams(structured_outputs={"choice": [word]})

    with (
        threaded_driver(checkpoint, max_num_seqs=1) as engine,
        mock.patch.object(Compiler, "compile", compile_slowly),
    ):
        slow, aborted = engine.submit("hi", only("slow")), engine.submit("hi", only("slow"))
        assert compiling.wait(120)
        aborted.abort()
        words = [*"abcab"]
        results = engine.generate(["hi"] * len(words), [*map(only, words)])
        assert [result.outputs[0].text for result in results] == words
        assert engine.stats().waiting == 1
        may_finish.set()
        assert slow.result().outputs[0].text == "slow"
        assert aborted.result().outputs[0].finish_reason == "abort"


def test_a_grammar_that_fails_midway_ends_only_its_own_request(driver):
    fill = Matcher.fill

    def fail_later(self, bitmap):
        if self.length == 3:
            raise GrammarError("too complex")
        return fill(self, bitmap)

    params = [SamplingParams(structured_outputs={"regex": "x{9}"}), SamplingParams(ignore_eos=True)]
    with mock.patch.object(Matcher, "fill", fail_later):
        failed, plain = (result.outputs[0] for result in driver.generate(["hi", "hi"], params))
    assert failed.error == "structured_outputs: too complex (at output token 3)"
    assert plain.finish_reason == "length"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "text"}}, "the type 'text' is unknown"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "no value fits"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": "{"}, "json cannot be read"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a" * 2**19}, "the limit is 524,288"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": 'start: a\na[stop="x"]: /.*/'}, "stop="),
        ({"choice": []}, "length >= 1"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"json_object": False}, "exactly one"),
        ({"regex": "a", "disable_any_whitespace": True}, "only JSON"),
        ({"structural_tag": "{}"}, "structural_tag"),
    ],
)
def test_a_bad_grammar_is_refused_by_name(driver, given, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refused:
        choices(driver, given)
    assert refused.value.param == "structured_outputs"
