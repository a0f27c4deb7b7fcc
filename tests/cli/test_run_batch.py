import json

from tests.capture.commands import tokenshard
from tests.server.harness import CHAT, COMPLETIONS, MESSAGES, serving


def line(custom_id, url, **body):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body, "source": 1}
    )


def test_each_line_gets_its_routes_answer_in_order(checkpoint, driver, tmp_path):
    chat = {"model": checkpoint, "messages": MESSAGES, "max_completion_tokens": 4, "logprobs": True}
    lines = [
        line("a", CHAT, **chat),
        line("b", COMPLETIONS, prompt="the", seed=3, n=2),
        "{not json",
        line("c", "/v1/embeddings", input="the"),
        line("d", CHAT, **chat | {"model": "other"}),
        line("e", COMPLETIONS, prompt="the", stream=True),
        line("f", COMPLETIONS, prompt="the", temperature=float("nan")),
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\ufeff" + "\r\n\r\n".join(lines), encoding="utf-8")
    flags = "--model", checkpoint, "--seed=1", "--max-num-seqs=1", "--num-kv-blocks=64"
    run = tokenshard("run-batch", "-i", source, "-o", output, *flags)
    assert run.status == 1 and "line 5: not valid JSON" in run.err and "7 done, 5 failed" in run.err

    assert run.err.count("the column 'source' is not used") == 1
    answers = [json.loads(text) for text in output.read_text().splitlines()]
    assert [answer["custom_id"] for answer in answers] == ["a", "b", None, *"cdef"]
    assert [a["response"]["status_code"] for a in answers] == [200, 200, 400, 400, 404, 400, 400]
    assert [answer["error"] is None for answer in answers] == [True] * 2 + [False] * 5
    choices = answers[0]["response"]["body"]["choices"]
    with serving(driver.engine) as client:
        assert client.ok(CHAT, chat | {"seed": choices[0]["seed"]})["choices"] == choices
    again = tokenshard("run-batch", "-i", source, "-o", "-", *flags).out.splitlines()[0]
    assert json.loads(again)["response"]["body"]["choices"] == choices

    run = tokenshard("run-batch", "-i", source, "-o", source, *flags)
    assert run.status == 2 and "would overwrite" in run.err


def test_a_line_may_be_a_response_or_a_message(checkpoint, tmp_path):
    lines = [
        line("a", CHAT, messages=MESSAGES, max_tokens=4, seed=3, return_token_ids=True),
        line(
            "b", "/v1/responses", input=MESSAGES, max_output_tokens=4, seed=3, return_token_ids=True
        ),
        line("c", "/v1/messages", messages=MESSAGES, max_tokens=4, seed=3, return_token_ids=True),
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    run = tokenshard("run-batch", checkpoint, "-i", source, "-o", "-", "--num-kv-blocks=64")
    chat, response, message = (json.loads(t)["response"]["body"] for t in run.out.splitlines())
    assert (response["object"], message["type"]) == ("response", "message")
    assert response["token_ids"] == message["token_ids"] == chat["choices"][0]["token_ids"]


def test_a_resume_keeps_released_answers_and_checks_what_only_the_routes_read(checkpoint, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    chat = line("b", CHAT, messages=MESSAGES, max_tokens=2)
    source.write_text("\n".join([line(7, COMPLETIONS, prompt=["the", "a"], max_tokens=2), chat]))
    command = "run-batch", checkpoint, "-i", source, "-o", output, "--num-kv-blocks=64", "--resume"
    assert tokenshard(*command).status == 0
    for flag in [
        "--override-generation-config.temperature=0.5",
        "--return-tokens-as-token-ids",
        "--no-enable-auto-tool-choice",
        "--seed=2",
    ]:
        assert "cannot resume" in tokenshard(*command, flag).err, flag
    assert tokenshard(*command, "--num-kv-blocks=2").status == 0  # Both lines have max_tokens.

    first = json.loads(output.read_text().splitlines()[0])
    assert len(first["response"]["body"]["choices"]) == 2
    del first["fingerprint"]  # Release 0.1.0 wrote none.
    output.write_text(kept := json.dumps(first, separators=(",", ":")) + "\n")
    assert "2 done, 0 failed" in tokenshard(*command).err
    assert output.read_text().startswith(kept)


def test_what_belongs_in_the_body_is_not_dropped_beside_it(checkpoint, tmp_path):
    row = {"custom_id": "a", "url": COMPLETIONS, "body": {"prompt": "the", "max_tokens": 1}}
    extras = {"temperature": 0}, {"messages": MESSAGES}, {"hint": "b"}, {"answer": "c"}
    (tmp_path / "in").write_text("\n".join(json.dumps(row | extra) for extra in extras))
    flags = "-i", tmp_path / "in", "-o", "-", "--ignore-column=hint", "--num-kv-blocks=64"
    answers = map(json.loads, tokenshard("run-batch", checkpoint, *flags).out.splitlines())
    refused = [answer["error"] and answer["error"]["param"] for answer in answers]
    assert refused == ["temperature", "messages", None, None]
