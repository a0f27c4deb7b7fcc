"""Fields and shapes of vLLM's routes, on which its clients rely."""

import numpy as np
import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    body_for,
    joined,
    load_npy,
    serving,
)


def test_a_chat_lists_the_sampled_token_once_before_the_ids_that_it_names(client):
    options = {"logprobs": True, "logprob_token_ids": [8, 9], "return_tokens_as_token_ids": True}
    reply = client.ok(CHAT, body_for(CHAT, trace_decode_token_ids=[7, 9], **options))
    entries = reply["choices"][0]["logprobs"]["content"]
    listed = [[top["token"][9:] for top in entry["top_logprobs"]] for entry in entries]
    assert listed == [["7", "8", "9"], ["9", "8"]]
    assert all(entry["top_logprobs"][0]["logprob"] == entry["logprob"] for entry in entries)


def test_generate_lists_the_token_itself_for_logprobs_0(client):
    reply = client.ok(GENERATE, body_for(GENERATE, logprobs=0, max_tokens=1))
    [entry] = reply["choices"][0]["logprobs"]["content"]
    assert entry.pop("top_logprobs") == [entry]


def test_ragged_ids_to_score_are_padded(client):
    def scores(rows):
        body = body_for(GENERATE, prompt_logprob_token_ids=rows, max_tokens=1)
        return load_npy(client.ok(GENERATE, body)["prompt_token_id_logprobs"])

    np.testing.assert_equal(scores([[4], [5, 6, 7]]), scores([[4, -1, -1], [5, 6, 7]]))
    np.testing.assert_equal(scores([[], [5]]), scores([[-1], [5]]))


def test_a_prompt_that_comes_back_as_ids_is_not_echoed_and_keeps_its_scores(client):
    body = body_for(COMPLETIONS, seed=1, logprobs=0, max_tokens=2, return_token_ids=True)
    [plain] = client.ok(COMPLETIONS, body | {"prompt_logprobs": 0})["choices"]
    assert client.ok(COMPLETIONS, body | {"echo": True})["choices"] == [plain]


def test_continuous_usage_needs_include_usage(client):
    body = body_for(CHAT, max_tokens=2) | {"stream_options": {"continuous_usage_stats": True}}
    assert all(chunk["usage"] is None for chunk in client.streamed(CHAT, body))


def test_a_chat_echoes_the_message_that_it_continues(client):
    def content(messages, **fields):
        body = {"messages": messages, "seed": 1, "max_tokens": 3, "store": True} | fields
        whole = joined([client.ok(CHAT, body)])["choices"]
        assert joined(client.streamed(CHAT, body))["choices"] == whole
        return whole[0]["message"]["content"]

    begun = [*MESSAGES, {"role": "assistant", "content": [{"type": "text", "text": "It is"}]}]
    continued = content(begun, continue_final_message=True)
    assert content(begun, continue_final_message=True, echo=True) == "It is" + continued
    assert content(MESSAGES, echo=True) == content(MESSAGES)


@pytest.mark.parametrize(("side", "kept"), [(None, [17, 3]), ("left", [17, 3]), ("right", [5, 17])])
def test_truncation_side(client, side, kept):
    body = body_for(COMPLETIONS, truncate_prompt_tokens=2, truncation_side=side, max_tokens=1)
    reply = client.ok(COMPLETIONS, body | {"return_token_ids": True})
    assert reply["choices"][0]["prompt_token_ids"] == kept


def test_priority_stands_where_vllm_has_it(client):
    rendered = client.ok(f"{CHAT}/render", body_for(CHAT, priority=-2, max_tokens=1))
    assert rendered["sampling_params"]["priority"] == -2
    client.ok(GENERATE, rendered | {"priority": -2})
    assert client.refused(GENERATE, rendered | {"priority": 3})["param"] == "priority"


def test_tokenizer_info_needs_its_flag_and_shows_no_path(client, engine, checkpoint):
    assert "--enable-tokenizer-info-endpoint" in client.get("/tokenizer_info").text
    with serving(engine, enable_tokenizer_info_endpoint=True) as other:
        response = other.get("/tokenizer_info")
    info = response.json()
    assert (info["bos_token"], info["eos_token"]) == ("<s>", "</s>")
    assert "add_generation_prompt" in info["chat_template"] and info["tokenizer_class"]
    assert checkpoint not in response.text
