"""Adapters through the server, `WeightSender`, `LLM` and the commands."""

import json

import pytest

from tests.adapters import peft_model, saved, tensors_of
from tests.capture.commands import TEXT, capture, kld, tokenshard
from tests.cli.commands import parsed
from tests.compare import assert_same
from tests.lora.test_life import PARAMS, PROMPT, SETTINGS, prompt, scores
from tests.ranks import threaded_driver
from tests.server.harness import CHAT, GENERATE, MESSAGES, serving
from tokenshard import LLM, InvalidRequestError, LoRARequest, WeightUpdateError
from tokenshard.training import WeightSender

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def folders(policies, tmp_path_factory):
    return [saved(policy, tmp_path_factory.mktemp("adapter")) for policy in policies]


@pytest.fixture(scope="module")
def served(checkpoint, folders):
    modules = [
        f"a={folders[0]}",
        json.dumps({"name": "b", "path": folders[1], "base_model_name": "B"}),
    ]
    with threaded_driver(checkpoint, **SETTINGS, lora_modules=modules, max_loras=2) as driver:
        yield driver


@pytest.fixture(scope="module")
def client(served):
    with serving(served.engine, enable_admin_routes=True) as client:
        yield client


def greedy(driver, lora, **fields):
    (result,) = driver.generate((fields or prompt(lora)) | {"lora": lora}, GREEDY)
    return result.outputs[0]


def generated(client, model):
    body = {"model": model, "token_ids": PROMPT, "sampling_params": GREEDY}
    return client.ok(GENERATE, body)["choices"][0]["token_ids"]


def test_model_names_an_adapter_in_every_generating_route(client, served, checkpoint):
    answers = {name: greedy(served, name).token_ids for name in ("a", "b", None)}
    assert len(set(map(tuple, answers.values()))) == 3
    assert [generated(client, name) for name in ("a", "b", checkpoint)] == list(answers.values())
    asked = GREEDY | {"model": "a", "return_token_ids": True}
    completion = client.ok("/v1/completions", asked | {"prompt": PROMPT})
    assert (completion["model"], completion["choices"][0]["token_ids"]) == ("a", answers["a"])
    chat, expected = (
        client.ok(CHAT, asked | {"messages": MESSAGES}),
        greedy(served, "a", messages=MESSAGES),
    )
    assert (chat["model"], chat["choices"][0]["token_ids"]) == ("a", expected.token_ids)
    message = client.ok("/v1/messages", GREEDY | {"model": "a", "messages": MESSAGES})
    assert (message["model"], message["content"][0]["text"]) == ("a", expected.text)
    rendered = client.ok(f"{CHAT}/render", GREEDY | {"model": "a", "messages": MESSAGES})
    assert client.ok(GENERATE, rendered)["choices"][0]["token_ids"] == expected.token_ids
    assert (
        "'b'" in client.refused(CHAT, asked | {"model": "c", "messages": MESSAGES}, 404)["message"]
    )
    assert (
        client.refused(GENERATE, {"model": "a", "lora": "b", "token_ids": [1]})["param"] == "lora"
    )


def test_clients_can_discover_the_adapters(client, checkpoint, folders):
    cards = [(c["id"], c["root"], c["parent"]) for c in client.get("/v1/models").json()["data"]]
    assert cards == [
        (checkpoint, checkpoint, None),
        ("a", folders[0], checkpoint),
        ("b", folders[1], "B"),
    ]
    settings = client.get("/server_info").json()["vllm_config"]
    assert settings["lora_config"] == {"max_lora_rank": 16, "max_loras": 2}


def test_routes_load_replace_and_unload(client, served, checkpoint, folders):
    def body(index, **more):
        return {"lora_name": "new", "lora_path": folders[index]} | more

    loaded = client.post(LOAD, json=body(0))
    assert (loaded.status_code, loaded.text) == (
        200,
        "Success: LoRA adapter 'new' added successfully.",
    )
    assert "load_inplace" in client.refused(LOAD, body(1))["message"]
    assert "own name" in client.refused(LOAD, body(1, lora_name=checkpoint))["message"]
    assert generated(client, "new") == generated(client, "a")
    for route, given, like in [
        (LOAD, body(1, load_inplace=True), "b"),
        ("/load_lora_adapter", body(0), "a"),
        ("/skyrl/v1/load_lora_adapter", body(1), "b"),
    ]:
        assert client.post(route, json=given).status_code == 200
        assert generated(client, "new") == generated(client, like)
    assert client.post(UNLOAD, json={"lora_name": "new"}).status_code == 200
    client.refused(UNLOAD, {"lora_name": "new"}, 404)
    with serving(served.engine) as closed:
        assert "--enable-admin-routes" in closed.refused(LOAD, body(0))["message"]


def test_a_trainer_broadcasts_an_adapter(client, served, policies):
    sender, url = WeightSender(1, timeout=60), str(client.base_url)
    tensors, config = tensors_of(policies[0])
    sender.update_servers(url, tensors, "step 3", lora="policy", config=config)
    assert_same(scores(served, "policy"), scores(served, "a"))
    assert greedy(served, "policy").weight_versions[0].version == "step 3"
    with pytest.raises(WeightUpdateError, match="both its name as lora and PEFT's config"):
        sender.update_servers(url, tensors, lora="policy")
    with pytest.raises(WeightUpdateError, match="on their own with load_lora"):
        sender.update_servers(url, tensors)

    tensors, config = tensors_of(policies[1])
    served.load_lora("policy", sender.send(tensors), config=config)
    sender.wait()
    assert_same(scores(served, "policy"), scores(served, "b"))
    served.unload_lora("policy")


