"""The server that verl calls, without verl or Ray. tests/integration/test_verl.py has both."""

import asyncio
import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests import adapters
from tests.checkpoints import oracle, tiny_checkpoint
from tests.ranks import ranks_on_threads
from tokenshard import ConfigError, InvalidRequestError, WeightUpdateError
from tokenshard.training.verl.server import RolloutServer
from tokenshard.training.verl.settings import check_logprobs
from tokenshard.training.verl.updates import StreamSender

PROMPT = [5, 17, 3, 9]
PARAMS = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "logprobs": True}


def rollout_config(**changes):
    off = "quantization max_model_len mtp qat"
    ones = "data_parallel_size pipeline_model_parallel_size expert_parallel_size temperature top_p"
    settings = {
        **dict.fromkeys(off.split()),
        **dict.fromkeys([*ones.split(), "tensor_model_parallel_size", "repetition_penalty"], 1),
        **dict.fromkeys(["enable_prefix_caching", "free_cache_engine", "ignore_eos"], True),
        **dict.fromkeys(["enforce_eager", "enable_rollout_routing_replay"], False),
        "load_format": "dummy",
        "dtype": "float32",
        "gpu_memory_utilization": 0.5,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 64,
        "calculate_log_probs": True,
        "logprobs_mode": "processed_logprobs",
        "top_k": -1,
        "seed": 42,
        "full_determinism": False,
        "prompt_length": 8,
        "response_length": 6,
        "engine_kwargs": {"tokenshard": {"num_kv_blocks": 64}},
    }
    return SimpleNamespace(**settings | changes)


def model_config(path, lora_rank=0):
    paths = {"local_path": str(path), "local_tokenizer_path": None}
    return SimpleNamespace(**paths, trust_remote_code=False, lora={}, lora_rank=lora_rank)


@contextlib.asynccontextmanager
async def serving(path, mode="hybrid", lora_rank=0, **changes):
    server = RolloutServer(rollout_config(**changes), model_config(path, lora_rank), mode, 0)
    with ranks_on_threads(lambda plan: None):
        await server.start(None)
    with server.driver:
        yield server


async def send(server, weights, step, lora_config=None):
    """In many buckets, through what stands for Ray's handle."""
    calls = "begin_update", "stage_update", "finish_update"
    handle = SimpleNamespace(**{c: SimpleNamespace(remote=getattr(server, c)) for c in calls})
    sender = StreamSender(handle, len(await server.rank_hosts()), "127.0.0.1", 100_000)
    await sender.send(weights, step, lora_config)


async def reusing_memory(policy):
    for name, tensor in policy.state_dict().items():
        yield name, (copy := tensor.clone())
        copy.fill_(torch.nan)


def assert_drawn_from(policy, reply, step):
    tokens = reply["token_ids"]
    with torch.no_grad():
        logits = policy(torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 :]
    expected = logits.log_softmax(1)[range(len(tokens)), tokens]
    np.testing.assert_allclose(reply["log_probs"], expected, atol=1e-4)
    assert (len(tokens), reply["extra_fields"]["global_steps"]) == (6, step)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("verl"), vocab_size=280)


def test_each_step_sleeps_and_a_request_waits_for_its_weights(folder):
    async def train():
        policy = oracle(folder)
        async with serving(folder, tensor_model_parallel_size=2) as server:
            for step in range(2):
                policy.model.norm.weight.data.mul_(1.5)
                await server.sleep()
                waiting = asyncio.create_task(server.complete("a", PROMPT, PARAMS, image_data=None))
                await server.wake_up(["weights"])
                await send(server, reusing_memory(policy), step)
                await server.wake_up(["kv_cache"])
                assert_drawn_from(policy, await waiting, step)
            with pytest.raises(WeightUpdateError, match="no tensor 'other'"):
                await send(server, [("other", torch.ones(1))], 2)
            assert_drawn_from(policy, await server.complete("b", PROMPT, PARAMS), 1)
            with pytest.raises(InvalidRequestError, match="has image_data"):
                await server.complete("c", PROMPT, PARAMS, image_data=["a picture"])

    asyncio.run(train())


