"""Several replicas behind one driver, on threads. tests/integration kills real processes."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from tests.capture.commands import TEXT, capture, contents, kld, tokenshard
from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tests.compare import assert_same
from tests.composition import EXTENSIONS, MODELS, random_request, with_reasoning
from tests.driver.faults import PATIENCE, Killer, eventually, in_background, settle
from tests.ranks import executor_of, ranks_on_threads, run, threaded_driver, workers_of
from tests.server.harness import GENERATE, body_for, serving
from tests.updates import NORM, SOURCES, tensors_of, unversioned
from tokenshard import (
    LLM,
    ConfigError,
    Driver,
    EngineConfig,
    EngineError,
    InvalidRequestError,
    RequestOutput,
    SamplingParams,
    WeightUpdateError,
)
from tokenshard.api.errors import WorkerError
from tokenshard.driver.replicas.router import ReplicaRouter
from tokenshard.protocol.setup import WorkerInfo
from tokenshard.training import WeightSender
from tokenshard.workers.maintenance import Maintenance

PROMPTS = [list(range(20, 60)), list(range(100, 140))]  # one for each replica
PARAMS = SamplingParams(
    seed=1, max_tokens=6, ignore_eos=True, logprobs=2, return_sampling_mask=True
)
LONG = replace(PARAMS, max_tokens=60, output_kind=2)  # which is reported only now and then


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("newer"), seed=1)


@pytest.fixture(scope="module")
def solo(checkpoint, newer):
    """What a single engine makes of PROMPTS, by folder."""
    return {folder: unversioned(run(folder, PROMPTS, PARAMS)) for folder in (checkpoint, newer)}


@pytest.fixture
def pool(checkpoint):
    with threaded_driver(checkpoint, data_parallel_size=2) as driver:
        yield driver


def by_replica(driver, name):
    settle(driver)
    return [getattr(status.stats, name) for status in driver.engine.replicas()]


def problems(driver):
    return [status.problem for status in driver.engine.replicas()]


def sent(driver, replica, name):
    """The arguments of each message of this name that a replica's core has been sent."""
    return [args for method, args in executor_of(driver, replica).messages if method == name]


def assert_all_serve(driver, expected):
    eventually(lambda: not any(problems(driver)))
    driver.reset_prefix_cache()
    before = by_replica(driver, "generated_tokens")
    assert_same(unversioned(driver.generate(PROMPTS, PARAMS)), expected)
    assert by_replica(driver, "generated_tokens") == [count + 6 for count in before]


class Gate:
    """Lets a replica run so many steps, and then holds its next launch."""

    def __init__(self, driver, replica, steps):
        self.reached, self.go_on, self._left = threading.Event(), threading.Event(), steps
        executor = executor_of(driver, replica)
        launch = executor.launch

        def gated(plan):
            self._left -= 1
            if self._left < 0:
                self.reached.set()
                assert self.go_on.wait(PATIENCE)
            launch(plan)

        executor.launch = gated


# Routing


def routes(driver, prompts, **settings):
    """The replica of each prompt, of four, while none of them ends."""
    router = ReplicaRouter(replace(driver.config, **settings), [4096] * 4)
    loads, chosen = dict.fromkeys(range(4), 0), []
    for prompt in prompts:
        chosen.append(router.choose(driver.engine.admission.admit(prompt, PARAMS), loads))
        if chosen[-1] is not None:
            loads[chosen[-1]] += 1
    return chosen


def test_a_prompts_samples_and_a_conversations_turns_stay_together(driver):
    starts = [[first] * length for first, length in ((5, 3), (6, 16), (7, 21), (8, 70))]
    turns = [[*start, *[9] * added] for added in (0, 0, 4, 40) for start in reversed(starts)]
    assert routes(driver, starts + turns) == [0, 1, 2, 3] + [3, 2, 1, 0] * 4


def test_a_shared_system_prompt_does_not_pile_requests_on_one_replica(driver):
    chosen = routes(driver, [[4] * 40 + [token] * 3 for token in range(10, 18)])
    assert sorted(chosen) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_long_shared_prefix_is_worth_some_load(driver):
    assert routes(driver, [[4] * 400 + [token] for token in range(10, 13)]) == [0, 0, 1]


