import itertools
import os
import shutil
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import Killer, eventually, freeze, freeze_after
from tests.ranks import ThreadExecutor, executor_of, run, threaded_driver, workers_of
from tests.updates import (
    NORM,
    PARAMS,
    PROMPT,
    SOURCES,
    V_PROJ,
    assert_serves,
    tensors_of,
)
from tokenshard import ConfigError, EngineError, WeightUpdateError
from tokenshard.api.errors import WorkerError
from tokenshard.collectives import broadcast
from tokenshard.protocol import weight_transfer
from tokenshard.training import WeightSender
from tokenshard.workers.maintenance import Maintenance


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("newer"), seed=1, dtype=torch.bfloat16)


@pytest.fixture
def small_buffers(monkeypatch):
    """Some tensors share a buffer, and others are too large for one."""
    monkeypatch.setattr(weight_transfer, "BUFFER_BYTES", 20_000)


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", [*SOURCES, "broadcast"])
def test_an_update_gives_the_bits_of_a_fresh_engine(checkpoint, newer, kind, size):
    sender = WeightSender(size)
    with threaded_driver(checkpoint, tensor_parallel_size=size) as driver:
        assert_serves(driver, checkpoint)  # which fills the prefix cache
        for version, folder in ("1", newer), ("2", checkpoint):
            source = (
                SOURCES[kind](folder, size) if kind in SOURCES else sender.send(tensors_of(folder))
            )
            assert driver.update_weights(source) == driver.weight_version == version
            sender.wait()
            assert_serves(driver, folder)


def test_ranks_are_called_for_each_buffer_and_not_for_each_tensor(checkpoint, newer):
    with threaded_driver(checkpoint) as driver:
        executor = executor_of(driver)
        with mock.patch.object(executor, "call", wraps=executor.call) as call:
            driver.update_weights(SOURCES["generator"](newer, 1))
        methods = [each.args[0] for each in call.call_args_list]
        assert methods.count(Maintenance.stage_tensors) == 1
        assert methods.count(Maintenance.export_staged) == 1


