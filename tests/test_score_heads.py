"""Reward models and classifiers: decoders that end in a score head."""

import base64
import json
import random
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.adapters import saved
from tests.capture.commands import tokenshard
from tests.checkpoints import EAGER, EOS, TOKENIZER_SIZE, edit_config, edit_weights, tiny_tokenizer
from tests.cuda.fake_gpu import fake_worker
from tests.ranks import PLAINEST, ranks_on_threads
from tests.server.harness import CHAT, MESSAGES, serving
from tokenshard import LLM, ConfigError, InvalidRequestError, LoRARequest, PoolingParams

RNG = random.Random(0)
STEM = RNG.choices(range(2, TOKENIZER_SIZE), k=70)
PROMPTS = [STEM[:1], STEM[:9], STEM, STEM[:40] + STEM[:5], STEM, [*STEM[:33], EOS]]
LONGEST = 80


def with_score_head(source, folder, labels=3, **settings):
    """Writes the classifier that transformers makes of a checkpoint, and returns it."""
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(source, num_labels=labels, dtype=torch.float32, **EAGER | settings)
    with torch.no_grad():
        model.score.weight.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def expected(model, prompts=PROMPTS):
    return torch.cat([model(torch.tensor([prompt])).logits for prompt in prompts])


def start(folder, on_launch=lambda plan: None, **settings):
    threads = torch.get_num_threads()
    with ranks_on_threads(on_launch):
        llm = LLM(str(folder), **{"num_kv_blocks": 64, "max_model_len": LONGEST} | settings)
    torch.set_num_threads(threads)
    return llm


def rewards(llm, prompts=PROMPTS, **options):
    results = llm.reward(prompts, use_tqdm=False, **options)
    return torch.stack([result.outputs.data for result in results])


def rewards_with(folder, **settings):
    llm = start(folder, **settings)
    with llm.driver:
        return rewards(llm)


def assert_close(got, wanted):
    torch.testing.assert_close(torch.as_tensor(got), wanted, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("classifier")


@pytest.fixture(scope="module")
def oracle(checkpoint, folder):
    return with_score_head(checkpoint, folder, id2label=dict(enumerate(["bad", "fair", "good"])))


@pytest.fixture(scope="module")
def llm(oracle, folder):
    llm = start(folder, served_model_name="tiny", runner="pooling")
    with llm.driver:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm.driver.engine) as client:
        yield client


def with_own_score_head(tiny_model, folder):
    """The logits of a classifier that is written by hand, where transformers has no such class."""
    shutil.copytree(tiny_model.folder, folder, dirs_exist_ok=True)
    model = tiny_model.oracle()
    weight = (
        torch.randn(1, tiny_model.spec.hidden_size, generator=torch.Generator().manual_seed(0)) / 5
    )
    edit_weights(folder, lambda tensors: tensors.update({"score.weight": weight}))
    name = type(model).__name__.partition("For")[0] + "ForSequenceClassification"
    edit_config(folder, architectures=[name], id2label={"0": "reward"}, label2id={"reward": 0})
    edit_config(folder, pad_token_id=0)
    with torch.no_grad():
        runs = [model(torch.tensor([prompt]), output_hidden_states=True) for prompt in PROMPTS]
    return torch.stack([run.hidden_states[-1][0, -1] for run in runs]) @ weight.T


def test_every_family_with_a_score_head_matches_transformers(tiny_model, tmp_path):
    config = transformers.AutoConfig.from_pretrained(tiny_model.folder)
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        logits = expected(with_score_head(tiny_model.folder, tmp_path, labels=1))
    else:
        logits = with_own_score_head(tiny_model, tmp_path)
    assert_close(rewards_with(tmp_path), logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 7},
        {"tensor_parallel_size": 2, "num_kv_blocks": 6, "block_size": 16},
        {"tensor_parallel_size": 4, "max_num_batched_tokens": 33},  # more ranks than labels
        {"tensor_parallel_size": 3, "enable_batch_sharded_sampling": False},
        {"data_parallel_size": 2},
    ],
)
def test_scores_have_the_same_bits_in_any_batch_chunks_and_ranks(llm, folder, settings):
    alone = torch.cat([rewards(llm, [prompt]) for prompt in PROMPTS])
    assert torch.equal(rewards_with(folder, **settings), alone)
    assert torch.equal(rewards_with(folder, **PLAINEST), alone)