def test_one_prompt_spreads_once_its_replica_is_too_busy(driver):
    chosen = routes(driver, [[4] * 40] * 80)
    assert set(chosen[:16]) == {0} and min(map(chosen.count, range(4))) >= 16


def test_salts_and_a_disabled_cache_leave_only_the_load(driver):
    salted = [{"token_ids": [4] * 40, "cache_salt": salt} for salt in "abcd"]
    assert routes(driver, salted) == [0, 1, 2, 3]
    assert routes(driver, [[4] * 40] * 4, enable_prefix_caching=False) == [0, 1, 2, 3]


def test_full_replicas_leave_the_rest_in_the_drivers_queue(checkpoint, driver):
    prompts = [[token] for token in range(10, 22)]
    with threaded_driver(checkpoint, data_parallel_size=2, max_num_seqs=1) as pool:
        stuck = Gate(pool, 0, steps=0)
        handles = [pool.submit(prompt, PARAMS) for prompt in prompts]
        eventually(lambda: sum(handle.done() for handle in handles) == 10)
        stuck.go_on.set()
        assert_same([handle.result() for handle in handles], driver.generate(prompts, PARAMS))


def test_a_later_turn_finds_its_prefix_in_the_cache(pool):
    first = pool.generate(PROMPTS, PARAMS)
    for prompt, result in reversed(list(zip(PROMPTS, first, strict=True))):
        [turn] = pool.generate([[*prompt, *result.outputs[0].token_ids, 7, 8]], PARAMS)
        assert turn.num_cached_tokens == 32


# Failure


@pytest.mark.parametrize(
    ("victim", "steps"),
    [
        ("rank", 4),
        ("scheduler", 11),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("rank", 1), ("rank", 11), ("scheduler", 1), ("scheduler", 4)]
        ),
    ],
)
def test_a_dead_replicas_requests_go_on_elsewhere_with_every_output(
    random_work, victim, steps, monkeypatch
):
    model, settings, requests, expected = random_work
    with (
        ThreadPoolExecutor(len(requests)) as readers,
        threaded_driver(model, data_parallel_size=2, **settings) as pool,
    ):
        killer, gate = Killer(pool, 0), Gate(pool, 0, steps)
        killer.may_restart.clear()
        pool.pause("keep")
        streams = [readers.submit(list, pool.submit(*request)) for request in requests]
        pool.resume()
        assert gate.reached.wait(PATIENCE)
        if victim == "rank":
            killer.kill()
        else:  # It ends without a last report, so the driver knows of fewer tokens than it did.
            monkeypatch.setattr(executor_of(pool, 0), "collect", None)
        gate.go_on.set()

        for stream, alone, (_, params) in zip(streams, expected, requests, strict=True):
            items = stream.result(PATIENCE)
            assert_same(RequestOutput.join(items) if params.output_kind == 1 else items[-1], alone)
        assert problems(pool)[0].startswith(f"rebuilding replica 0: {CAUSES[victim]}")
        pool.check_health()

        monkeypatch.undo()
        killer.may_restart.set()
        eventually(lambda: not any(problems(pool)))
        pool.reset_prefix_cache()  # or they would follow their prefixes to the other replica
        before = by_replica(pool, "steps")
        assert_same(pool.generate(*map(list, zip(*requests[:6], strict=True))), expected[:6])
        assert by_replica(pool, "steps")[0] > before[0]
        assert by_replica(pool, "restarts") == [1, 0]


CAUSES = {"rank": "rank 1 died", "scheduler": "its scheduler raised TypeError"}


@pytest.fixture(scope="module")
def random_work(tmp_path_factory):
    model = with_reasoning(MODELS["experts"](tmp_path_factory.mktemp("experts")))
    rng = random.Random(3)
    settings = EXTENSIONS | {"enable_return_routed_experts": True, "reasoning_parser": "qwen3"}
    stems = [[rng.randrange(TOKENIZER_SIZE) for _ in range(size)] for size in (20, 33, 41, 49)]
    requests, expected = [], []
    with threaded_driver(model, **settings) as single:
        while len(requests) < 24:
            prompt, params = random_request(rng, stems, routed=True)
            try:
                expected += single.generate([prompt], params)
            except InvalidRequestError:
                continue
            requests.append((prompt, params))
    return model, settings | {"max_num_batched_tokens": 64}, requests, expected


