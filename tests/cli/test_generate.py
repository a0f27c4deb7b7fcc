import base64
import io
import json
import struct
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.requests import LINES, PARAMS
from tests.compare import assert_same
from tokenshard import GenerateReply, decode


def test_a_terminal_that_lacks_a_character_gets_it_spelled_out(tokenshard):
    status, out, _ = tokenshard("--prompt=thé", "--logprobs=2", encoding="ascii")
    assert (status, out[:6]) == (0, r"th\xe9")


def test_ctrl_c_during_the_first_imports_prints_no_traceback():
    script = """if True:
        import os, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt(event, args):
            if event == "import" and args[0] in ("argparse", "msgspec", "numpy", "rich"):
                os.kill(os.getpid(), signal.SIGINT)
        sys.addaudithook(interrupt)
        import tokenshard.__main__
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stderr.strip()) == (1, "Aborted!")


def test_the_view_shows_text_probabilities_and_masks(tokenshard, driver):
    params = {"seed": 1, "top_k": 3, "logprobs": 2, "return_sampling_mask": True, "max_tokens": 2}
    choice = driver.generate("the", params)[0].outputs[0]
    flags = "--seed=1 --top-k=3 --logprobs=2 --return-sampling-mask --max-tokens=2"
    status, out, err = tokenshard("--prompt=the", *flags.split())
    assert (status, err.splitlines()[-1].split(";")[0]) == (0, "1 done, 0 failed")
    rows = [line for line in out.splitlines() if "%" in line]
    for row, logprob, mask in zip(
        rows, choice.logprobs.logprobs, choice.sampling_mask, strict=True
    ):
        assert f"{logprob:.4f}" in row
        assert ", ".join(map(str, mask)) in row


def test_text_reaches_the_terminal_as_text(tokenshard):
    status, out, _ = tokenshard("--prompt=[bold]\x1b[2J:smile:\x9b", "--prompt-logprobs=0")
    assert status == 0
    assert r"[bold]\x1b[2J:smile:\x9b" in out
    assert not {"\x1b", "\x9b"} & set(out)


def test_a_reply_has_the_documented_shape_and_the_same_floats(tokenshard, requests, driver):
    flags = "--prompt-logprobs=0 --return-sampling-mask --return-sample-logits --top-k=9"
    status, out, _ = tokenshard(requests, *flags.split())
    reply = json.loads(out.split("\n")[0])
    wanted = {"prompt_logprobs": 0, "return_sampling_mask": True, "return_sample_logits": True}
    (result,) = driver.generate([4, 5, 6], PARAMS | wanted)
    choice, expected = reply["choices"][0], result.outputs[0]

    assert (status, reply["request_id"], reply["format_version"]) == (0, "a", 1)
    assert reply["usage"] == {"prompt_tokens": 3, "completion_tokens": 3, "total_tokens": 6}
    scores = result.prompt_logprobs
    first = {"5": {"logprob": scores.logprobs[0], "rank": scores.ranks[0]}}
    assert reply["prompt_logprobs"][:2] == [None, first]
    scores = expected.logprobs
    best = {"token_id": scores.top_token_ids[0, 0], "logprob": scores.top_logprobs[0, 0], "rank": 1}
    own = {
        "token_id": expected.token_ids[0],
        "logprob": scores.logprobs[0],
        "rank": scores.ranks[0],
    }
    assert choice.pop("logprobs")["content"][0] == own | {"top_logprobs": [best]}
    logits = np.load(io.BytesIO(base64.b64decode(choice.pop("sample_logits"))))
    assert_same(logits, expected.sample_logits)
    assert choice == {
        "index": 0,
        "seed": 3,
        "token_ids": expected.token_ids,
        "text": expected.text,
        "finish_reason": "length",
        "stop_reason": None,
        "sampling_mask": expected.sampling_mask.tolist(),
        "routed_experts": None,
        "sampling_logprobs": expected.sampling_logprobs.tolist(),
        "weight_versions": [{"version": "default", "start": 0, "end": 3}],
    }


def test_msgpack_output_is_framed_replies(tokenshard, requests, tmp_path, driver):
    assert tokenshard(requests, "--output=out.msgpack")[:2] == (0, "")
    data, replies = (tmp_path / "out.msgpack").read_bytes(), []
    while data:
        (length,) = struct.unpack_from(">I", data)
        replies.append(decode(data[4 : 4 + length], GenerateReply))
        data = data[4 + length :]
    assert [reply.request_id for reply in replies] == ["a", "line-2", "line-3"]
    assert_same(replies[0].choices, driver.generate([4, 5, 6], PARAMS)[0].outputs)


def test_a_bad_line_costs_only_itself(tokenshard, tmp_path):
    bad = {
        b'{"prompt": "a"': "not valid JSON",
        b'{"prompt": "\xe9"}': "not valid UTF-8",
        b'{"request_id": "\\ud800"}': "not valid UTF-8",
        b"[1]": "JSON object",
        b"[" * 100_000: "not valid JSON",
        b'{"token_ids": [999]}': "id 999",
        b'{"prompt": "a", "sampling_params": {"temperature": NaN}}': "temperature=nan",
        b'{"prompt": "a", "sampling_params": {"top_kk": 1}}': "did you mean 'top_k'",
        b'{"prompt": "a", "max_tokens": 1}': "'max_tokens'",
        b'{"prompt": "a", "stream": true}': "stream",
        b'{"prompt": "a", "model": "other"}': "not 'other'",
        json.dumps({"token_ids": [4] * 600}).encode(): "600 tokens",
    }
    good = LINES[0].encode()
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([good, b"", *bad, good]))
    status, out, err = tokenshard("--input=in.jsonl", "--max-num-seqs=1")
    first, *failures, last = map(json.loads, out.split("\n")[:-1])
    assert (status, first) == (1, last)
    for number, (failure, cause) in enumerate(zip(failures, bad.values(), strict=True), 3):
        assert failure["error"]["message"].startswith(f"line {number}: ")
        assert cause in failure["error"]["message"]
        assert (failure["request_id"], failure["error"]["code"]) == (f"line-{number}", 400)
    assert f"14 done, {len(bad)} failed" in err


def test_an_option_that_passes_without_effect_gets_a_notice(tokenshard):
    status, _, err = tokenshard("--prompt=a", "--no-spaces-between-special-tokens")
    assert (status, "special-tokens has no effect" in err) == (0, True)


def test_a_generation_config_that_a_flag_gives_is_under_the_sampling_flags(tokenshard):
    def drawn(*flags):
        out = tokenshard("--prompt=a", "--seed=1", "--output=-", *flags)[1]
        return json.loads(out)["choices"][0]["token_ids"]

    greedy = "--override-generation-config.top_k=1"
    assert drawn(greedy) == drawn("--top-k=1") != drawn(greedy, "--top-k=0") == drawn()


def test_a_profile_does_not_overwrite_the_output(tokenshard):
    status, _, err = tokenshard("--prompt=a", "--output=o", "--profile=./o")
    assert status == 2
    assert "would overwrite --output" in err


def test_a_line_may_use_vllms_name_for_ids_and_is_told_where_parameters_go(tokenshard, tmp_path):
    (tmp_path / "in").write_text('{"prompt_token_ids": [4]}\n{"prompt": "a", "max_tokens": 1}')
    _, out, _ = tokenshard("--input=in", "--max-tokens=1", "-tp", "1")
    good, bad = map(json.loads, out.splitlines())
    assert good["usage"]["prompt_tokens"] == 1
    assert "'max_tokens' belongs in sampling_params" in bad["error"]["message"]


def test_an_extension_is_found_in_the_current_folder(tokenshard, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    source = "class Seven:\n    picks_token = True\n    def __call__(self, *args): return 7"
    (tmp_path / "seven.py").write_text(source)
    _, out, _ = tokenshard("--prompt=a", "--sampler=seven:Seven", "--max-tokens=2", "--output=-")
    assert json.loads(out)["choices"][0]["token_ids"] == [7, 7]


def test_flags_win_over_the_settings_file(tokenshard, tmp_path):
    (tmp_path / "a.toml").write_text("\ufeffmax_model_len = 4\nreturn_sampling_mask = true\n")
    flags = "--config=a.toml", "--prompt=a", "--output=-", "--ignore-eos"
    choice = json.loads(tokenshard(*flags)[1])["choices"][0]
    assert len(choice["sampling_mask"]) == 3
    choice = json.loads(tokenshard(*flags, "--max-model-len=6", "--no-return-sampling-mask")[1])[
        "choices"
    ][0]
    assert (len(choice["token_ids"]), choice["sampling_mask"]) == (5, None)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "--prompt or --input"),
        (["--prompt=a", "--temperature=nan"], "temperature=nan"),
        (["--prompt=a", "--top-k=many"], "top_k='many'"),
        (["--prompt=a", "--topk=1"], "--top-k"),
        (["--prompt=a", "--max-num-seqs=0", "--block-size=x"], "2 problems"),
        (["--prompt=a", "--config=in.jsonl"], "as TOML"),
        (["--prompt=a", "--return-sample-logits"], "add --output"),
        (["--prompt=a", "--output=no/such.jsonl"], "Cannot write"),
        (["--input=in.jsonl", "--output=./in.jsonl"], "would overwrite"),
        (["--input=in.jsonl", "--resume"], "needs an --output"),
        (["--input=missing.jsonl"], "does not exist"),
    ],
)
def test_bad_usage_exits_with_2_and_the_cause(tokenshard, requests, args, message):
    status, out, err = tokenshard(*args)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("./nowhere", "no folder './nowhere'"),
        ("nobody/nothing", "not a folder, and could not be fetched"),
    ],
)
def test_a_wrong_model_name_keeps_the_old_output(tokenshard, tmp_path, monkeypatch, model, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "out.jsonl").write_text("old")
    status, _, err = tokenshard("--prompt=a", "--output=out.jsonl", "--overwrite", model=model)
    assert (status, (tmp_path / "out.jsonl").read_text()) == (2, "old")
    assert message in err
    assert err.count("\n") == 1