def test_tensors_of_mixed_dtypes_and_odd_sizes_share_a_buffer(tmp_path):
    dtypes = itertools.cycle([torch.bfloat16, torch.float32, torch.float16])
    old, new = (tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    edit_weights(new, lambda t: t.update({name: t[name].to(next(dtypes)) for name in t}))
    with threaded_driver(old, tensor_parallel_size=2) as driver:
        driver.update_weights({"v_head.bias": torch.ones(1).half()} | tensors_of(new))
        assert_serves(driver, new)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_one_tensor_can_be_updated_alone_and_at_another_width(tmp_path, size, dtype):
    with threaded_driver(
        tiny_checkpoint(tmp_path, dtype=dtype), tensor_parallel_size=size
    ) as driver:
        driver.generate([PROMPT], PARAMS)
        changed = tensors_of(tmp_path)[V_PROJ].float() / 3
        driver.update_weights([(V_PROJ, changed)])
        edit_weights(tmp_path, lambda tensors: tensors.update({V_PROJ: changed}))
        changed.zero_()  # the trainer's memory is its own again
        assert_serves(driver, str(tmp_path))


def test_a_tied_head_follows_the_embedding_under_either_name(tmp_path):
    old, new = (
        tiny_checkpoint(tmp_path / str(s), seed=s, tie_word_embeddings=True) for s in (0, 1)
    )
    tensors = tensors_of(new)
    embedding = tensors["model.embed_tokens.weight"]
    with threaded_driver(old, tensor_parallel_size=2) as driver:
        with pytest.raises(WeightUpdateError, match="two different values"):
            driver.update_weights(tensors | {"lm_head.weight": embedding + 1})
        driver.update_weights(tensors | {"lm_head.weight": embedding})
        assert_serves(driver, edit_weights(new, lambda t: t.update({"lm_head.weight": embedding})))
    with pytest.raises(ConfigError, match="but they differ"):
        threaded_driver(edit_weights(new, lambda t: t.update({"lm_head.weight": embedding + 1})))


def spoilt(tensors, value):
    """Only in the last rank's slice."""
    return tensors | {V_PROJ: tensors[V_PROJ].index_fill(0, torch.tensor([23]), value)}


def truncated(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    os.truncate(copy / "model.safetensors", 20_000)
    return copy


def without_config(folder):
    os.remove(f"{folder}/config.json")
    return folder


def interrupted(tensors):
    yield from list(tensors.items())[:5]
    raise WeightUpdateError("the trainer gave up")


BAD_UPDATES = {
    "no tensor 'model.norm.weights'; did you mean": lambda t, *_: t | {NORM + "s": t[NORM]},
    r"has shape \[72, 24\], but the model's has \[24, 72\]": lambda t, *_: (
        t | {V_PROJ: t[V_PROJ].T}
    ),
    "v_proj.weight holds NaN": lambda t, *_: spoilt(t, torch.nan),
    "v_proj.weight holds NaN, infinity": lambda t, *_: spoilt(t, -torch.inf),
    "is int64": lambda t, *_: t | {NORM: t[NORM].long()},
    "not a whole, plain tensor": lambda t, *_: t | {NORM: t[NORM].to("meta")},
    "holds no tensors": lambda *_: [],
    "expected .name, tensor. pairs": lambda t, *_: list(t.values()),
    "the trainer gave up": lambda t, *_: interrupted(t),
    "missing or damaged": lambda _, folder, tmp_path: truncated(folder, tmp_path),
    "no folder": lambda _, folder, tmp_path: tmp_path / "nowhere",
    "no tensor model.layers.1": lambda _, f, tmp_path: without_config(
        tiny_checkpoint(tmp_path, num_hidden_layers=1)
    ),
    "rope_theta gives 5.0, not 10000.0": lambda _, f, tmp_path: tiny_checkpoint(
        tmp_path, rope_theta=5.0
    ),
}


@pytest.mark.parametrize("message", BAD_UPDATES)
def test_a_bad_update_changes_nothing_and_leaves_nothing_staged(
    checkpoint, newer, tmp_path, message
):
    with threaded_driver(checkpoint, tensor_parallel_size=2) as driver:
        with pytest.raises(WeightUpdateError, match=message):
            driver.update_weights(BAD_UPDATES[message](tensors_of(newer), newer, tmp_path), "bad")
        assert (driver.weight_version, driver.stats().restarts) == ("default", 0)
        driver.update_weights({NORM: tensors_of(checkpoint)[NORM]})
        assert_serves(driver, checkpoint)


def test_nobody_waits_for_a_sender_that_has_given_up(checkpoint, newer):
    with threaded_driver(checkpoint) as driver:
        sender = WeightSender(2, timeout=3)
        offer = sender.send(tensors_of(newer))
        with pytest.raises(WeightUpdateError, match="1 of its 2 receivers came in time"):
            driver.update_weights(offer)
        with pytest.raises(WeightUpdateError, match="1 of its 2 receivers came in time"):
            sender.wait()
        with pytest.raises(WeightUpdateError, match="not offering"):
            driver.update_weights(offer)
        assert_serves(driver, checkpoint)


@pytest.mark.usefixtures("small_buffers")
def test_a_bad_or_broken_broadcast_changes_nothing(checkpoint, newer, monkeypatch):
    def dying(init, offer, pack, *rest):
        def some(shared):
            return (data for _, data in interrupted(dict(enumerate(pack(shared)))))

        send(init, offer, some, *rest)

    sender, send = WeightSender(2, timeout=20), broadcast.send
    with threaded_driver(checkpoint, tensor_parallel_size=2, step_timeout=20) as driver:
        with pytest.raises(WeightUpdateError, match="holds NaN"):
            driver.update_weights(sender.send(spoilt(tensors_of(newer), torch.nan)))
        sender.wait()
        monkeypatch.setattr(broadcast, "send", dying)
        with pytest.raises(WeightUpdateError, match="the broadcast failed") as caught:
            driver.update_weights(sender.send(tensors_of(newer)))
        assert "timed out" not in str(caught.value).lower()
        with pytest.raises(WeightUpdateError, match="gave up"):
            sender.wait()
        assert_serves(driver, checkpoint)
        monkeypatch.setattr(broadcast, "send", send)
        driver.update_weights(sender.send(tensors_of(newer)))
        assert_serves(driver, newer)


@pytest.mark.parametrize("size", [1, 2])
def test_a_request_in_mid_prefill_starts_over_on_the_new_weights(checkpoint, newer, size):
    params = replace(PARAMS, prompt_logprobs=1)
    settings = {"max_num_batched_tokens": 16, "tensor_parallel_size": size}
    driver, handle = freeze_after(2, checkpoint, PROMPT, params, **settings)
    with driver:
        driver.update_weights(newer, "default")
        driver.resume()
        assert_same([handle.result()], run(newer, [PROMPT], params))


def test_a_kept_request_goes_on_under_the_new_weights_and_reports_both_spans(checkpoint, newer):
    driver, handle = freeze_after(2, checkpoint, PROMPT, PARAMS)
    with driver:
        driver.update_weights(newer, version="step 7")
        driver.resume()
        choice = handle.result().outputs[0]
    spans = [(span.version, span.start, span.end) for span in choice.weight_versions]
    assert spans == [("default", 0, 2), ("step 7", 2, 6)]
    before = run(checkpoint, [PROMPT], replace(PARAMS, max_tokens=2))[0].outputs[0]
    after = run(newer, [PROMPT + before.token_ids], replace(PARAMS, max_tokens=4))[0].outputs[0]
    assert choice.token_ids == before.token_ids + after.token_ids
    assert_same(choice.logprobs.logprobs[2:], after.logprobs.logprobs)


@pytest.fixture
def fragile(checkpoint, tmp_path):
    """A driver on a copy of the checkpoint, and a way to fail its next step."""
    failures = []

    def on_launch(plan):
        if failures:
            raise failures.pop()

    start = shutil.copytree(checkpoint, tmp_path / "start")
    with threaded_driver(str(start), on_launch, tensor_parallel_size=2) as driver:
        yield driver, lambda: failures.append(WorkerError("rank 1 died"))


def assert_needs_weights(driver, newer):
    choice = driver.generate([PROMPT], PARAMS)[0].outputs[0]
    assert (choice.token_ids, "needs its weights again" in choice.error) == ([], True)
    for call in driver.check_health, lambda: driver.submit(PROMPT):
        with pytest.raises(EngineError, match="needs its weights again"):
            call()
    with pytest.raises(WeightUpdateError, match="needs every tensor"):
        driver.update_weights({NORM: torch.ones(72)})
    driver.update_weights(tensors_of(newer))
    assert_serves(driver, newer)


FOLDER_CHANGES = [shutil.rmtree, lambda folder: tiny_checkpoint(folder, seed=9)]


@pytest.mark.parametrize("change", FOLDER_CHANGES)
def test_committed_weights_outlive_their_folder_through_deaths_and_sleep(
    fragile, newer, change, tmp_path
):
    driver, fail = fragile
    driver.update_weights(folder := shutil.copytree(newer, tmp_path / "step"), "new")
    change(folder)
    fail()
    assert_serves(driver, newer)
    for level in 1, 2:
        driver.sleep(level)
        driver.wake_up()
        assert_serves(driver, newer)
    fail()
    assert_serves(driver, newer)
    assert (driver.stats().restarts, driver.weight_version) == (2, "new")


def test_ranks_whose_backups_are_lost_read_the_folder_and_back_it_up_again(
    fragile, newer, tmp_path, monkeypatch
):
    driver, fail = fragile
    driver.update_weights(folder := shutil.copytree(newer, tmp_path / "step"))
    executor, lost = executor_of(driver), workers_of(driver).saved.backups[V_PROJ]
    stage = executor.stage_backups
    monkeypatch.setattr(
        executor, "stage_backups", lambda b: ["lost"] if b[0][0] is lost else stage(b)
    )
    fail()
    assert_serves(driver, newer)
    shutil.rmtree(folder)
    fail()
    assert_serves(driver, newer)


def test_a_drafter_outlives_its_folder_once_an_update_is_committed(checkpoint, newer, tmp_path):
    draft = shutil.copytree(newer, tmp_path / "draft")
    drafting = {"model": str(draft), "num_speculative_tokens": 2}
    with threaded_driver(checkpoint, tensor_parallel_size=2, speculative_config=drafting) as driver:
        driver.update_weights(tensors_of(newer))
        shutil.rmtree(draft)
        Killer(driver).kill()
        driver.generate([PROMPT], replace(PARAMS, temperature=0, max_tokens=7))
        # The drafter is the model itself, so only its own weights have every draft accepted.
        assert (driver.stats().restarts, driver.stats().acceptance_rate) == (1, 1)
        assert_serves(driver, newer)


@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}])
def test_dummy_weights_never_answer_beside_real_ones(checkpoint, newer, settings):
    tensors = tensors_of(newer)
    late = {name: tensors.pop(name) for name in (NORM, V_PROJ)}
    with threaded_driver(checkpoint, load_format="dummy", **settings) as driver:
        driver.pause("keep")
        queued = driver.submit(PROMPT, PARAMS)
        driver.update_weights(tensors)
        driver.resume()
        choice = queued.result().outputs[0]
        assert (choice.token_ids, f"{V_PROJ}, {NORM}" in choice.error) == ([], True)

        driver.update_weights({NORM: late[NORM]})
        Killer(driver).kill()
        driver.sleep(1)
        driver.wake_up()
        for call in driver.check_health, lambda: driver.submit(PROMPT):
            with pytest.raises(EngineError, match=f"dummy weights of {V_PROJ};"):
                call()
        driver.update_weights({V_PROJ: late[V_PROJ]})
        assert_serves(driver, newer)