def test_a_request_that_kills_its_replica_takes_two_at_most_and_fails_alone(checkpoint, driver):
    def fail(plan):
        if any(join.tokens == [66] for join in plan.joins):
            raise WorkerError("rank 0 died: poisoned")

    with threaded_driver(checkpoint, fail, data_parallel_size=3) as pool:
        poison, *others = pool.generate([[66], *PROMPTS], PARAMS)
        assert "even when it runs alone: rank 0 died: poisoned" in poison.outputs[0].error
        assert_same(others, driver.generate(PROMPTS, PARAMS))
        assert 0 in by_replica(pool, "restarts")


def test_with_no_restarts_such_a_request_still_takes_two_at_most(checkpoint, solo):
    def fail(plan):
        if any(join.tokens == [66] for join in plan.joins):
            raise WorkerError("rank 0 died: poisoned")

    with threaded_driver(checkpoint, fail, data_parallel_size=3, max_restarts=0) as pool:
        assert "several steps that failed" in pool.generate([[66]], PARAMS)[0].outputs[0].error
        assert_same(unversioned(pool.generate(PROMPTS, PARAMS)), solo[checkpoint])


@pytest.mark.parametrize("fatal_token", [0, 50])
def test_a_request_that_keeps_killing_schedulers_fails_alone_too(checkpoint, solo, fatal_token):
    def fail(plan):
        if plan.max_length > 100 + fatal_token:
            raise MemoryError("poisoned")

    with threaded_driver(checkpoint, fail, data_parallel_size=3) as pool:
        [poison] = pool.generate([[66] * 100], LONG)[0].outputs
        assert "runs alone: its scheduler raised MemoryError: poisoned" in poison.error
        assert sorted(by_replica(pool, "restarts")) == [1, 1, 2]
        assert_same(unversioned(pool.generate(PROMPTS, PARAMS)), solo[checkpoint])


def test_a_request_outlives_the_loss_of_two_schedulers(checkpoint, driver):
    fatal_lengths = [60, 50]

    def fail(plan):
        if fatal_lengths and plan.max_length > fatal_lengths[-1]:
            raise MemoryError(f"the node is lost at {fatal_lengths.pop()} tokens")

    with threaded_driver(checkpoint, fail, data_parallel_size=3, max_restarts=0) as pool:
        assert_same(pool.generate(PROMPTS[:1], LONG), driver.generate(PROMPTS[:1], LONG))
        assert sum(map(bool, problems(pool))) == 2


def test_with_every_replica_down_health_fails_and_requests_wait(pool, checkpoint, solo):
    killers = [Killer(pool, replica) for replica in range(2)]
    for killer in killers:
        killer.may_restart.clear()
        killer.kill()
    eventually(lambda: all(problems(pool)))
    with pytest.raises(EngineError, match=r"rebuilding replica 0: .*; rebuilding replica 1"):
        pool.check_health()
    results = in_background(pool.generate, PROMPTS, PARAMS)
    eventually(lambda: pool.stats().waiting == 2)
    for killer in killers:
        killer.may_restart.set()
    assert_same(unversioned(results.result(PATIENCE)), solo[checkpoint])


