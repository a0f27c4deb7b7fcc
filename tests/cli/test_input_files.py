"""Files as people, Windows, dataframes and spreadsheets save them."""

import io
import json
from pathlib import Path

import pytest

from tests.cli.requests import LINES
from tokenshard import CaptureError, InvalidRequestError, SamplingParams
from tokenshard.api.config import EngineConfig
from tokenshard.api.validation import checked
from tokenshard.capture import texts
from tokenshard.capture.manifest import WINDOWING, Recipe
from tokenshard.cli.request_files import read_entries
from tokenshard.cli.settings import read_config
from tokenshard.text.tokenizer import Tokenizer

SAVED = [
    ("utf-8-sig", "\n"),
    ("utf-8", "\r\n"),
    ("utf-8", "\r"),
    ("utf-8", "\n \n\n"),
    ("utf-16", "\r\n"),
    ("utf-16-le", "\r\n"),
    ("utf-32", "\n"),
]


def parsed(data):
    return [entry.request for entry in read_entries(io.BytesIO(data))]


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer(Path(checkpoint))


@pytest.fixture
def captured(tokenizer, tmp_path):
    def read(content):
        (tmp_path / "in.jsonl").write_text(content, encoding="utf-8")
        recipe = Recipe(context=0, windowing=WINDOWING)
        lines = texts.line_documents(tmp_path / "in.jsonl", tokenizer, recipe, max_model_len=512)
        return [line.token_ids for line in lines]

    return read


@pytest.mark.parametrize(("encoding", "separator"), [*SAVED, ("utf-8", "\n\ufeff")])
def test_requests_read_the_same_however_they_were_saved(encoding, separator):
    expected = parsed("\n".join(LINES).encode())
    assert expected[1].prompt == "thé \u2028 tea"
    assert parsed(separator.join(LINES).encode(encoding)) == expected


@pytest.mark.parametrize(("encoding", "separator"), SAVED)
def test_settings_read_the_same_however_they_were_saved(encoding, separator, tmp_path):
    lines = 'model = "thé"', "max_num_seqs = 4.0", "# a comment"
    (tmp_path / "a.toml").write_bytes(separator.join(lines).encode(encoding))
    settings = read_config(tmp_path / "a.toml")
    assert repr(checked(EngineConfig, settings, "")) == repr(EngineConfig("thé", max_num_seqs=4))


def test_a_cut_off_utf_16_file_loses_only_its_last_line():
    *whole, last = parsed("\n".join(LINES).encode("utf-16")[:-1])
    assert whole == parsed("\n".join(LINES[:2]).encode())
    assert "not valid JSON" in str(last)


def test_an_exported_table_gives_the_clean_files_replies(tokenshard, tmp_path):
    clean = [
        {"request_id": "7", "token_ids": [4, 5], "sampling_params": {"max_tokens": 4}},
        {"request_id": "8", "prompt": "a", "sampling_params": {"logit_bias": {"9": 3}, "seed": 2}},
    ]
    row = dict.fromkeys(["prompt", "token_ids", "messages", "stream", "priority", "top_k"])
    params = dict.fromkeys(["max_tokens", "temperature", "seed", "n", "structured_outputs"])
    exported = [
        row | {"request_id": 7, "prompt_token_ids": [4.0, 5.0], "Unnamed: 0": 0, "tools": []},
        row | {"request_id": 8.0, "prompt": "a", "Unnamed: 0": 1, "prompt_id": "x"},
    ]
    exported[0]["sampling_params"] = params | {"max_tokens": 4.0}
    exported[1]["sampling_params"] = params | {"logit_bias": {"9": 3.0, "5": None}, "seed": 2.0}

    def replies(rows, *flags):
        (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
        status, out, err = tokenshard("--input=in", "--seed=1", "--ignore-eos", *flags)
        assert status == 0, err
        return [json.loads(line) | {"fingerprint": ""} for line in out.splitlines()], err

    got, err = replies(exported, "--max-tokens=2.0")
    assert got == replies(clean, "--max-tokens=2")[0]
    assert err.count("the column 'Unnamed: 0' is not used") == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, "field 'question'"),
        ({"prompt": "a", "sampling_param": {"n": 2}}, "did you mean 'sampling_params'"),
        ({"prompt": "a", "sampling_params.top_k": 2}, "'sampling_params.top_k'"),
        ({"prompt": "a", "Temperature": 0.5}, "'Temperature'"),
        ({"prompt": "a", "max_new_tokens": 2}, "belongs in sampling_params, as 'max_tokens'"),
        ({"prompt": "a", "num_return_sequences": 2}, "belongs in sampling_params, as 'n'"),
        ({"prompt": "a", "request_id": 1.5}, "request_id=1.5"),
        ({"prompt": "a", "request_id": True}, "request_id=True"),
        ({"token_ids": [4.5]}, "token_ids=[4.5]"),
        ([{"prompt": "a"}], "JSON Lines"),
    ],
)
def test_a_column_or_value_that_is_in_doubt_is_refused_by_name(row, message):
    assert message in str(parsed(json.dumps(row).encode())[0])


