"""Control calls, requests and rank deaths in random order, from several threads at once.

Every call must return, and every token must be the one that its request draws when it runs alone
under the weights that the result names.
"""

import contextlib
import itertools
import random
import threading
import time

import pytest
from msgspec.structs import replace

from tests.checkpoints import edit_weights, tiny_checkpoint
from tests.compare import assert_same
from tests.driver.faults import PATIENCE, Killer, in_background, settle
from tests.ranks import PLAINEST, threaded_driver
from tests.updates import NORM, V_PROJ, tensors_of
from tokenshard import EngineError, InvalidRequestError, SamplingParams, WeightUpdateError
from tokenshard.api.params import RequestOutputKind
from tokenshard.training import WeightSender

MODES = "abort", "wait", "keep", "keep"
KINDS = (
    RequestOutputKind.CUMULATIVE,
    RequestOutputKind.FINAL_ONLY,
)  # The second comes in bulk.
PART = NORM, V_PROJ  # what a partial update replaces
PREFIX = list(range(20, 60))  # prompts share its start, so that a stale prefix cache would show


@pytest.fixture(scope="module")
def solo(tmp_path_factory):
    """An undisturbed engine for each (seed of most tensors, seed of those in PART)."""
    seeds = [tiny_checkpoint(tmp_path_factory.mktemp("seed"), seed=seed) for seed in (0, 1)]
    folders = {(0, 0): seeds[0], (1, 1): seeds[1]}
    for most in 0, 1:
        part = {name: tensors_of(seeds[1 - most])[name] for name in PART}
        mixed = tiny_checkpoint(tmp_path_factory.mktemp("mixed"), seed=most)
        folders[most, 1 - most] = edit_weights(mixed, lambda t, part=part: t.update(part))
    with contextlib.ExitStack() as stack:
        yield {k: stack.enter_context(threaded_driver(f, **PLAINEST)) for k, f in folders.items()}