def test_past_max_restarts_a_replica_is_given_up_and_the_last_ends_the_engine(
    checkpoint, newer, solo
):
    with threaded_driver(checkpoint, data_parallel_size=2, max_restarts=0) as pool:
        Killer(pool, 0).kill()
        assert_same(unversioned(pool.generate(PROMPTS, PARAMS)), solo[checkpoint])
        eventually(lambda: [worker.replica for worker in pool.workers] == [1])
        assert problems(pool)[0].startswith("gave up replica 0: rank 1 died (max_restarts=0")
        pool.check_health()

        outdated = WeightSender(2)
        with pytest.raises(WeightUpdateError, match="make a new one for the 1 ranks"):
            pool.update_weights(outdated.send(tensors_of(newer)))
        assert isinstance(in_background(outdated.wait).exception(PATIENCE), WeightUpdateError)
        pool.update_weights(WeightSender(1).send(tensors_of(newer)))
        assert_same(unversioned(pool.generate(PROMPTS, PARAMS)), solo[newer])

        Killer(pool, 1).kill()
        with pytest.raises(EngineError, match="gave up replica 1"):
            while True:
                assert pool.generate(PROMPTS, PARAMS)[0].outputs[0].finish_reason == "error"


# Weight updates


@pytest.mark.parametrize("kind", ["folder", "dict", "broadcast"])
def test_an_update_reaches_every_replica_and_outlives_one(checkpoint, newer, solo, kind):
    with threaded_driver(checkpoint, data_parallel_size=2, tensor_parallel_size=2) as pool:
        assert [(w.replica, w.rank) for w in pool.workers] == [(0, 0), (0, 1), (1, 0), (1, 1)]
        sender = WeightSender(len(pool.workers))
        source = SOURCES[kind](newer, 2) if kind in SOURCES else sender.send(tensors_of(newer))
        assert pool.update_weights(source) == "1"
        sender.wait()
        assert_all_serve(pool, solo[newer])
        Killer(pool, 1).kill()
        eventually(lambda: pool.stats().restarts)
        assert_all_serve(pool, solo[newer])


@pytest.mark.parametrize(
    "last_call", [Maintenance.stage_tensors, Maintenance.check_staged, Maintenance.staged_bytes]
)
def test_an_update_in_which_a_replica_dies_leaves_all_on_the_old_weights(
    pool, checkpoint, newer, solo, last_call
):
    Killer(pool, 0).fatal_methods.append(last_call)
    with pytest.raises(WeightUpdateError, match="replica 0: rank 1 died"):
        pool.update_weights(tensors_of(newer))
    assert pool.weight_version == "default"
    assert_all_serve(pool, solo[checkpoint])
    pool.update_weights({NORM: tensors_of(checkpoint)[NORM]})  # Nothing else is left staged.
    assert_all_serve(pool, solo[checkpoint])


def test_an_update_that_one_replica_refuses_leaves_all_on_the_old_weights(
    pool, checkpoint, newer, solo, monkeypatch
):
    weights = executor_of(pool, 1)._workers[0]._weights

    def unreadable(checkpoint):
        raise ConfigError("this node cannot read the folder")

    monkeypatch.setattr(weights, "stage_checkpoint", unreadable)
    with pytest.raises(WeightUpdateError, match="replica 1: this node cannot read the folder"):
        pool.update_weights(newer)
    assert (pool.weight_version, pool.stats().restarts) == ("default", 0)
    assert_all_serve(pool, solo[checkpoint])


def test_a_broadcast_does_not_wait_for_a_dead_replica(pool, checkpoint, newer, solo):
    sender, updates = WeightSender(2, timeout=2), pool.engine.updates
    executor = executor_of(pool, 0)
    call = executor.call

    def die_first(method, *args):
        if method is Maintenance.stage_broadcast:
            raise WorkerError("rank 0 died")
        return call(method, *args)

    executor.call = die_first
    with pytest.raises(WeightUpdateError, match="replica 0: rank 0 died"):
        in_background(updates.apply, sender.send(tensors_of(newer)), None).result(PATIENCE)
    assert_all_serve(pool, solo[checkpoint])


def test_a_replica_that_dies_in_the_commit_is_rebuilt_with_the_new_weights(pool, newer, solo):
    Killer(pool, 0).fatal_methods.append(Maintenance.commit_staged)
    assert pool.update_weights(tensors_of(newer)) == "1"
    assert_all_serve(pool, solo[newer])
    assert by_replica(pool, "restarts") == [1, 0]


