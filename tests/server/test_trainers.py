"""The calls that prime-rl's, SkyRL's and TRL's clients make, and the fields that they read."""

import base64
from pathlib import Path

import msgspec
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tokenshard
from tests.adapters import peft_model, saved
from tests.checkpoints import EOS, tiny_checkpoint
from tests.driver.faults import Stepper, eventually
from tests.mixtures import tiny_mixture
from tests.ranks import run
from tests.server.harness import (
    CHAT,
    GENERATE,
    MESSAGES,
    MSGPACK,
    body_for,
    error_of,
    serving,
    start_engine,
)
from tokenshard import GenerateReply, decode
from tokenshard.training import pad_rollouts

PROMPT = [5, 17, 3]
RENDER, SKYRL = "/v1/chat/completions/render", "/skyrl/v1/generate"


@pytest.fixture
def server(checkpoint):
    """Started with the flags that docs/trainers.md gives."""
    with (
        start_engine(checkpoint, logprobs_mode="processed_logprobs") as engine,
        serving(engine, enable_admin_routes=True, return_tokens_as_token_ids=True) as client,
    ):
        yield client


def assert_draws(choice, folder, **params):
    params |= {"logprobs": 0, "logprobs_mode": "processed_logprobs"}
    expected = run(folder, [PROMPT], params)[0].outputs[0]
    assert choice["token_ids"] == expected.token_ids
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert logprobs == expected.logprobs.logprobs.tolist()


def test_prime_rl_rolls_out_across_an_update_from_its_folder(server, tmp_path, background):
    assert server.get("/liveness").json() == {"status": "ok"}
    (card,) = server.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == ("tiny", 512)

    own = {"temperature": 0.7, "max_tokens": 5, "seed": 3}
    params = own | {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "stop_token_ids": [EOS]}
    params |= {"logprobs": 1, "skip_special_tokens": False, "routed_experts_prompt_start": 2}
    body = {"model": "tiny", "token_ids": PROMPT, "sampling_params": params, "cache_salt": "1"}
    folder = tiny_checkpoint(tmp_path, seed=1)
    for marker in "STABLE", "NCCL_READY":
        Path(folder, marker).touch()

    server.ok("/pause?mode=keep&clear_cache=false", None)
    rollout = background(server.ok, GENERATE, body, headers={"X-Session-ID": "a"})
    server.ok("/update_weights", {"weight_dir": folder})
    server.ok("/resume", None)
    (choice,) = rollout.result()["choices"]
    assert_draws(choice, folder, **own)
    names = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert names == [f"token_id:{token}" for token in choice["token_ids"]]
    assert rollout.result()["prompt_token_ids"] == PROMPT


def test_replies_mark_the_tokens_that_were_drawn_on_kept_state(checkpoint, background):
    params = {"max_tokens": 5, "ignore_eos": True}
    generate = body_for(GENERATE, **params)
    with (
        Stepper(checkpoint) as (driver, advance),
        serving(driver.engine, enable_admin_routes=True) as client,
    ):
        as_json = background(client.ok, GENERATE, generate)
        chat = background(client.ok, CHAT, body_for(CHAT, **params, return_weight_versions=True))
        packed = background(client.post, GENERATE, json=generate, headers=MSGPACK)
        eventually(lambda: driver.stats().waiting == 3)
        advance(2)
        client.ok("/pause?mode=keep&clear_cache=false", None)
        client.ok("/update_weights", {"weight_dir": checkpoint})
        client.ok("/resume", None)
        (choice,) = decode(packed.result().content, GenerateReply).choices
        found = [reply.result()["choices"][0]["weight_versions"] for reply in (as_json, chat)]
    spans = [{"version": "default", "start": 0, "end": 2}]
    spans += [{"version": "1", "start": 2, "end": 5, "stale": True}]
    assert [*found, msgspec.to_builtins(choice.weight_versions)] == [spans] * 3