INPUTS = {
    **dict.fromkeys(["input", "Context", "systemPrompt", "passage_1", "reference_document"], "x"),
    "choices": ["a", "b"],
    "history": [["Hi", "Ho"]],
    "image_path": "cat.png",
    "source": "Der Hund schläft.",
    "enunciado": "Suma dos y dos",
    "题目": "一加一等于几",
    "options": [12, 13, 15],
    "nums": [3, 7],
    "A": "Paris",
    "code": "print(x+1)",
    "expression": "2+3*4",
    "comment": "This film was dreadful.",
    "task": "Translate into French",
    "system_info": "You are a pirate.",
}
ANSWERS = {
    **dict.fromkeys(["response", "outputs", "gold_answer", "answer_text", "label"], "B"),
    "target": 42,
    "ground_truth": 42,
    "answerKey": "B",
    "completion_ids": [5, 6, 7],
    "chosen": [{"role": "assistant", "content": "Hi"}],
    "solution": "It is so.",
}
LABELS = {
    "question_id": "q 1",
    "source": "Common Crawl",
    "category": "Open QA",
    "flavour": "plain",
    "meta": {"text": "Said by Ann."},
    "note": "Checked twice.",
    "seen": "2024-01-02 03:04",
    "context_length": 9,
    "input_ids": [4, 5],
    "has_answer": True,
    "label": 1,
    "turn": 2,
    "input": "",
    "context": float("nan"),
    "documents": [],
    "title": "The Sea.",
}


def test_no_column_that_holds_part_of_an_example_is_dropped(captured):
    def line(name, value):
        return json.dumps({"prompt": "the tea", name: value})

    for name, value in INPUTS.items():
        assert f"column {name!r} seems to hold" in str(parsed(line(name, value).encode())[0])
    for name, value in (INPUTS | ANSWERS).items():
        with pytest.raises(CaptureError, match=f"column {name!r} seems to hold"):
            captured(line(name, value))
    for name, value in [*ANSWERS.items(), *LABELS.items()]:
        assert parsed(line(name, value).encode()) == parsed(b'{"prompt": "the tea"}'), name
    assert captured(json.dumps({"prompt": "the tea"} | LABELS)) == captured('"the tea"')


def test_a_column_may_be_left_out_by_name_and_a_resume_compares_that(tokenshard, tmp_path):
    row = {"prompt": "a", "context": "b", "sampling_params": {"max_tokens": 1}}
    (tmp_path / "in").write_text(json.dumps(row))
    status, _, err = tokenshard("--input=in", "--output=out")
    assert status == 2 and "line 1: the column 'context'" in err and not (tmp_path / "out").exists()
    flags = "--input=in", "--output=out", "--resume", "--ignore-column=context"
    assert tokenshard(*flags).status == tokenshard(*flags, "--ignore-column=hint").status == 0
    assert "cannot resume" in tokenshard(*flags, "--ignore-column=sampling_params").err


def test_a_parameter_under_another_apis_name_is_pointed_to_ours():
    with pytest.raises(InvalidRequestError, match="did you mean 'max_tokens'"):
        checked(SamplingParams, {"max_completion_tokens": 2}, "parameter")


@pytest.mark.parametrize("seed", [1.5, 2.0**53, "4", 10**5000], ids=type)
def test_only_a_float_that_is_surely_whole_counts_as_an_integer(seed):
    with pytest.raises(InvalidRequestError, match="seed="):
        checked(SamplingParams, {"seed": seed}, "sampling parameter")


@pytest.mark.parametrize("document", [[{"prompt": "a"}, {"prompt": "b"}], {"prompt": "a"}])
def test_indented_json_is_refused_whole(document, tokenshard, captured, tmp_path):
    with pytest.raises(CaptureError, match="must be JSON Lines"):
        captured(json.dumps(document, indent=2))
    status, _, err = tokenshard("--input=in.jsonl", "--output=out")
    assert (status, err.count("\n"), (tmp_path / "out").exists()) == (2, 1, False)
    assert "must be JSON Lines" in err


def test_a_bad_first_line_is_not_taken_for_indented_json():
    first, *others = parsed("\n".join(["{", *LINES]).encode())
    assert (type(first), others) == (InvalidRequestError, parsed("\n".join(LINES).encode()))


def test_capture_reads_an_exported_data_set(captured, tokenizer, caplog):
    rows = [
        {"text": "the tea", "token_ids": None, "id": 1, "model": "m"},
        {"text": None, "token_ids": [4.0, 5.0], "id": 2},
        {"text": None, "token_ids": None, "id": 3},
    ]
    ids = captured("\n".join(map(json.dumps, rows)))
    assert ids == [tokenizer.encode("the tea", True), [4, 5], []]
    assert [message.split("'")[1] for message in caplog.messages] == ["id", "model"]


def test_capture_opens_no_turn_after_a_finished_chat(captured, tokenizer):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
    expected = tokenizer.encode("<s>user: hi</s><s>assistant: ho</s>", False)
    assert captured(f"{json.dumps(chat)}\n{json.dumps({'messages': chat})}") == [expected] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"}, {"text": "b"}]', "must be JSON Lines"),
        ("text,id\na,1", "must be JSON Lines"),
        ('{"content": "a"}', "field 'content'"),
        ('{"text": "a", "prompt": "b"}', "exactly one of text, prompt"),
        ('{"prompt": "a", "completion": "b"}', "column 'completion'"),
    ],
)
def test_capture_refuses_rows_whose_text_is_in_doubt(content, message, captured):
    with pytest.raises(CaptureError, match=f"line 1: .*{message}"):
        captured(content)