def test_a_replica_whose_backup_is_lost_takes_that_of_another_node(pool, newer, solo):
    workers = workers_of(pool, 1)
    workers.executor.workers = [replace(workers.infos[0], node="elsewhere")]
    pool.update_weights(tensors_of(newer))
    own, stage = workers.saved.backups[NORM], workers.executor.stage_backups
    workers.executor.stage_backups = lambda kept: ["lost"] if kept[0][0] is own else stage(kept)
    Killer(pool, 1).kill()
    eventually(lambda: pool.stats().restarts)
    assert_all_serve(pool, solo[newer])


def test_an_update_waits_for_a_rebuild_while_the_others_generate(pool, checkpoint, newer, solo):
    killer = Killer(pool, 0)
    killer.may_restart.clear()
    killer.kill()
    eventually(lambda: problems(pool)[0])
    update = in_background(pool.update_weights, newer)
    assert_same(unversioned(pool.generate(PROMPTS, PARAMS)), solo[checkpoint])
    pool.pause()
    pool.resume()
    assert not update.done()
    killer.may_restart.set()
    assert update.result(PATIENCE) == "1"
    assert_all_serve(pool, solo[newer])


@pytest.mark.parametrize("call", ["sleep", "wake_up"])
def test_sleep_and_waking_wait_for_a_rebuild_while_the_others_generate(
    pool, checkpoint, solo, call
):
    killer = Killer(pool, 0)
    killer.may_restart.clear()
    killer.kill()
    eventually(lambda: problems(pool)[0])
    waiting = in_background(getattr(pool, call))
    eventually(lambda: pool.engine._inbox._calls)
    assert_same(unversioned(pool.generate(PROMPTS, PARAMS)), solo[checkpoint])
    assert not waiting.done()
    killer.may_restart.set()
    waiting.result(PATIENCE)
    pool.wake_up()
    assert_all_serve(pool, solo[checkpoint])


@pytest.mark.parametrize("last_call", [Maintenance.discard_staged, Maintenance.stage_checkpoint])
def test_a_death_that_an_update_brings_to_light_stops_no_other_replica(
    pool, checkpoint, newer, solo, last_call
):
    killer = Killer(pool, 0)
    killer.may_restart.clear()
    killer.fatal_methods.append(last_call)
    update = in_background(pool.update_weights, newer)
    eventually(lambda: problems(pool)[0])
    results = in_background(pool.generate, PROMPTS, PARAMS).result(PATIENCE)
    assert_same(unversioned(results), solo[checkpoint])
    if last_call is Maintenance.stage_checkpoint:  # The refusal does not wait for the rebuild.
        assert "replica 0: rank 1 died" in str(update.exception(PATIENCE))
        update = in_background(pool.update_weights, newer)
    killer.may_restart.set()
    assert update.result(PATIENCE) == "1"
    assert_all_serve(pool, solo[newer])


@pytest.mark.parametrize("hang", ["a step", "stage_checkpoint", "commit_staged"])
def test_a_replica_that_hangs_stops_no_other_and_shows_as_held_up(
    pool, checkpoint, newer, solo, hang, monkeypatch
):
    monkeypatch.setattr("tokenshard.driver.replicas.pool.PASS_OVER_AFTER", 2)
    gate, executor = Gate(pool, 0, steps=0), executor_of(pool, 0)
    call = executor.call

    def hanging(method, *args):
        if method.__name__ == hang:
            gate.reached.set()
            assert gate.go_on.wait(PATIENCE)
        return call(method, *args)

    executor.call = hanging
    stuck = [pool.submit([5], PARAMS)] if hang == "a step" else []
    eventually(lambda: not stuck or gate.reached.is_set())
    update = in_background(pool.update_weights, newer)
    assert gate.reached.wait(PATIENCE)
    task = "a step" if stuck else "a weight update"
    eventually(lambda: f"replica 0 has been held up by {task}" in str(problems(pool)[0]))
    pool.check_health()

    results = in_background(pool.generate, PROMPTS, PARAMS).result(PATIENCE)
    is_committed = hang == "commit_staged"
    versions = {result.outputs[0].weight_versions[0].version for result in results}
    assert versions == {"1" if is_committed else "default"}
    assert_same(unversioned(results), solo[newer if is_committed else checkpoint])
    assert not update.done()
    gate.go_on.set()
    assert update.result(PATIENCE) == "1"
    assert all(handle.result(PATIENCE).outputs[0].finish_reason == "length" for handle in stuck)
    assert_all_serve(pool, solo[newer])


