"""A diffusion model behind the commands and the routes."""

import json

from tests.capture.commands import tokenshard
from tests.diffusion.gemma import CANVAS, CONVERGING
from tests.server.harness import CHAT, COMPLETIONS, GENERATE, body_for, serving, start_engine

PARAMS = {"seed": 3, "max_tokens": CANVAS + 2, "ignore_eos": True}


def test_the_routes_generate_and_refuse_by_name(gemma, plain):
    [expected] = plain.generate([[5, 17, 3]], PARAMS | {"logprobs": 0})[0].outputs
    with start_engine(gemma, diffusion_config=CONVERGING) as engine, serving(engine) as client:
        [choice] = client.ok(COMPLETIONS, body_for(COMPLETIONS, **PARAMS, logprobs=0))["choices"]
        assert choice["text"] == expected.text
        assert choice["logprobs"]["token_logprobs"] == expected.logprobs.logprobs.tolist()
        chat = client.ok(CHAT, body_for(CHAT, **PARAMS))
        assert chat["usage"]["completion_tokens"] == PARAMS["max_tokens"]
        for route in GENERATE, COMPLETIONS, CHAT:
            refusal = client.post(route, json=body_for(route, temperature=0.5))
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "temperature")


def test_generate_takes_diffusion_config_a_key_at_a_time(gemma, plain, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps(body_for(GENERATE, **PARAMS)))
    options = CONVERGING["model_options"].items()
    flags = [f"--diffusion-config.model_options.{key}={value}" for key, value in options]
    flags += ["--diffusion-config.max_denoising_steps", CONVERGING["max_denoising_steps"]]
    run = tokenshard("generate", gemma, "--input", tmp_path / "in.jsonl", *flags)
    assert run.status == 0, run.err
    [expected] = plain.generate([[5, 17, 3]], PARAMS)[0].outputs
    assert json.loads(run.out)["choices"][0]["token_ids"] == expected.token_ids


def test_capture_is_refused_before_any_weights_load(gemma, tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat " * 50)
    run = tokenshard("capture", gemma, "--text", tmp_path / "text.txt", "--output", tmp_path / "c")
    assert run.status == 2
    assert "is a diffusion model" in run.err
