"""Each window is what the model would see in use, and holds all of its example."""

import json
import shutil

import pytest
import torch
from tokenizers import processors

from tests.capture.commands import TEXT, contents, kld, tokenshard
from tests.capture.windows import IDS, float64_logits
from tests.checkpoints import edit_weights, tiny_checkpoint, tiny_tokenizer
from tests.latents import TWO_LAYERS, tiny_latent
from tokenshard.capture.reader import Capture, read_manifest
from tokenshard.training import read_teacher_scores

LONG = TEXT + TEXT[:300]
CHAT = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "That is so."}]
CHAT_IDS = tiny_tokenizer().encode(tiny_tokenizer().apply_chat_template(CHAT, tokenize=False))
START = [0, 7]  # As GLM's tokenizer does, this one begins every text with two ids.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "a b $A", special_tokens=list(zip("ab", START, strict=True))
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def run(model, tmp_path):
    """Captures a plain text, or a list of lines, into `tmp_path / "out"`."""

    def run(content, *flags, model=model):
        path = tmp_path / ("in.txt" if isinstance(content, str) else "in.jsonl")
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        path.write_text(text, encoding="utf-8")
        files = "--text", path, "--output", tmp_path / "out"
        return tokenshard("capture", model, *files, "--num-kv-blocks=80", *flags)

    return run


def windows(tmp_path):
    return [window.token_ids.tolist() for window in Capture(tmp_path / "out")]


@pytest.mark.parametrize("content", [TEXT, [{"text": TEXT}], [START + IDS]])
def test_every_window_begins_as_the_first_does(content, run, tmp_path):
    assert "leaves no room" in run(content, "--context=2").err
    assert run(content, "--context=100").status == 0
    assert windows(tmp_path) == [START + IDS[i : i + 98] for i in range(0, len(IDS), 98)]


def test_ids_that_begin_otherwise_get_no_bos(run, tmp_path):
    assert run([IDS[:150]], "--context=100").status == 0
    assert windows(tmp_path) == [IDS[:100], IDS[100:150]]


def test_a_line_is_one_window_by_default(run, tmp_path):
    assert len(CHAT_IDS) > 512
    assert run([CHAT, CHAT_IDS, {"text": LONG}]).status == 0
    assert windows(tmp_path) == [CHAT_IDS, CHAT_IDS, START + tiny_tokenizer().encode(LONG)]
    assert "its context is unset, not 512" in run([CHAT], "--context=512").err


def test_an_answer_is_scored_given_its_question_whatever_the_context(run, model, tmp_path):
    made = run([{"messages": CHAT}], "--context=64", "--teacher-top-k=1")
    assert f"The longest has {len(CHAT_IDS)} tokens" in made.err
    (scores,) = read_teacher_scores(tmp_path / "out")
    logprobs = float64_logits(model, [CHAT_IDS])[0][:-1].log_softmax(1).float()
    expected = logprobs.gather(1, torch.tensor(CHAT_IDS)[1:, None])[:, 0]
    torch.testing.assert_close(scores.logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        (CHAT, "--max-model-len=512 --context=64", "would lose its question"),
        (CHAT, f"--generate={1025 - len(CHAT_IDS)}", "max_model_len (1024) with --generate"),
        ({"text": TEXT * 999}, "", "give --context to cut"),
        ({"prompt": "2 + 2", "answer": 4}, "", "the column 'answer'"),
        ({"messages": CHAT, "gpt4_reply": "Yes"}, "", "the column 'gpt4_reply'"),
        ({"text": None, "respuesta": "Es París"}, "", "the column 'respuesta'"),
        ({"text": "a", "sampling_params": {"top_k": 1}}, "--generate=2", "'sampling_params'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_line_that_cannot_be_captured_whole_is_refused(line, flags, message, run, tmp_path):
    refused = run([{"text": "the tea"}, line], *flags.split())
    assert (refused.status, (tmp_path / "out").exists()) == (2, False)
    assert "in.jsonl line 2: " in refused.err and message in refused.err


def test_a_column_may_be_left_out_by_name(run, tmp_path):
    row = {"prompt": "the tea", "messages": CHAT, "rejected": "No."}
    assert "needs JSON Lines" in run(TEXT, "--ignore-column=prompt").err
    assert run([row], "--ignore-column=prompt", "--ignore-column=rejected").status == 0
    assert windows(tmp_path) == [CHAT_IDS]


def test_the_default_window_shows_a_broken_indexer(run, tmp_path):
    shape = TWO_LAYERS | {"index_topk": 520, "index_n_heads": 4, "max_position_embeddings": 700}
    glm, out = tiny_latent(tmp_path / "glm", **shape), tmp_path / "out"
    name = "model.layers.0.self_attn.indexer.wk.weight"
    broken = edit_weights(shutil.copytree(glm, tmp_path / "broken"), lambda t: t[name].neg_())
    for short in TEXT, [CHAT_IDS[:521]] * 2:
        refused = run(short, model=glm)
        assert (refused.status, "index_topk" in refused.err, out.exists()) == (2, True, False)

    assert run(LONG, model=glm).status == 0
    report = kld(broken, "--reference", out)
    assert (read_manifest(out).longest, report["unused"]) == (700, [])
    assert report["mean_kld"] > 1e-4
    assert run(LONG, model=glm).status == 0 and len(contents(out)) == 3

    shutil.rmtree(out)
    assert run(TEXT[:99], "--context=64", model=glm).status == 0
    assert kld(broken, "--reference", out)["unused"] == ["the indexer"]
    assert "the indexer" in tokenshard("kld", broken, "--reference", out).out