def test_a_replica_that_dies_on_its_way_to_sleep_is_rebuilt_asleep_before_sleep_returns(pool):
    gate, killer = Gate(pool, 0, steps=0), Killer(pool, 0)
    pool.submit([5], PARAMS)
    assert gate.reached.wait(PATIENCE)
    asleep = in_background(pool.sleep)
    eventually(lambda: sent(pool, 0, "drain"))
    killer.kill(after=1)
    gate.go_on.set()
    asleep.result(PATIENCE)
    assert (problems(pool), pool.stats().restarts) == ([None, None], 1)
    assert not executor_of(pool, 0)._workers[0]._weights.on_device


def hold_after(driver, steps, action):
    """Run a control call that finds both replicas at so many steps."""
    gates = [Gate(driver, replica, steps) for replica in range(2)]
    handles = [driver.submit(prompt, LONG) for prompt in PROMPTS]
    assert all(gate.reached.wait(PATIENCE) for gate in gates)
    call = in_background(action)
    eventually(lambda: all(sent(driver, replica, "drain") for replica in range(2)))
    for gate in gates:
        gate.go_on.set()
    call.result(PATIENCE)
    return handles


def test_open_requests_go_on_under_the_new_weights(pool, driver, newer):
    handles = hold_after(pool, 5, lambda: pool.pause("keep"))
    pool.update_weights(newer)
    pool.resume()
    for prompt, handle in zip(PROMPTS, handles, strict=True):
        [choice] = handle.result(PATIENCE).outputs
        old, new = choice.weight_versions
        assert (old.version, new.version, new.end) == ("default", "1", 60) and old.end > 5
        before = driver.generate([prompt], LONG)[0].outputs[0].token_ids[: old.end]
        trace = replace(LONG, trace_decode_token_ids=choice.token_ids)
        replayed = run(newer, [prompt], trace)[0].outputs[0].logprobs.logprobs
        assert choice.token_ids[: old.end] == before
        assert (choice.logprobs.logprobs[old.end :] == replayed[old.end :]).all()


# Other control calls


def test_a_pause_that_aborts_keeps_every_token_of_every_replica(pool):
    results = [handle.result(PATIENCE) for handle in hold_after(pool, 5, pool.pause)]
    assert [result.outputs[0].finish_reason for result in results] == ["abort"] * 2
    with pytest.raises(EngineError, match="paused"):
        pool.submit([5], PARAMS)
    tokens = [len(result.outputs[0].token_ids) for result in results]
    assert tokens == by_replica(pool, "generated_tokens") and min(tokens) > 5
    assert by_replica(pool, "kv_blocks_in_use") == [0, 0]


def test_a_pause_that_aborts_waits_for_the_tokens_of_a_slow_replica(pool, monkeypatch):
    monkeypatch.setattr("tokenshard.driver.replicas.pool.ABORT_WAIT", 0)
    gate, handle = Gate(pool, 0, 9), pool.submit(PROMPTS[0], LONG)
    assert gate.reached.wait(PATIENCE)
    paused = in_background(pool.pause)
    eventually(lambda: sent(pool, 0, "finish"))
    with pytest.raises(TimeoutError):
        handle.result(0.1)
    gate.go_on.set()
    paused.result(PATIENCE)
    assert len(handle.result(PATIENCE).outputs[0].token_ids) >= 9


def test_an_abort_keeps_the_tokens_that_were_not_reported_yet(pool, monkeypatch):
    monkeypatch.setattr("tokenshard.driver.replicas.pool.ABORT_WAIT", PATIENCE)
    gate, handle = Gate(pool, 0, 9), pool.submit(PROMPTS[0], LONG)
    assert gate.reached.wait(PATIENCE)
    handle.abort()
    eventually(lambda: sent(pool, 0, "finish"))
    gate.go_on.set()
    [choice] = handle.result(PATIENCE).outputs
    assert choice.finish_reason == "abort"
    assert len(choice.sampling_mask) == by_replica(pool, "generated_tokens")[0] >= 9