@pytest.mark.parametrize(
    ("labels", "problem_type", "activation"),
    [
        (1, None, torch.sigmoid),
        (1, "regression", torch.clone),
        (2, None, lambda logits: logits.softmax(1)),
        (2, "multi_label_classification", torch.sigmoid),
    ],
)
def test_the_problem_type_decides_the_activation(
    checkpoint, tmp_path, labels, problem_type, activation
):
    logits = expected(with_score_head(checkpoint, tmp_path, labels, problem_type=problem_type))
    llm = start(tmp_path)
    with llm.driver:
        results = llm.classify(PROMPTS, use_tqdm=False)
        assert_close([result.outputs.probs for result in results], activation(logits))
        assert results[0].outputs.num_classes == labels
        assert_close(
            rewards(llm, pooling_params=PoolingParams(use_activation=True)), activation(logits)
        )


def test_padding_at_the_end_is_not_scored_as_in_transformers(checkpoint, tmp_path, llm):
    oracle = with_score_head(checkpoint, tmp_path, pad_token_id=EOS)
    padded = rewards_with(tmp_path)
    assert_close(padded, expected(oracle))
    assert not torch.equal(padded[-1], rewards(llm)[-1])


def test_a_prompt_may_fill_the_context_and_is_cut_on_the_right(llm, oracle):
    long = (STEM * 2)[: LONGEST + 5]
    cut = {"truncate_prompt_tokens": -1}
    assert_close(rewards(llm, [long], tokenization_kwargs=cut), expected(oracle, [long[:LONGEST]]))
    cut |= {"truncation_side": "left"}
    assert_close(rewards(llm, [long], tokenization_kwargs=cut), expected(oracle, [long[-LONGEST:]]))
    with pytest.raises(InvalidRequestError, match=r"prompt 1: .* maximum context length is 80 "):
        rewards(llm, [STEM, long[: LONGEST + 1]])
    with pytest.raises(InvalidRequestError, match="max_length"):
        rewards(llm, tokenization_kwargs={"max_length": 5})


def test_the_routes_give_what_llm_does(client, llm, oracle):
    logits, tokens = rewards(llm), sum(map(len, PROMPTS))
    reply = client.ok("/classify", {"model": "tiny", "input": PROMPTS, "user": "me"})
    assert reply["data"] == [
        {
            "index": index,
            "label": oracle.config.id2label[int(row.argmax())],
            "probs": row.softmax(0).tolist(),
            "num_classes": 3,
        }
        for index, row in enumerate(logits)
    ]
    assert reply["usage"] == {
        "prompt_tokens": tokens,
        "completion_tokens": 0,
        "total_tokens": tokens,
    }
    raw = {"input": PROMPTS, "use_activation": False, "task": "classify"}
    assert [entry["data"] for entry in client.ok("/pooling", raw)["data"]] == logits.tolist()
    [entry] = client.ok("/pooling", {"input": STEM, "encoding_format": "base64"})["data"]
    assert (
        np.frombuffer(base64.b64decode(entry["data"]), "<f4").tolist() == reply["data"][2]["probs"]
    )


def test_a_batch_file_gives_what_the_routes_do(client, folder, tmp_path):
    urls, body = ["/classify", "/pooling"], {"input": PROMPTS}
    lines = (json.dumps({"custom_id": url, "url": url, "body": body}) for url in urls)
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    run = tokenshard("run-batch", folder, "-i", source, "-o", "-", "--num-kv-blocks=64", "--seed=1")
    found = [json.loads(line)["response"]["body"]["data"] for line in run.out.splitlines()]
    assert found == [client.ok(url, body)["data"] for url in urls]