def test_a_folder_that_changes_as_the_ranks_start_is_refused(checkpoint, tmp_path, monkeypatch):
    def start(executor):
        restart(executor)
        tiny_checkpoint(folder, seed=9)

    folder, restart = shutil.copytree(checkpoint, tmp_path / "start"), ThreadExecutor.restart
    monkeypatch.setattr(ThreadExecutor, "restart", start)
    with pytest.raises(ConfigError, match="changed while it was being read"):
        threaded_driver(str(folder))


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize("kind", ["dict", "generator", "broadcast"])
def test_rebuilt_ranks_get_weights_that_came_from_memory_and_need_no_folder(fragile, newer, kind):
    driver, fail = fragile
    source = SOURCES[kind](newer, 2) if kind in SOURCES else WeightSender(2).send(tensors_of(newer))
    driver.update_weights(source)
    shutil.rmtree(driver.config.model)
    for restarts in 1, 2:
        fail()
        assert_serves(driver, newer)
        assert driver.stats().restarts == restarts


def test_rebuilt_ranks_get_partial_updates_and_the_rest_with_no_folder(
    fragile, checkpoint, newer, tmp_path
):
    driver, fail = fragile
    new = tensors_of(newer)
    driver.update_weights({NORM: new[NORM] * 2, V_PROJ: new[V_PROJ]})
    driver.update_weights({NORM: new[NORM]})
    shutil.rmtree(driver.config.model)
    fail()
    mixed = shutil.copytree(checkpoint, tmp_path / "mixed")
    assert_serves(
        driver, edit_weights(mixed, lambda t: t.update({NORM: new[NORM], V_PROJ: new[V_PROJ]}))
    )