def test_an_adapter_follows_its_base_and_both_outlast_sleep(folder):
    async def train():
        async with serving(folder, lora_rank=4) as server:
            await send(server, oracle(folder).state_dict().items(), 0)
            for step in range(2):
                tensors, config = adapters.tensors_of(policy := adapters.peft_model(folder, step))
                await server.sleep()
                await server.wake_up(["weights"])
                await send(server, tensors.items(), step, config.to_dict())
                await server.wake_up(["kv_cache"])
                assert_drawn_from(policy, await server.complete("a", PROMPT, PARAMS), step)

    asyncio.run(train())


def test_partial_rollouts_span_an_update_on_separate_gpus(folder):
    async def train():
        policy = oracle(folder)
        async with serving(folder, "standalone") as server:
            long = PARAMS | {"max_tokens": 500}
            cut = asyncio.create_task(server.complete("a", PROMPT, long))
            while not server.driver.stats().running:
                await asyncio.sleep(0)
            await server.abort_all_requests()
            held = asyncio.create_task(server.complete("b", PROMPT, PARAMS))
            reply = await cut
            assert reply["stop_reason"] == "aborted"
            assert len(reply["log_probs"] or []) == len(reply["token_ids"]) < 500
            policy.model.norm.weight.data.mul_(2)
            await server.release_kv_cache()
            await send(server, reusing_memory(policy), 7)
            await server.resume_kv_cache()
            await server.resume_generation()
            assert_drawn_from(policy, await held, 7)

            await server.abort_all_requests(reject_request=True)
            reply = await server.complete("c", PROMPT, PARAMS)
            assert (reply["token_ids"], reply["stop_reason"]) == ([], "aborted")

    asyncio.run(train())


def test_a_teacher_keeps_its_checkpoint_and_scores_each_next_token(folder):
    async def score():
        async with serving(folder, "colocated") as server:
            await server.sleep()
            await server.wake_up()
            asked = [{"max_tokens": 1, "prompt_logprobs": count} for count in (0, 3)]
            return [(await server.complete("a", PROMPT, p))["extra_fields"] for p in asked]

    own, best = asyncio.run(score())
    logprobs = oracle(folder)(torch.tensor([PROMPT[:-1]])).logits[0].detach().log_softmax(1)
    assert own["prompt_ids"] == [[17], [3], [9], [0]]
    assert best["prompt_ids"] == [*logprobs.topk(3).indices.tolist(), [0, 0, 0]]
    for scores in own, best:
        expected = logprobs.gather(1, torch.tensor(scores["prompt_ids"][:-1]))
        np.testing.assert_allclose(scores["prompt_logprobs"][:-1], expected, atol=1e-4)
        assert not any(scores["prompt_logprobs"][-1])


def test_experts_are_reported_and_deterministic_samples_differ_though_their_ids_repeat(tiny_models):
    async def generate(names):
        changes = {"enable_rollout_routing_replay": True, "full_determinism": True}
        async with serving(tiny_models("qwen3_moe").folder, "standalone", **changes) as server:
            return [await server.complete(name, PROMPT, PARAMS) for name in names]

    first, second, other = asyncio.run(generate("aab"))
    drawn = [reply["token_ids"] for reply in (other, first, second)]
    assert len(set(map(tuple, drawn))) == 3
    assert [reply["token_ids"] for reply in asyncio.run(generate("baa"))] == drawn
    experts = first["routed_experts"]
    assert (experts.dtype, experts.ndim, len(experts)) == (np.int16, 3, len(PROMPT) + 6 - 1)


@pytest.mark.parametrize(
    ("refused", "remedy", "cause"),
    [
        ({"top_p": 0.9}, {"logprobs_mode": "raw_logprobs"}, "takes no masks"),
        ({"top_k": 50}, {"calculate_log_probs": False}, "takes no masks"),
        ({"logprobs_mode": None, "temperature": 0.7}, {"temperature": 1.0}, "divides logits"),
    ],
)
def test_logprobs_that_the_trainer_would_not_match_are_refused(refused, remedy, cause):
    with pytest.raises(ConfigError, match=cause):
        check_logprobs(rollout_config(**refused))
    check_logprobs(rollout_config(**refused | remedy))


def test_settings_that_cannot_be_honoured_are_refused():
    with pytest.raises(ConfigError, match="expert_parallel_size must be 1"):
        RolloutServer(rollout_config(expert_parallel_size=2), model_config("m"), "hybrid", 0)
    with pytest.raises(ConfigError, match=r"lora\.merge=True"):
        RolloutServer(rollout_config(), model_config("m", lora_rank=4), "standalone", 0)