def test_text_and_chats_are_scored_as_they_stand(client, llm):
    def scored(**fields):
        return [
            each["data"]
            for each in client.ok("/pooling", fields | {"use_activation": False})["data"]
        ]

    ids = tiny_tokenizer().apply_chat_template(MESSAGES)["input_ids"]
    assert scored(messages=MESSAGES) == scored(input=ids) == rewards(llm, MESSAGES).tolist()
    assert scored(messages=MESSAGES, add_generation_prompt=True) != scored(input=ids)
    assert (
        scored(input=["the", "a"])
        == rewards(llm, tiny_tokenizer()(["the", "a"]).input_ids).tolist()
    )


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": "a", "messages": MESSAGES}, "input"),
        ({"input": []}, "prompt"),
        ({"input": ["a", 5]}, "token_ids"),
        ({"input": [10**6]}, "token_ids"),
        ({"input": "a", "task": "embed"}, "task"),
        ({"input": "a", "temperature": 0}, "temperature"),
    ],
)
def test_a_bad_body_is_refused_by_name(client, body, param):
    assert client.refused("/pooling", body)["param"] == param


def test_each_kind_of_model_refuses_the_others_work(client, driver, oracle, folder):
    assert "/classify" in client.refused(CHAT, {"messages": MESSAGES})["message"]
    with serving(driver.engine) as generating:
        assert "no score head" in generating.refused("/classify", {"input": "a"})["message"]
    with pytest.raises(ConfigError, match=r"num_speculative_tokens: .* score head"):
        start(folder, num_speculative_tokens=2)


def test_a_head_with_code_or_tensors_of_its_own_is_refused(oracle, folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    edit_weights(own, lambda tensors: tensors.update({"score.bias": torch.ones(3)}))
    with pytest.raises(ConfigError, match=r"score\.bias"):
        start(own)
    edit_config(own, auto_map={"AutoModelForSequenceClassification": "mine.Gated"})
    with pytest.raises(ConfigError, match=r"mine\.Gated"):
        start(own)


def test_a_weight_update_reaches_the_head_and_an_overflow_is_an_error(oracle, folder):
    llm = start(folder, tensor_parallel_size=2)
    with llm.driver:
        llm.driver.update_weights({"score.weight": -oracle.score.weight})
        assert_close(rewards(llm), -expected(oracle))
        llm.driver.update_weights(str(folder))
        assert_close(rewards(llm), expected(oracle))
        llm.driver.update_weights({"score.weight": torch.full_like(oracle.score.weight, 3e38)})
        [overflowed] = llm.reward([STEM], use_tqdm=False)
        assert "infinity" in overflowed.error and overflowed.outputs.data.isnan().all()


def test_scoring_on_a_fake_gpu_never_waits_or_compiles_after_start_up(checkpoint, tmp_path):
    with_score_head(checkpoint, tmp_path, labels=1)
    plans, settings = [], {"tensor_parallel_size": 2, "max_num_batched_tokens": 64}
    llm = start(tmp_path, plans.append, max_num_seqs=4, **settings)
    with llm.driver:
        rewards(llm)
    with fake_worker(llm.driver.engine.model.setup, 1) as (gpu, rank):
        rank.allocate_cache(rank.max_kv_blocks())
        warmed = set(gpu.binaries)
        for plan in plans:
            with gpu.never_waiting():
                rank.launch(plan)
            rank.collect()
    assert gpu.binaries == warmed


def test_an_adapter_changes_the_scores_as_in_peft(checkpoint, tmp_path):
    base = with_score_head(checkpoint, tmp_path / "base")
    unadapted = expected(base)
    torch.manual_seed(0)
    layers = {"r": 2, "target_modules": ["q_proj", "score"], "init_lora_weights": False}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**layers))
    lora = LoRARequest("mine", 1, saved(adapted, tmp_path / "adapter"))
    llm = start(tmp_path / "base", enable_lora=True, tensor_parallel_size=2)
    with llm.driver, serving(llm.driver.engine) as client:
        mixed = rewards(llm, lora_request=[lora, None] * 3)
        assert_close(mixed[::2], expected(adapted)[::2])
        assert_close(mixed[1::2], unadapted[1::2])
        reply = client.ok("/pooling", {"model": "mine:1", "input": STEM, "use_activation": False})
        assert (reply["model"], reply["data"][0]["data"]) == ("mine:1", mixed[2].tolist())