def test_abort_does_not_wait_for_replicas_that_hang(pool, monkeypatch):
    monkeypatch.setattr("tokenshard.driver.replicas.pool.ABORT_WAIT", 0)
    gates = [Gate(pool, replica, 3) for replica in range(2)]
    handles = [pool.submit(prompt, LONG, f"id {prompt[0]}") for prompt in PROMPTS]
    assert all(gate.reached.wait(PATIENCE) for gate in gates)
    assert pool.abort() == 2
    assert [handle.result(PATIENCE).outputs[0].finish_reason for handle in handles] == ["abort"] * 2
    again = pool.submit(PROMPTS[0], PARAMS, "id 20")  # Tokens of the first must not reach this one.
    for gate in gates:
        gate.go_on.set()
    assert_same(again.result(PATIENCE), pool.generate(PROMPTS[:1], PARAMS)[0])
    assert by_replica(pool, "running") == [0, 0]


@pytest.mark.parametrize("level", [1, 2])
def test_all_replicas_sleep_and_wake(pool, checkpoint, solo, level):
    workers = [executor_of(pool, replica)._workers[0] for replica in range(2)]
    pool.sleep(level)
    assert not any(worker._weights.on_device or worker._states.num_blocks for worker in workers)
    Killer(pool, 1).kill()
    eventually(lambda: pool.stats().restarts)
    pool.wake_up()
    assert_all_serve(pool, solo[checkpoint])


def test_if_one_replica_cannot_wake_all_stay_asleep(pool, checkpoint, solo, monkeypatch):
    first, second = (executor_of(pool, replica)._workers[0] for replica in range(2))

    def full():
        raise torch.OutOfMemoryError

    pool.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(second._weights, "unpark", full)
        with pytest.raises(EngineError, match=r"replica 1: .* no memory for the weights"):
            pool.wake_up()
    assert pool.is_sleeping and not first._weights.on_device
    pool.wake_up()
    assert_all_serve(pool, solo[checkpoint])


def test_a_long_output_arrives_in_parts_with_the_same_bits(pool, driver):
    params, sizes = replace(LONG, n=2, max_tokens=200), []
    request = pool.engine.admission.admit(PROMPTS[0], params, streamed=False)
    gate = Gate(pool, 0, 190)
    [handle] = pool.engine.submit(
        [request], {request: lambda: sizes.append(request.progress.tokens)}
    )
    eventually(lambda: request.progress.tokens >= 128)
    gate.go_on.set()
    assert_same(handle.result(PATIENCE), driver.generate(PROMPTS[:1], params)[0])
    assert len(sizes) <= 2 * 5


def test_a_request_counts_as_load_only_by_its_unfinished_choices(checkpoint, driver):
    [result] = driver.generate(PROMPTS[:1], many := replace(LONG, n=5))
    first, *others = (choice.token_ids for choice in result.outputs)
    stops = [next(token for token in tokens if token not in first) for tokens in others]
    many = replace(many, stop_token_ids=stops)  # Only the first choice runs to its end.
    with threaded_driver(checkpoint, data_parallel_size=2, max_num_seqs=2) as pool:
        gates = [Gate(pool, replica, 50) for replica in range(2)]
        handles = [pool.submit(PROMPTS[0], many) for _ in range(3)]
        eventually(lambda: sum(len(sent(pool, replica, "add")) for replica in range(2)) == 3)
        for gate in gates:
            gate.go_on.set()
        assert_same([h.result(PATIENCE) for h in handles], driver.generate(PROMPTS[:1] * 3, many))


def test_a_stream_gets_each_token_at_once(pool):
    executor, steps = executor_of(pool, 0), threading.Semaphore(0)
    collect = executor.collect
    executor.collect = lambda: steps.acquire(timeout=PATIENCE) and collect()
    stream = iter(pool.submit(PROMPTS[0], replace(PARAMS, output_kind=1)))
    for _ in range(6):
        steps.release()
        assert len(in_background(next, stream).result(PATIENCE).outputs[0].token_ids) == 1