def test_prime_rl_finds_the_caches_size_and_use_in_the_metrics(server):
    for _ in range(2):
        server.ok(GENERATE, {"token_ids": [5] * 40, "sampling_params": {"max_tokens": 1}})
    families = {f.name: f for f in text_string_to_metric_families(server.get("/metrics").text)}
    (sample,) = families["vllm:cache_config_info"].samples
    sizes = {"block_size": "16", "num_gpu_blocks": "512", "kv_cache_size_tokens": "8192"}
    assert sizes.items() <= sample.labels.items()
    assert server.metric("vllm:prefix_cache_queries_total") == 80
    assert server.metric("vllm:prefix_cache_hits_total") == 32


def test_skyrl_generates_sleeps_and_wakes(server, checkpoint):
    own = {"min_tokens": 1, "max_tokens": 5, "seed": 3}
    params = own | {"skip_special_tokens": True, "include_stop_str_in_output": True, "stop": None}
    params |= {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 0}
    params |= {"output_kind": 2, "prompt_logprobs": None}
    body = {"model": "tiny", "token_ids": PROMPT, "sampling_params": params, "features": None}

    assert server.request("GET", "/get_world_size", json={}).json() == {"world_size": 1}
    for sleep, wakes in {
        "level=2&tags=weights&tags=kv_cache": ["weights", "kv_cache"],
        "level=2&tags=kv_cache": ["kv_cache"],  # it keeps what the tags leave out
        "level=1&tags=weights": ["weights"],
    }.items():
        server.ok("/pause?mode=abort&clear_cache=false", None)  # It never resumes.
        server.ok(f"/sleep?{sleep}&mode=keep", None)
        for tag in wakes:
            assert server.get("/is_sleeping").json() == {"is_sleeping": True}
            server.ok(f"/wake_up?tags={tag}", None)
        assert_draws(server.ok(GENERATE, body)["choices"][0], checkpoint, **own)
    assert server.ok("/reset_prefix_cache", {"reset_running_requests": False}) == {"success": True}
    assert server.ok("/finish_session?session_id=a", None) == {"status": "ok"}


def test_a_wake_that_ends_no_sleep_leaves_a_pause(server):
    server.ok("/pause", None)
    server.ok("/wake_up", None)
    assert server.get("/is_paused").json() == {"is_paused": True}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    model = tiny_mixture(tmp_path_factory.mktemp("mixture"))
    with (
        start_engine(model, enable_return_routed_experts=True, enable_lora=True) as engine,
        serving(engine, enable_admin_routes=True, return_raw_routed_experts=True) as client,
    ):
        client.model = model
        yield client


def unpacked(array):
    assert next(iter(array)) == "data"
    return np.frombuffer(base64.b64decode(array["data"]), array["dtype"]).reshape(array["shape"])


def test_prime_rl_reads_the_routed_experts_of_an_adapter(mixture, tmp_path):
    folder = saved(peft_model(mixture.model, target_modules=["q_proj", "v_proj"]), tmp_path)
    for _ in range(2):  # Each step replaces the adapter.
        mixture.ok("/load_lora_adapter", {"lora_name": "run", "lora_path": folder})
    assert "run" in [card["id"] for card in mixture.get("/v1/models").json()["data"]]
    params = {"seed": 1, "max_tokens": 4, "routed_experts_prompt_start": 2}
    body = {"model": "run", "token_ids": PROMPT, "sampling_params": params, "priority": 3}
    reply = mixture.ok(GENERATE, body | {"return_token_ids": True})

    settings = {"enable_return_routed_experts": True, "enable_lora": True}
    prompt = {"token_ids": PROMPT, "lora": "run"}
    expected = run(mixture.model, [prompt], params, lora_modules=[f"run={folder}"], **settings)
    experts = reply["choices"][0]["routed_experts"]
    assert experts["start"] == 2
    np.testing.assert_array_equal(unpacked(experts), expected[0].outputs[0].routed_experts)
    assert pad_rollouts([reply]).routed_experts.equal(pad_rollouts(expected).routed_experts)


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("with_logprobs", [False, True])
def test_skyrl_reads_masks_and_routed_experts_as_arrays(mixture, with_logprobs, temperature):
    params = {"seed": 1, "max_tokens": 6, "top_k": 5, "top_p": 0.8, "temperature": temperature}
    body = {"token_ids": PROMPT, "sampling_params": params, "return_sample_support": True}
    body["return_sample_support_logprobs"] = with_logprobs
    (choice,) = mixture.ok(SKYRL, body)["choices"]
    asked = params | {"return_sampling_mask": True}
    (own,) = run(mixture.model, [PROMPT], asked, enable_return_routed_experts=True)[0].outputs

    np.testing.assert_array_equal(unpacked(choice["routed_experts"]), own.routed_experts)
    assert [e["logprob"] for e in choice["logprobs"]["content"]] == own.sampling_logprobs.tolist()
    support = choice["rollout_sample_support"]
    assert (support["num_rows"], support["top_k"], support["dtype"]) == (6, 5, "int32")
    sizes, ids = np.split(unpacked(support), [6])
    masks = np.split(ids, sizes.cumsum()[:-1])
    assert [sorted(mask) for mask in masks] == own.sampling_mask.tolist()
    if with_logprobs:
        logprobs = unpacked(choice["rollout_sample_support_logprobs"])
        is_drawn = ids == np.repeat(own.token_ids, sizes)
        np.testing.assert_array_equal(logprobs[is_drawn], own.sampling_logprobs)


