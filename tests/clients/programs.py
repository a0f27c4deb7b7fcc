"""What users of each client would write. `python programs.py NAME URL EXTRA_BODY` prints JSON.

It runs where requirements.txt is installed, and so imports nothing of this project.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Literal

KEY = "sesame"


def agents_sdk(url, extra_body):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY)
    agents.set_default_openai_client(client, use_for_tracing=False)
    asked = []

    @agents.function_tool
    def weather(city: Literal["Oslo"]) -> str:
        """Tells the weather."""
        asked.append(city)
        return "sun"

    settings = agents.ModelSettings(tool_choice="weather", extra_body=extra_body)
    agent = agents.Agent(
        "a", instructions="Help.", model="tiny", tools=[weather], model_settings=settings
    )

    async def whole_and_streamed():
        whole, streamed = (
            await agents.Runner.run(agent, "Hi"),
            agents.Runner.run_streamed(agent, "Hi"),
        )
        async for _ in streamed.stream_events():
            pass
        return [whole.final_output, streamed.final_output]

    return {"answers": asyncio.run(whole_and_streamed()), "asked": asked}


def anthropic_client(url, extra_body):
    import anthropic

    client, asked, answers = anthropic.Anthropic(base_url=url, api_key=KEY), [], []
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [{"name": "weather", "input_schema": schema | {"additionalProperties": False}}]

    def streamed(**options):
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    for create in client.messages.create, streamed:
        chat = {"model": "tiny", "tools": tools, "messages": [{"role": "user", "content": "Hi"}]}
        options = {"max_tokens": 200, "extra_body": extra_body}
        reply = create(**chat, **options, tool_choice={"type": "tool", "name": "weather"})
        while reply.stop_reason == "tool_use":
            call = reply.content[-1]
            asked.append(call.input["city"])
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
            chat["messages"] += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [result]},
            ]
            reply = create(**chat, **options)
        assert client.messages.count_tokens(**chat).input_tokens == reply.usage.input_tokens
        answers.append(reply.content[-1].text)
    return {"answers": answers, "asked": asked}


def inspect_evaluation(url, extra_body):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model

    providers = {
        "vllm": get_model("vllm/tiny", base_url=f"{url}/v1", api_key=KEY),
        "chat": get_model("openai-api/own/tiny", base_url=f"{url}/v1", api_key=KEY),
        "responses": get_model(
            "openai/tiny", base_url=f"{url}/v1", api_key=KEY, responses_api=True
        ),
        "messages": get_model("anthropic/tiny", base_url=url, api_key=KEY),
    }
    endings = {}
    for name, model in providers.items():
        task = Task([Sample("Hi"), Sample("x" * 900)])
        [log] = eval(task, model=model, max_tokens=3, display="none", log_dir="logs", max_retries=0)
        assert log.status == "success", (name, log.error)
        endings[name] = [sample.output.stop_reason == "model_length" for sample in log.samples]
    return endings


def harness_scores(url, extra_body):
    import lm_eval
    from lm_eval.tasks import TaskManager

    os.environ["OPENAI_API_KEY"] = KEY
    os.chdir(Path(__file__).parents[2] / "benchmarks" / "lm_eval")  # The task's data is there.
    options = {"model": "tiny", "base_url": f"{url}/v1/completions", "auth_token": KEY}
    run = lm_eval.simple_evaluate(
        "local-completions",
        options | {"tokenizer_backend": "remote"},
        ["facts_choose"],
        limit=2,
        task_manager=TaskManager(include_path=".", include_defaults=False),
        bootstrap_iters=0,
    )
    return [
        [*texts, score]
        for sample in run["samples"]["facts_choose"]
        for texts, [(score, _)] in zip(sample["arguments"], sample["resps"], strict=True)
    ]


def stay_on_loopback(event, arguments):
    """Fails a client that would look up or call any other host, as for telemetry."""
    if event == "socket.getaddrinfo" or (event == "socket.connect" and type(arguments[1]) is tuple):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"a client tried to reach {host!r}")


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    name, url, extra_body = sys.argv[1:]
    print(json.dumps(globals()[name](url, json.loads(extra_body))))