# The fronts


def test_the_commands_use_every_replica_and_write_the_same_files(checkpoint, newer, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    planners = set()
    hook = {"on_launch": lambda plan: planners.add(threading.current_thread())}
    prompts = "--prompt=one", "--prompt=two", "--seed=1", "--max-tokens=4"

    def outputs(size):
        folder, flag = tmp_path / f"capture-{size}", f"--data-parallel-size={size}"
        replies = tmp_path / f"replies-{size}.jsonl"
        planners.clear()
        run = tokenshard("generate", checkpoint, *prompts, "--output", replies, "-dp", size, **hook)
        assert run.status == capture(checkpoint, text, folder, flag, **hook).status == 0
        report = kld(newer, "--reference", tmp_path / "capture-1", flag, **hook)
        assert len(planners) == 3 * size
        choices = [json.loads(line)["choices"] for line in replies.read_text().splitlines()]
        return choices, contents(folder), report

    assert outputs(1) == outputs(2)


def test_the_server_shows_every_replica(pool):
    with serving(pool.engine, enable_admin_routes=True) as client:
        for first in (5, 6):
            client.ok(
                GENERATE, body_for(GENERATE, max_tokens=4, ignore_eos=True) | {"token_ids": [first]}
            )
        assert [client.metric("vllm:generation_tokens_total", engine=i) for i in "01"] == [4, 4]
        assert client.get("/get_world_size").json() == {"world_size": 2}

        killer = Killer(pool, 1)
        killer.may_restart.clear()
        killer.kill()
        eventually(lambda: client.metric("tokenshard:replica_up", engine="1") == 0)
        info = client.get("/info").json()
        assert [worker["replica"] for worker in info["workers"]] == [0, 1]
        assert [bool(replica["problem"]) for replica in info["replicas"]] == [False, True]
        assert client.get("/health").status_code == 200
        killer.may_restart.set()


def test_the_server_has_only_its_streams_reported_at_every_step(pool):
    with serving(pool.engine) as client:
        for stream in False, True:
            body = {"token_ids": PROMPTS[0], "stream": stream, "sampling_params": {"max_tokens": 3}}
            client.post(GENERATE, json=body).raise_for_status()
    assert [request.report_every for (request,) in sent(pool, 0, "add")] == [128, 1]


def test_replicas_close_when_no_thread_can_start_as_at_exit(checkpoint, monkeypatch):
    pool = threaded_driver(checkpoint, data_parallel_size=2)
    executors = [executor_of(pool, replica) for replica in range(2)]
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    pool.close()
    assert [executor._workers for executor in executors] == [[], []]


def test_llm_takes_the_setting_and_a_profile_has_every_replica(checkpoint, tmp_path):
    with ranks_on_threads():
        llm = LLM(checkpoint, data_parallel_size=2, profile=str(tmp_path / "trace.json"))
    with llm.driver:
        llm.generate(["one", "two"], PARAMS, use_tqdm=False)
    events = json.loads((tmp_path / "trace.json").read_text())
    for name in "plan", "forward":
        assert {event["pid"] for event in events if event["name"] == name} == {0, 1}


def test_too_many_replicas_are_refused_before_any_starts(checkpoint, monkeypatch):
    monkeypatch.setattr("tokenshard.driver.engine.open_host", lambda *_: pytest.fail("started"))
    with pytest.raises(ConfigError, match=r"data_parallel_size=257.*256"):
        Driver(EngineConfig(checkpoint, data_parallel_size=257))


def test_replicas_need_ray_and_one_kind_of_device(checkpoint, monkeypatch):
    with pytest.raises(ConfigError, match="data_parallel_size needs executor ray"):
        Driver(EngineConfig(checkpoint, data_parallel_size=2, executor="inline"))

    def info(replica, **fields):
        return WorkerInfo(replica=replica, **fields | {"platform": f"sm_{80 + replica}"})

    monkeypatch.setattr("tests.ranks.WorkerInfo", info)
    with pytest.raises(ConfigError, match="exact numerics need one kind of device"):
        threaded_driver(checkpoint, data_parallel_size=2)