@pytest.mark.parametrize(
    "method",
    [Maintenance.stage_tensors, Maintenance.check_staged, Maintenance.export_staged],
    ids=lambda method: method.__name__,
)
def test_a_rank_that_dies_in_an_update_comes_back_with_the_one_before(checkpoint, newer, method):
    with threaded_driver(newer, tensor_parallel_size=2) as driver:
        killer = Killer(driver)
        killer.kill()  # which an update that comes later just waits out
        driver.update_weights(tensors_of(checkpoint), "before")
        killer.fatal_methods.append(method)
        with pytest.raises(WeightUpdateError, match=r"\(rank 1 died\); send it again"):
            driver.update_weights({name: t.float() for name, t in tensors_of(newer).items()})
        assert (driver.weight_version, driver.stats().restarts) == ("before", 2)
        assert_serves(driver, checkpoint)


@pytest.mark.parametrize("kind", ["folder", "dict"])
def test_a_rank_that_dies_in_the_commit_comes_back_with_the_new_weights(
    checkpoint, newer, kind, tmp_path
):
    folder = shutil.copytree(newer, tmp_path / "newer")
    with threaded_driver(checkpoint, tensor_parallel_size=2) as driver:
        Killer(driver).fatal_methods.append(Maintenance.commit_staged)
        assert driver.update_weights(SOURCES[kind](folder, 2)) == "1"
        shutil.rmtree(folder)
        driver.check_health()  # The workers have been rebuilt by the time that the update returns.
        assert (driver.weight_version, driver.stats().restarts) == ("1", 1)
        assert_serves(driver, newer)


