import numpy as np
import pytest

import tokenshard
from tests.compare import assert_same
from tests.server.harness import GENERATE, MSGPACK, body_for, load_npy
from tokenshard import GenerateReply, RequestOutput
from tokenshard.cli import reply_files
from tokenshard.formats import replies, reply_json

PROMPT = list(range(10, 110))  # enough for its logits to be sent in pieces
EVERYTHING = {
    "n": 2,
    "seed": 1,
    "max_tokens": 70,
    "ignore_eos": True,
    "top_p": 0.9,
    "logprobs": 40,
    "prompt_logprobs": 30,
    "prompt_logprob_start": 2,
    "prompt_logprob_token_ids": [[4, -1]] * 97,
    "return_sampling_mask": True,
    "return_prompt_logits": True,
    "return_sample_logits": True,
}


@pytest.mark.parametrize("params", [EVERYTHING, {"seed": 1, "max_tokens": 3}], ids=["all", "none"])
def test_a_reply_has_the_bytes_that_a_file_would(client, engine, params):
    request = engine.admission.admit(PROMPT, params)
    output = engine.submit([request])[0].result()
    expected = replies.reply("a", output, replies.usage_of(output), echo=True)
    body = {"request_id": "a", "token_ids": PROMPT, "return_token_ids": True}
    body["sampling_params"] = params
    line = reply_files.encode(expected, reply_json.prompt_fields(output, request.params), False)
    assert client.post(GENERATE, json=body).content + b"\n" == b"".join(line)
    raw = client.post(GENERATE, json=body, headers=MSGPACK)
    assert raw.headers["content-type"] == "application/msgpack"
    assert raw.content == tokenshard.encode(expected)
    assert raw.content == b"".join(reply_files.encode(expected, {}, True))[4:]
    assert tokenshard.decode(raw.content, GenerateReply).format_version == 2
    for version in 1, 2:
        headers = {"accept": f"application/msgpack; version={version}"}
        assert client.post(GENERATE, json=body, headers=headers).content == raw.content


def test_messagepack_frames_join_to_the_whole_reply(client, gate):
    body = {"token_ids": PROMPT, "sampling_params": EVERYTHING}
    with client.stream("POST", GENERATE, json=body | {"stream": True}, headers=MSGPACK) as response:
        gate.allow()
        pieces = response.iter_bytes()
        data = next(pieces)
        gate.open()
        data += b"".join(pieces)
    frames = []
    while data:
        end = 4 + int.from_bytes(data[:4], "big")
        frames.append(tokenshard.decode(data[4:end], GenerateReply))
        data = data[end:]
    whole = tokenshard.decode(
        client.post(GENERATE, json=body, headers=MSGPACK).content, GenerateReply
    )
    deltas = [RequestOutput(request_id="", outputs=f.choices, finished=False) for f in frames]
    assert len(frames) >= 4
    assert_same(RequestOutput.join(deltas).outputs, whole.choices)
    assert_same(frames[0].prompt_logits, whole.prompt_logits)
    assert all(frame.prompt_logits is None for frame in frames[1:])


def test_json_numbers_read_back_as_the_same_float32(client):
    params = {"seed": 2, "max_tokens": 8, "logprobs": 0, "logprobs_mode": "raw_logits"}
    reply = client.ok(GENERATE, body_for(GENERATE, **params, return_sample_logits=True))
    [choice] = reply["choices"]
    logits = load_npy(choice["sample_logits"])
    scores = np.float32([entry["logprob"] for entry in choice["logprobs"]["content"]])
    assert scores.tobytes() == logits[np.arange(8), choice["token_ids"]].tobytes()


def test_without_max_tokens_it_runs_to_the_end_of_the_context(client):
    body = {"token_ids": [7] * 480, "sampling_params": {"ignore_eos": True}}
    assert client.ok(GENERATE, body)["usage"]["total_tokens"] == 512


def test_the_header_id_wins_and_comes_back_in_the_body_only(client):
    body = body_for(GENERATE, max_tokens=1, request_id="a\r\nSet-Cookie: b\n\ndata: \0")
    assert client.ok(GENERATE, body, headers={"x-request-id": "h"})["request_id"] == "h"
    assert [e["request_id"] for e in client.streamed(GENERATE, body)] == [body["request_id"]]
    assert client.post(GENERATE, json=body).headers.keys() == {
        "date",
        "content-type",
        "content-length",
    }


def test_a_request_that_fails_while_running_says_why_in_every_form(client):
    body = body_for(GENERATE, allowed_token_ids=[66], bad_words=["aa"], max_tokens=4)
    assert client.ok("/detokenize", {"tokens": [66]}) == {"prompt": "a"}
    error = client.refused(GENERATE, body, 500)
    assert "no token to draw (at output token 1)" in error["message"]
    assert client.streamed(GENERATE, body)[-1] == {"error": error}
    frames = client.post(GENERATE, json=body | {"stream": True}, headers=MSGPACK).content
    assert error["message"].encode() in frames
