import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from msgspec.structs import replace

from tests.compare import assert_same
from tests.ranks import threaded_driver
from tokenshard import (
    EngineError,
    InvalidRequestError,
    RequestOutput,
    RequestOutputKind,
    SamplingParams,
    decode,
    encode,
)
from tokenshard.driver.requests import reader
from tokenshard.driver.requests.logs import RowLog
from tokenshard.text.tokenizer import Detokenizer

PARAMS = SamplingParams(
    seed=2,
    n=2,
    max_tokens=6,
    ignore_eos=True,
    logprobs=2,
    prompt_logprobs=1,
    return_sampling_mask=True,
    return_prompt_logits=True,
    return_sample_logits=True,
)
ENDLESS = SamplingParams(seed=1, max_tokens=400, ignore_eos=True, logprobs=1)


@pytest.fixture
def stepped(checkpoint):
    """A driver that takes a step each time it is allowed one."""
    permits = threading.Semaphore(0)
    with threaded_driver(checkpoint, lambda _: permits.acquire(), async_scheduling=False) as driver:
        yield driver, permits.release
        permits.release(1000)


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE])
def test_a_stream_yields_each_step(stepped, driver, kind):
    slow, allow = stepped
    items = []
    allow()
    for item in slow.submit("a prompt", replace(PARAMS, output_kind=kind)):
        items.append(item)
        allow()
    delta = kind is RequestOutputKind.DELTA
    for step, item in enumerate(items, 1):
        for choice in item.outputs:
            parts = choice.token_ids, choice.logprobs, choice.sampling_mask, choice.sample_logits
            assert [len(part) for part in parts] == [1 if delta else step] * 4
        prompt_parts = item.prompt_token_ids, item.prompt_logprobs, item.prompt_logits
        assert [part is None for part in prompt_parts] == [delta and step > 1] * 3
        assert item.finished == (step == 6)
    whole = RequestOutput.join(items) if delta else items[-1]
    assert_same(whole, driver.generate("a prompt", PARAMS)[0])


def test_a_cumulative_stream_does_not_copy_its_rows_again(stepped):
    driver, allow = stepped
    items = []
    allow()
    for item in driver.submit("a prompt", replace(PARAMS, n=1, max_tokens=33)):
        items.append(item)
        allow()
    *logits, final = (item.outputs[0].sample_logits for item in items)
    assert len({id(rows.base) for rows in logits}) == 6  # the buffer doubles up to 32 rows
    assert all((rows == final[: len(rows)]).all() and not rows.flags.writeable for rows in logits)
    assert final.flags.writeable and items[0].prompt_logits is items[-2].prompt_logits


def test_a_reader_copies_and_decodes_without_the_requests_lock(driver, monkeypatch):
    handle, locked = driver.submit("a prompt", PARAMS), []

    def noting(method):
        return lambda *args: locked.append(handle._request.lock.locked()) or method(*args)

    handle.result()
    monkeypatch.setattr(RowLog, "columns", noting(RowLog.columns))
    monkeypatch.setattr(Detokenizer, "add", noting(Detokenizer.add))
    handle.result()
    assert locked == [False] * (3 + 2 * 6)


def test_a_delta_visits_only_the_choices_that_have_changed(stepped, monkeypatch):
    driver, allow = stepped
    params = SamplingParams(n=600, max_tokens=1, output_kind=RequestOutputKind.DELTA)
    handle, visits, of = driver.submit("a", params), [], reader._Position.of
    monkeypatch.setattr(reader._Position, "of", lambda c: visits.append(c.index) or of(c))
    allow()
    items = [allow() or item for item in handle]
    assert len(items) > 2 and sorted(visits) == list(range(600))


def test_a_reader_that_falls_behind_gets_one_larger_delta(driver):
    handle = driver.submit("a prompt", replace(PARAMS, output_kind=RequestOutputKind.DELTA))
    whole = handle.result()
    assert list(handle) == [whole]


def test_asyncio_streams_and_awaits(driver):
    async def stream(kind):
        return [item async for item in driver.stream("a prompt", replace(PARAMS, output_kind=kind))]

    async def main():
        return await asyncio.gather(
            driver.submit("a prompt", PARAMS), *map(stream, RequestOutputKind)
        )

    whole, cumulative, deltas, final = asyncio.run(main())
    assert_same([cumulative[-1], RequestOutput.join(deltas), *final], [whole] * 3)


def test_a_step_calls_an_event_loop_once_for_all_its_streams(stepped):
    slow, allow = stepped
    slow.pause("keep")
    handles = [slow.submit([5 + i], ENDLESS) for i in range(6)]

    async def first_items():
        loop = asyncio.get_running_loop()
        with mock.patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as f:
            reads = [asyncio.ensure_future(anext(aiter(handle))) for handle in handles]
            await asyncio.sleep(0)
            slow.resume()
            allow()
            return await asyncio.gather(*reads), f.call_count

    items, calls = asyncio.run(first_items())
    assert ([len(item.outputs[0].token_ids) for item in items], calls) == ([1] * 6, 1)


def test_a_reader_whose_loop_has_closed_or_whose_time_ran_out_harms_nobody(stepped):
    slow, allow = stepped
    handle = slow.submit([5], PARAMS)
    with pytest.raises(TimeoutError, match="has not ended after"):
        handle.result(0.01)
    loop = asyncio.new_event_loop()
    abandoned = asyncio.ensure_future(handle, loop=loop)
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    allow(10)
    assert handle.result().finished and not abandoned.done()


def test_cancelling_an_asyncio_stream_aborts_its_request(stepped):
    driver, allow = stepped

    async def main():
        stream = driver.stream("a", ENDLESS, request_id="mine")
        allow()
        await anext(stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)

    asyncio.run(main())
    allow(1000)
    driver.generate("b", {"max_tokens": 1})
    assert driver.stats().generated_tokens <= 3


def test_abort_returns_what_was_generated(stepped, driver):
    slow, allow = stepped
    handle = slow.submit("a", ENDLESS, request_id="mine")
    with pytest.raises(InvalidRequestError, match="'mine' is already in use"):
        slow.submit("b", request_id="mine")
    allow(3)
    next(itertools.dropwhile(lambda item: len(item.outputs[0].token_ids) < 3, handle))
    assert (slow.abort("mine"), slow.abort("other")) == (1, 0)
    allow()
    choice = handle.result().outputs[0]
    whole = driver.generate("a", replace(ENDLESS, max_tokens=len(choice.token_ids)))[0].outputs[0]
    assert choice.finish_reason == "abort"
    assert_same(choice.logprobs, whole.logprobs)
    assert slow.stats().kv_blocks_in_use == 0


def test_threads_share_a_driver(driver):
    prompts = [f"prompt {number}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: driver.generate(prompt, PARAMS)[0], prompts))
    assert_same(results, driver.generate(prompts, PARAMS))


def test_closing_ends_open_requests_and_refuses_new_ones(checkpoint):
    with threaded_driver(checkpoint, max_num_seqs=1) as driver:
        handle = driver.submit("a", replace(ENDLESS, n=500))
    assert handle.result().outputs[-1].finish_reason == "abort"
    with pytest.raises(EngineError, match="closed"):
        driver.generate("a")


def test_a_result_encodes_with_raw_arrays_and_compares_by_bits(driver):
    (result,) = driver.generate("a prompt", PARAMS)
    data = encode(result)
    assert result.prompt_logits.tobytes() in data
    copy = decode(data, RequestOutput)
    assert_same(copy, result)
    assert copy == result
    copy.outputs[0].sample_logits[0, 0] += 1
    assert copy != result