def test_an_update_whose_commit_loses_the_ranks_and_the_backups_raises(checkpoint, newer):
    with threaded_driver(checkpoint, tensor_parallel_size=2) as driver:
        Killer(driver).fatal_methods.append(Maintenance.commit_staged)
        with (
            mock.patch.object(executor_of(driver), "stage_backups", return_value=["it is gone"]),
            pytest.raises(EngineError, match="no weights serve until an update has every tensor"),
        ):
            driver.update_weights(tensors_of(newer))
        driver.update_weights(tensors_of(newer))
        assert_serves(driver, newer)


def test_an_update_does_not_ask_rebuilt_ranks_to_drop_what_they_never_staged(checkpoint, newer):
    with threaded_driver(newer, tensor_parallel_size=2) as driver:
        Killer(driver).fatal_methods += [Maintenance.discard_staged] * 2
        driver.update_weights(tensors_of(checkpoint), "after")
        assert (driver.weight_version, driver.stats().restarts) == ("after", 1)
        assert_serves(driver, checkpoint)


def start_streams(driver):
    """Six streams, each of which needs three steps to compute its KV again."""
    params = replace(PARAMS, max_tokens=400)
    handles = [driver.submit([token] * 90, params) for token in range(6)]
    for handle in handles:
        next(iter(handle))
    return handles


def test_updates_that_come_back_to_back_starve_no_stream(checkpoint):
    with threaded_driver(checkpoint, max_num_batched_tokens=32) as driver:
        handles = start_streams(driver)
        for _ in range(4):
            driver.update_weights({NORM: torch.ones(72)})
        driver.abort()
        for handle in handles:
            versions = {span.version for span in handle.result().outputs[0].weight_versions}
            assert {"1", "2", "3"} <= versions


def test_streams_take_turns_when_pauses_leave_no_time_for_all(checkpoint):
    steps = itertools.count(1)

    def on_launch(plan):
        if crowded and next(steps) % 6 == 0:
            freeze(driver)

    crowded = False
    with threaded_driver(checkpoint, on_launch, max_num_batched_tokens=32) as driver:
        handles, crowded = start_streams(driver), True
        for _ in range(7):
            eventually(lambda: driver.is_paused)
            driver.update_weights({NORM: torch.ones(72)})
            driver.resume()
        driver.abort()
        assert all(len(handle.result().outputs[0].weight_versions) > 1 for handle in handles)


@pytest.mark.parametrize("change", FOLDER_CHANGES)
def test_rebuilt_ranks_never_load_a_folder_that_has_changed(fragile, newer, change):
    driver, fail = fragile
    change(driver.config.model)
    fail()
    assert_needs_weights(driver, newer)


@pytest.mark.usefixtures("small_buffers")
def test_an_update_that_spans_a_rebuild_is_refused(fragile, checkpoint, newer):
    driver, fail = fragile

    def source():
        for index, pair in enumerate(tensors_of(newer).items()):
            if index == 3:
                fail()
                driver.generate([PROMPT], PARAMS)
            yield pair

    with pytest.raises(WeightUpdateError, match="send it again"):
        driver.update_weights(source())
    assert_serves(driver, checkpoint)