def test_skyrls_route_refuses_what_it_cannot_give(client):
    body = {"token_ids": PROMPT, "return_sample_support_logprobs": True}
    for more in {"return_sample_support": True}, {"sampling_params": {"top_k": 4}}:
        assert client.refused(SKYRL, body | more)["param"] == "return_sample_support_logprobs"
    assert client.refused(SKYRL, body | {"return_sample_support": 2})["param"] == (
        "return_sample_support"
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"logit_bias": {"40": 5}, "top_k": 9}, {"structured_outputs": {"regex": "[a-z]+"}}],
)
def test_a_rendered_chat_draws_the_chats_tokens(client, options):
    chat = {"model": "tiny", "messages": MESSAGES, "max_tokens": 16, "seed": 1} | options
    rendered, reply = client.ok(RENDER, chat), client.ok(CHAT, chat | {"return_token_ids": True})
    assert (rendered["token_ids"], rendered["features"]) == (reply["prompt_token_ids"], None)
    (choice,) = client.ok(GENERATE, rendered)["choices"]
    assert choice["token_ids"] == reply["choices"][0]["token_ids"]


def test_rendering_fixes_no_seed_and_refuses_what_a_chat_does(client):
    assert "seed" not in client.ok(RENDER, {"messages": MESSAGES})["sampling_params"]
    assert client.refused(RENDER, {})["param"] == "messages"
    assert client.refused(RENDER, {"messages": MESSAGES, "top_p": 2})["param"] == "top_p"


def test_trl_finds_the_settings_that_it_checks(client, engine):
    versions = {"version": "0.36.0", "tokenshard_version": tokenshard.__version__}
    assert client.get("/version").json() == versions
    config = client.get("/server_info?config_format=json").json()["vllm_config"]
    model = {"dtype": "torch.float32", "logprobs_mode": "raw_logprobs", "max_model_len": 512}
    assert (model | {"return_sampling_mask": False}).items() <= config["model_config"].items()
    assert (config["lora_config"], config["parallel_config"]["data_parallel_size"]) == (None, 1)
    assert config["weight_transfer_config"] == {"backend": "tokenshard"}
    paths = client.get("/openapi.json").json()["paths"]
    assert (paths[GENERATE], paths["/pause"]) == ({"post": {}}, {"post": {}})

    with serving(engine) as closed:
        assert closed.get("/server_info").json()["vllm_config"]["weight_transfer_config"] is None
        assert "/pause" not in closed.get("/openapi.json").json()["paths"]
        assert "--enable-admin-routes" in closed.refused("/pause", None, 404)["message"]


def test_a_route_that_is_left_out_says_what_to_use(client):
    for route, body, code, advice in [
        ("/collective_rpc", {"method": "skyrl_start_weight_update"}, 404, "WeightSender"),
        ("/init_broadcaster", {"rank_offset": 0}, 404, "filesystem"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "b"}, 400, "enable_lora"),
    ]:
        assert advice in client.refused(route, body, code)["message"]
    assert "--enable" not in error_of(client.get("/pause"))["message"]