def test_llm_loads_a_lora_request_at_first_use(checkpoint, folders, served):
    def tokens(requests, prompts=1):
        results = llm.generate([PROMPT] * prompts, PARAMS, lora_request=requests, use_tqdm=False)
        return [result.outputs[0].token_ids for result in results]

    a, b, base = (scores(served, name).token_ids.tolist() for name in ("a", "b", None))
    llm = LLM(checkpoint, **SETTINGS, max_cpu_loras=4)
    with llm.driver:
        first, second = (LoRARequest("sql", number, folders[number - 1]) for number in (1, 2))
        assert tokens([first, None, second], 3) == [a, base, b]
        with pytest.raises(InvalidRequestError, match="another id, or load_inplace"):
            tokens(LoRARequest("sql", 1, folders[1]))
        with pytest.raises(InvalidRequestError, match="1 prompts but 2 lora_request"):
            tokens([first, second])
        assert tokens(LoRARequest("sql", 1, folders[1], load_inplace=True), 2) == [b, b]
        (chat,) = llm.chat(MESSAGES, PARAMS, lora_request=second, use_tqdm=False)
        assert chat.lora_request == second
        assert (
            chat.outputs[0].token_ids
            == scores(served, "b", chat.prompt_token_ids).token_ids.tolist()
        )


def test_llm_keeps_only_the_adapters_that_it_used_last(checkpoint, folders, monkeypatch):
    monkeypatch.setattr("tokenshard.compat.lora.KEPT", 2)
    llm = LLM(checkpoint, **SETTINGS)
    with llm.driver:
        for ids, kept in ([1, 2], "12"), ([1], "12"), ([3], "13"), ([2, 4, 5], "245"):
            requests = [LoRARequest("step", number, folders[0]) for number in ids]
            llm.generate([PROMPT] * len(ids), PARAMS, lora_request=requests, use_tqdm=False)
            assert set(llm.driver.loras) == {f"step:{number}" for number in kept}


def test_vllms_flags_are_taken_from_a_command_line_and_a_file(tmp_path):
    line = (
        "M --enable-lora --max-loras 4 --max-lora-rank 32 --lora-modules a=x b=y --lora-dtype auto"
    )
    options, _ = parsed("serve", *line.split(), "--lora-target-modules", "q_proj", "o_proj")
    assert options.engine["lora_modules"] == ["a=x", "b=y"]
    assert options.engine["lora_target_modules"] == ["q_proj", "o_proj"]
    (file := tmp_path / "vllm.yaml").write_text("lora-modules:\n  - {name: a, path: x}\n")
    (module,) = parsed("serve", "M", "--config", file)[0].engine["lora_modules"]
    assert json.loads(module) == {"name": "a", "path": "x"}


def test_files_of_requests_name_adapters_and_resume_only_with_the_same(
    checkpoint, folders, served, tmp_path
):
    def run(command, lines, *args):
        (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        output = tmp_path / f"{command}.jsonl"
        files = "--input", source, "--output", output, "--num-kv-blocks=64"
        made = tokenshard(command, checkpoint, *files, *args)
        return made, [json.loads(line) for line in output.read_text().splitlines()]

    a, b = (greedy(served, name).token_ids for name in "ab")
    line = {"token_ids": PROMPT, "sampling_params": GREEDY}
    lines, flags = [line | {"model": "a"}, line | {"lora": "a"}, line], ["--lora", folders[1]]
    _, replies = run("generate", lines, *flags, "--lora-modules", f"a={folders[0]}")
    assert [reply["choices"][0]["token_ids"] for reply in replies] == [a, a, b]
    resumed, _ = run("generate", lines, "--resume", *flags, "--lora-modules", f"a={folders[2]}")
    assert resumed.status and "an adapter" in " ".join(resumed.err.split())

    body = GREEDY | {"model": "a", "prompt": PROMPT, "return_token_ids": True}
    posted = [{"custom_id": "1", "url": "/v1/completions", "body": body}]
    _, (reply,) = run("run-batch", posted, "--lora-modules", f"a={folders[0]}")
    assert reply["response"]["body"]["choices"][0]["token_ids"] == a


def test_a_capture_records_its_adapter_and_kld_measures_one(checkpoint, folders, served, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT[:80], encoding="utf-8")
    out = tmp_path / "capture"
    assert capture(checkpoint, text, out, "--lora", folders[0]).status == 0
    assert json.loads((out / "capture.json").read_text())["model"]["lora"] == served.loras["a"]
    same = kld(checkpoint, "--reference", out, "--lora", folders[0], "--tensor-parallel-size=2")
    assert (same["max_kld"], same["candidate"]) == (0, f"{checkpoint} + {folders[0]}")
    assert kld(checkpoint, "--reference", out)["mean_kld"] > 1e-3
    assert "another adapter" in " ".join(capture(checkpoint, text, out).err.split())
    (lines := tmp_path / "lines.jsonl").write_text('{"prompt": "the cat sat", "lora": "a"}')
    assert "--lora gives" in " ".join(capture(checkpoint, lines, tmp_path / "lines").err.split())
    head = saved(peft_model(checkpoint, target_modules=["lm_head"]), tmp_path / "head")
    refused = capture(checkpoint, text, tmp_path / "other", "--lora", head)
    assert "adapts the head" in " ".join(refused.err.split())
