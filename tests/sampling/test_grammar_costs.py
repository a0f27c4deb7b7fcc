"""Whatever a grammar does to its compiler or its matcher costs only its own request."""

import collections
import contextlib
import itertools
import json
import pkgutil
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from tests.checkpoints import EOS, tiny_tokenizer
from tests.compare import assert_same
from tests.ranks import threaded_driver
from tests.text.harness import Chat, document_grammar
from tokenshard import InvalidRequestError, SamplingParams
from tokenshard.sampling.matching import Compiler
from tokenshard.scheduler import grammars as gates
from tokenshard.scheduler.grammars import GrammarGate
from tokenshard.workers.grammars import _Compiled

TOKENIZER = tiny_tokenizer()
BUSY = {"tensor_parallel_size": 2, "num_speculative_tokens": 2, "num_kv_blocks": 12}


def params(structured, **others):
    return SamplingParams(structured_outputs=structured, **{"seed": 0, "max_tokens": 8} | others)


def outputs(driver, structured, **others):
    return driver.generate("hi", params(structured, **others))[0].outputs


def chained_arrays(count):
    links = {f"a{i}": {"items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(count)}
    return {"json": {"$ref": "#/$defs/a0", "$defs": links | {f"a{count}": {}}}}


def chained_rules(count):
    rules = [f'r{i}: "(" r{i + 1} ")"' for i in range(count)]
    return {"grammar": "\n".join(["start: r0", *rules, f'r{count}: "x"'])}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (chained_arrays(4000), "too long a chain"),
        (chained_rules(16000), "too long a chain"),
        ({"regex": r"\pL" * 100_000}, "limit of 80 MiB"),
        ({"grammar": "\n" * 500_000 + 'root ::= "a"'}, "limit of 0.75 s"),
        ({"grammar": 'start: p::0x0\np::_ : "x" | p::incr(_)'}, "with parameters"),
    ],
    ids=["definitions", "rules", "memory", "time", "parameters"],
)
def test_a_grammar_that_breaks_the_compiler_is_refused_and_the_next_is_served(driver, given, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refused:
        outputs(driver, given)
    assert refused.value.param == "structured_outputs"
    assert outputs(driver, {"choice": [f"::{cause}"]}, max_tokens=30)[0].text == f"::{cause}"


def test_a_rank_compiles_a_long_chain_that_passed_the_trial(driver):
    assert outputs(driver, chained_rules(2000))[0].text == "(" * 8


def test_the_trial_process_comes_back_if_it_is_killed_and_ends_with_the_engine(checkpoint):
    def trial_processes():
        return set(psutil.Process().children(recursive=True)) - before

    before = set(psutil.Process().children(recursive=True))
    with threaded_driver(checkpoint) as engine:
        assert not trial_processes()
        outputs(engine, {"regex": "a"})
        killed = trial_processes()
        for process in killed:
            with contextlib.suppress(psutil.NoSuchProcess):  # It may have followed another.
                process.kill()
        while any(map(is_alive, killed)):
            pass
        assert outputs(engine, {"regex": "b"})[0].text == "b"
        last = trial_processes()
    assert killed and last
    while any(map(is_alive, last)):  # If one stays, the test times out.
        pass


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_an_ambiguous_grammar_ends_at_the_same_token_however_it_is_run(driver, checkpoint):
    ambiguous = {"grammar": "start: s\ns: s s s | s s | /[ab]/"}
    long = {"n": 2, "max_tokens": 170, "min_tokens": 170}
    alone = outputs(driver, ambiguous, **long)
    for choice in alone:
        assert "budget of work" in choice.error and len(choice.token_ids) > 50
    with threaded_driver(checkpoint, **BUSY) as busy:
        assert_same(outputs(busy, ambiguous, **long), alone)
        assert busy.stats().preemptions and busy.stats().accepted_draft_tokens


def test_everyday_grammars_have_room_to_spare_in_the_budget(driver, monkeypatch):
    for name in "_ITEMS_A_MASK", "_FEWEST_ITEMS_A_ROW", "_MOST_ITEMS_A_ROW":
        path = f"tokenshard.sampling.matching.{name}"
        monkeypatch.setattr(path, pkgutil.resolve_name(path) // 4)
    compiler = Compiler(driver.engine.admission.grammars.vocabulary)
    fields = {f"field{i}": {"type": ["integer", "string", "null"]} for i in range(40)}
    rows = json.dumps([{"field0": i, "field7": "x", "field39": None} for i in range(100)])
    tools = {f"tool{i}": {"properties": fields} for i in range(64)}
    call = "\n<function=tool9>\n<parameter=field3>\n7\n</parameter>\n</function>\n</tool_call>"
    for lark, text in [
        (document_grammar({"type": "array", "items": {"properties": fields}}), rows),
        (Chat("qwen3_xml", tools).language().lark, "<tool_call>" + call),
        ('start: sum\nsum: sum "+" term | term\nterm: /[0-9]/ | "(" sum ")"', "(1+2)+" * 500 + "3"),
    ]:
        assert takes(compiler.compile(lark), text)


def takes(matcher, text):
    for token in [*TOKENIZER.encode(text), EOS]:
        if not int.from_bytes(matcher.mask(), "little") >> token & 1:
            return False
        matcher.consume(token)
    return True


def test_a_lexer_that_other_sequences_have_filled_ends_none(driver, checkpoint, monkeypatch):
    many_states, many = {"regex": "[a-d]*a[a-d]{12}0"}, {"n": 8, "max_tokens": 40, "min_tokens": 40}
    expected = outputs(driver, many_states, **many)
    monkeypatch.setattr("tokenshard.sampling.matching._LEXER_STATES", 300)
    with (
        threaded_driver(checkpoint, num_speculative_tokens=2) as engine,
        mock.patch.object(_Compiled, "renew", autospec=True, side_effect=_Compiled.renew) as renew,
    ):
        assert_same(outputs(engine, many_states, **many), expected)
    assert renew.call_count > 1 and not any(choice.error for choice in expected)


def test_a_long_output_is_caught_up_with_no_mask_in_between(driver, monkeypatch):
    """A preempted sequence is caught up so, and each character here needs a new lexer state."""
    monkeypatch.setattr("tokenshard.sampling.matching._LEXER_FUEL", 20_000)
    matcher = Compiler(driver.engine.admission.grammars.vocabulary).compile("start: /x{9000}y/")
    matcher.mask()
    for token in TOKENIZER.encode("x" * 9000):
        matcher.consume(token)
    assert takes(matcher, "y")


def test_a_rejected_draft_leaves_no_mask_behind(driver):
    compiler = Compiler(driver.engine.admission.grammars.vocabulary)
    matcher = compiler.compile('start: "a" T "1" | "i" T "2"\nT: /t+/')
    draft, drawn, one, two = TOKENIZER.convert_tokens_to_ids(["at", "it", "1", "2"])
    matcher.consume(draft)
    matcher.mask()
    matcher.roll_back(0)
    matcher.consume(drawn)
    mask = int.from_bytes(matcher.mask(), "little")
    assert mask >> two & 1 and not mask >> one & 1


def test_a_request_with_slow_masks_rests_while_another_runs_and_keeps_its_output(
    driver, checkpoint, monkeypatch
):
    slow = params({"regex": "[a-z]+"}, max_tokens=20, min_tokens=20)
    expected, steps = driver.generate("hi", slow)[0].outputs, []
    hours = SimpleNamespace(thread_time=itertools.count(step=3600).__next__)
    monkeypatch.setattr("tokenshard.workers.grammars.time", hours)
    with threaded_driver(checkpoint, lambda plan: steps.append(len(plan.readouts))) as engine:
        engine.generate("hi", slow)  # The ranks now have the grammar, so both start together.
        steps.clear()
        plain = SamplingParams(max_tokens=30, ignore_eos=True)
        rested, _ = engine.generate(["hi", "ho"], [slow, plain])
    assert_same(rested.outputs, expected)
    assert steps.count(2) == 2 and len(steps) == 48


def test_choices_with_slow_masks_take_turns_so_that_no_step_is_long(
    driver, checkpoint, monkeypatch
):
    many, steps = {"n": 12, "max_tokens": 6, "min_tokens": 6}, []
    expected = outputs(driver, {"regex": "[a-z]+"}, **many)
    hours = SimpleNamespace(thread_time=itertools.count(step=3600).__next__)
    monkeypatch.setattr("tokenshard.workers.grammars.time", hours)
    with threaded_driver(checkpoint, lambda plan: steps.append(len(plan.readouts))) as engine:
        assert_same(outputs(engine, {"regex": "[a-z]+"}, **many), expected)
    # Each step is planned before the one ahead of it has shown its cost.
    assert steps[:2] == [12, 12] and max(steps[2:]) == 2 and sum(steps) == 72


def test_a_new_grammar_gets_its_turn_among_busy_ones(checkpoint):
    def submit(kind):
        return engine.submit("hi", params({"regex": f"[a-z{kind}]+"}, max_tokens=3, min_tokens=3))

    joined = []

    def note(plan):
        joined.extend(join.settings.grammar for join in plan.joins)

    with threaded_driver(checkpoint, note, max_num_seqs=1) as engine:
        engine.pause("keep")
        busy = collections.deque(submit(i % 2) for i in range(10))
        newcomer = submit(7)
        engine.resume()
        for i in range(20):
            busy.popleft().result()
            busy.append(submit(i % 2))
        newcomer.result()
    assert ["7" in grammar for grammar in joined].index(True) <= 12


class Group:
    def __init__(self, grammar, size):
        settings = SimpleNamespace(grammar=grammar, grammar_bytes=size)
        self.request, self.sequences = SimpleNamespace(settings=settings), {0: None}


def test_a_rank_holds_large_grammars_by_their_bytes_and_small_ones_pass_them():
    gate, held = GrammarGate(ranks=1, capacity=512), set()

    def compiled():
        update = gate.next_update()
        held.difference_update(update.drop)
        held.update(update.compile)
        return gate.note_compiled([update.compile])

    large = [Group(f"large {i}", gates.ROOM_FOR_LARGE_GRAMMARS // 2) for i in range(3)]
    small = [Group(f"small {i}", 1000) for i in range(100)]
    later = Group("large 0", gates.ROOM_FOR_LARGE_GRAMMARS // 2)
    assert not any(map(gate.add, [*large, later, *small]))
    assert compiled() == [*large[:2], *small] and gate.held_sequences() == 2
    assert gate.remove(large[1]) + compiled() == [later, large[2]]
    for group in small:
        gate.remove(group)
    compiled()
    assert {"large 0", "large 2"} < held and len(held) == 2 + gates.MOST_UNUSED


def test_a_request_carries_the_size_of_its_compiled_grammar(driver):
    def size(structured):
        return driver.engine.admission.admit("hi", params(structured)).settings.grammar_bytes

    assert size({"regex": "small"}) < gates.LARGE_GRAMMAR_BYTES < 2**22 < size(chained_arrays(500))
