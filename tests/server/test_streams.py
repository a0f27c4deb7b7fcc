"""A stream, joined, is the whole reply."""

import pytest

from tests.server.harness import CHAT, COMPLETIONS, GENERATE, body_for, joined

ROUTES = GENERATE, COMPLETIONS, CHAT
OUTPUTS = {
    "prompt_logprobs": 2,
    "return_sampling_mask": True,
    "return_prompt_logits": True,
    "return_sample_logits": True,
}
EXTRAS = {
    GENERATE: {"return_token_ids": True},
    COMPLETIONS: {"return_token_ids": True, "return_weight_versions": True, "echo": True},
    CHAT: {"return_token_ids": True, "return_weight_versions": True},
}


def scored(route, count, **params):
    scores = {"logprobs": True, "top_logprobs": count} if route == CHAT else {"logprobs": count}
    return body_for(route, request_id="a", **scores, **params) | EXTRAS[route]


def stream_in_steps(client, gate, route, body, steps):
    """The first tokens come a step at a time, and the others as fast as they will."""
    with client.events(route, body | {"stream_options": {"include_usage": True}}) as events:
        chunks = []
        for _ in range(steps):
            gate.allow()
            chunks.append(next(events))
        gate.open()
        return [*chunks, *events]


@pytest.mark.parametrize("route", ROUTES)
def test_choices_that_end_at_different_times(client, gate, route):
    stops = {"stop_token_ids": list(range(10, 30)), "stop": ["e", "zzz"], "min_tokens": 3}
    body = scored(route, 3, n=4, seed=7, max_tokens=24, top_p=0.95, **stops, **OUTPUTS)
    if route == COMPLETIONS:
        body["prompt"] = ["the café", [5, 17, 3]]
        echoed = body | {"return_token_ids": False}  # A prompt that comes as ids is not echoed.
    chunks = stream_in_steps(client, gate, route, body, 3)
    whole = client.ok(route, body)
    assert joined(chunks) == joined([whole])
    if route == COMPLETIONS:
        expected = joined([client.ok(route, echoed)])["choices"]
        assert joined(client.streamed(route, echoed))["choices"] == expected
    assert len({len(choice["token_ids"]) for choice in whole["choices"]}) > 1
    assert len(chunks) > len(whole["choices"]) + 1
    assert [len(chunk["choices"]) for chunk in chunks] == [1] * (len(chunks) - 1) + [0]
    assert all(chunk["usage"] is None for chunk in chunks[:-1])


@pytest.mark.parametrize("route", ROUTES)
def test_masked_alternatives_are_left_out_and_the_json_is_strict(client, route):
    body = scored(route, 5, top_k=1, seed=1, max_tokens=2, logprobs_mode="processed_logprobs")
    body.pop("echo", None)
    whole = joined([client.ok(route, body)])
    assert joined(client.streamed(route, body))["choices"] == whole["choices"]
    scores = whole["choices"][0]["logprobs"]
    tops = scores.get("top_logprobs") or [entry["top_logprobs"] for entry in scores["content"]]
    assert [len(top) for top in tops] == [1, 1]


def test_minus_infinity_has_a_spelling(client):
    params = {"allowed_token_ids": [9], "logprob_token_ids": [8], "max_tokens": 1}
    reply = client.ok(GENERATE, body_for(GENERATE, logprobs_mode="processed_logits", **params))
    assert reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] == -9999.0


def test_a_character_split_over_tokens_keeps_its_bytes_and_is_sent_once(client, gate):
    ids = client.ok("/tokenize", {"prompt": "🌶"})["tokens"]
    chunks = stream_in_steps(client, gate, CHAT, scored(CHAT, 0, trace_decode_token_ids=ids), 1)
    [choice] = joined(chunks)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "🌶"}
    assert [entry["bytes"] for entry in choice["logprobs"]["content"]] == [
        [b] for b in "🌶".encode()
    ]
    assert choice["logprobs"]["content"][0]["token"] == r"bytes:\xf0"


def test_continuous_usage_counts_the_tokens_sent_so_far(client):
    body = body_for(GENERATE, n=2, max_tokens=5, ignore_eos=True)
    sent = 0
    for chunk in client.streamed(
        GENERATE, body | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    ):
        sent += sum(len(choice["token_ids"]) for choice in chunk["choices"])
        assert chunk["usage"] == {
            "prompt_tokens": 3,
            "completion_tokens": sent,
            "total_tokens": 3 + sent,
        }
    assert sent == 10