class Scenario:
    def __init__(self, driver, solo, levels):
        self.driver, self.solo, self.levels = driver, solo, levels
        self.killers = [Killer(driver, each) for each in range(driver.config.data_parallel_size)]
        self.deaths, self.has_kept_state = 0, False
        self.requests = []
        self.weights = {"default": (0, 0)}  # by version, those that were committed
        self._versions, self._updating = itertools.count(), threading.Lock()

    def play(self, seed, moves):
        rng = random.Random(seed)
        choices = [self.submit] * 6 + [self.update, self.resume, self.wake_up] * 3
        choices += [self.pause, self.sleep, self.abort, self.reset, self.kill, self.kill]
        for _ in range(moves):
            rng.choice(choices)(rng)
            time.sleep(rng.choice([0, 0, 0.005, 0.03]))

    def submit(self, rng):
        prompt = [*PREFIX[: rng.randrange(40)], rng.randrange(2, 250)]
        params = SamplingParams(
            seed=rng.randrange(1000),
            n=rng.choice([1, 1, 2]),
            max_tokens=rng.randint(1, 24),
            ignore_eos=True,
            top_k=8,
            logprobs=2,
            prompt_logprobs=rng.choice([None, 1]),
            return_sampling_mask=True,
            output_kind=KINDS[len(prompt) % 2],
        )
        with self.refusable("is paused|is asleep"):
            self.requests.append((prompt, params, self.driver.submit(prompt, params)))

    def update(self, rng):
        seed, kind = rng.randrange(2), rng.choice(["folder", "whole", "part", "part", "broadcast"])
        folder = self.solo[seed, seed].config.model
        tensors = tensors_of(folder)
        with self._updating, self.refusable("reloaded during the update"):
            before, version = self.driver.weight_version, f"v{next(self._versions)}"
            source = {"folder": folder, "part": [(n, tensors[n]) for n in PART]}.get(kind, tensors)
            if kind == "broadcast":
                sender = WeightSender(len(self.driver.workers), timeout=30)
                source = sender.send(tensors)
            try:
                self.driver.update_weights(source, version)
            except WeightUpdateError:
                assert self.driver.weight_version == before
                raise
            self.weights[version] = self.weights[before][0] if kind == "part" else seed, seed

    def pause(self, rng):
        mode, clear_cache = rng.choice(MODES), rng.random() < 0.5
        self.has_kept_state |= mode == "keep" and not clear_cache
        with self.refusable("was cancelled|frozen"):
            self.driver.pause(mode, clear_cache)

    def sleep(self, rng):
        with self.refusable("was cancelled|frozen"):
            self.driver.sleep(rng.choice(self.levels), rng.choice(MODES))

    def resume(self, rng):
        self.driver.resume()

    def wake_up(self, rng):
        with self.refusable("failed twice"):
            self.driver.wake_up(rng.choice([None, None, ["weights"], ["kv_cache"]]))

    def abort(self, rng):
        self.driver.abort([handle for *_, handle in self.requests if rng.random() < 0.2])

    def reset(self, rng):
        self.driver.reset_prefix_cache()

    def kill(self, rng):
        self.deaths += 1
        rng.choice(self.killers).kill(after=rng.choice([0, 1, 2, 3, 5, 8]))

    @contextlib.contextmanager
    def refusable(self, causes):
        try:
            yield
        except (EngineError, InvalidRequestError, WeightUpdateError) as error:
            assert type(error) in (EngineError, InvalidRequestError, WeightUpdateError)
            assert self.lost_to_level_2(str(error)) or any(
                cause in str(error) for cause in causes.split("|")
            ), error

    def lost_to_level_2(self, message):
        lost = "needs its weights again" in message or "needs every tensor" in message
        return lost and 2 in self.levels

    def check(self, prompt, params, result):
        for choice in result.outputs:
            if error := choice.error:
                blamed = "even when it runs alone" in error and self.deaths >= 3
                assert blamed or self.lost_to_level_2(error), error
            elif choice.finish_reason != "abort":
                assert len(choice.token_ids) == params.max_tokens
            spans = choice.weight_versions
            assert sum(span.end - span.start for span in spans) == len(choice.token_ids)
            assert self.has_kept_state or not any(span.stale for span in spans)
            for span in (span for span in spans if not span.stale):
                own = replace(params, n=1, seed=choice.seed, max_tokens=span.end - span.start)
                engine = self.solo[self.weights[span.version]]
                [alone] = engine.generate(prompt + choice.token_ids[: span.start], own)
                [expected], rows = alone.outputs, slice(span.start, span.end)
                assert choice.token_ids[rows] == expected.token_ids
                assert choice.sampling_mask.tolist()[rows] == expected.sampling_mask.tolist()
                assert_same(choice.sampling_logprobs[rows], expected.sampling_logprobs)
                assert_same(choice.logprobs.top_logprobs[rows], expected.logprobs.top_logprobs)
                if choice.index == span.start == 0:
                    assert_same(result.prompt_logprobs, alone.prompt_logprobs)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
)
def test_every_call_returns_and_every_request_keeps_its_bits(solo, seed):
    rng = random.Random(seed)
    settings = {
        "tensor_parallel_size": 1 + seed % 2,
        "data_parallel_size": 1 + seed // 2 % 2,
        "async_scheduling": rng.random() < 0.8,
        "num_speculative_tokens": rng.choice([0, 2]),
        "max_num_batched_tokens": rng.choice([16, 64]),
        "max_num_seqs": rng.choice([3, 16]),
        "num_kv_blocks": rng.choice([8, 64]),
        "max_restarts": 1000,
    }
    with threaded_driver(solo[0, 0].config.model, **settings) as driver:
        scenario = Scenario(driver, solo, levels=(0, 1, 1, 2) if seed % 3 == 2 else (0, 1, 1))
        players = [in_background(scenario.play, rng.random(), 40) for _ in range(3)]
        for player in players:
            player.result(PATIENCE)

        for killer in scenario.killers:
            killer.disarm()
        driver.wake_up()
        if 2 in scenario.levels:
            scenario.weights[driver.update_weights(solo[1, 1].config.model, "last")] = 1, 1
        driver.resume()
        scenario.submit(rng)
        results = [(*request, handle.result(PATIENCE)) for *request, handle in scenario.requests]
        driver.check_health()
        settle(driver)
        stats = driver.stats()

    assert (stats.running, stats.waiting, stats.kv_blocks_in_use) == (0, 0, 0)
    assert results[-1][-1].outputs[0].finish_reason == "length"
    assert stats.restarts and len(scenario.weights) > 1
    for result in results:
        scenario.check(*result)
