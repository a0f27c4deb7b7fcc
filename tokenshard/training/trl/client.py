"""TRL's client of a vLLM server, speaking to a Tokenshard server."""

import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch
from trl.generation.vllm_client import VLLMClient

from tokenshard.api.codec import decode
from tokenshard.api.errors import ConfigError, EngineError, TokenshardError
from tokenshard.api.outputs import FinishReason, Scores
from tokenshard.api.params import LogprobsMode
from tokenshard.formats.replies import GenerateReply
from tokenshard.training.remote import GENERATE, MAX_CONNECTIONS, RemoteServer
from tokenshard.training.seeds import Seeds
from tokenshard.training.sender import TensorMetadata
from tokenshard.training.server_weights import ServerWeights

ADAPTER = "policy"  # the name under which a server holds a PEFT model's adapter


class Client(VLLMClient):
    """Of the processes that share an engine, one has `weights`. A teacher's client only scores."""

    def __init__(
        self, server: RemoteServer, weights: ServerWeights | None, seeds: Seeds | None
    ) -> None:
        """TRL's constructor insists on vLLM, so this sets what the inherited methods read."""
        self.server, self.weights, self._seeds = server, weights, seeds
        self.session, self.base_url = server.session, server.url
        self.model = server.get("/v1/models")["data"][0]["id"]
        self.communicator = None

    def wait_for_rebuilds(self) -> None:
        """Starts an update, which the server delays until failed replicas are rebuilt or gone."""
        with contextlib.suppress(TokenshardError):  # The update itself will give the cause.
            self.server.post("/start_weight_update")

    def image_features(self, *args: Any, **options: Any) -> NoReturn:
        raise ConfigError("Tokenshard takes text only, and these prompts have images")

    def chat(
        self,
        messages: list[Any],
        n: int = 1,
        *args: Any,
        generation_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Asks for each conversation by itself, since TRL would give them all one seed."""
        chat = super().chat

        def send(conversation: Any, seed: dict[str, int]) -> Any:
            asked = {"logprobs_mode": LogprobsMode.PROCESSED_LOGPROBS} | seed
            asked |= generation_kwargs or {}
            return chat([conversation], n, *args, generation_kwargs=asked, **options)

        with ThreadPoolExecutor(MAX_CONNECTIONS) as pool:
            outputs = list(pool.map(send, messages, [self._seed(each, n) for each in messages]))
        return {
            key: first and [row for output in outputs for row in output[key]]
            for key, first in outputs[0].items()
        }

    def get_server_info(self) -> dict[str, Any]:
        """TRL checks the server's defaults, but each request here sets these two itself."""
        config = super().get_server_info()
        asked = {"logprobs_mode": LogprobsMode.PROCESSED_LOGPROBS, "return_sampling_mask": True}
        return config | {"model_config": config["model_config"] | asked}

    def generate(
        self,
        prompts: Sequence[str | list[int]],
        features: Any = None,
        *,
        n: int | Sequence[int] = 1,
        max_tokens: int = 16,
        logprobs: int | None = 0,
        structured_outputs_regex: str | None = None,
        generation_kwargs: dict[str, Any] | None = None,
        **params: Any,
    ) -> dict[str, Any]:
        """`n` may also give a number for each prompt."""
        if any(features or ()):
            self.image_features()
        params |= {"max_tokens": max_tokens, "logprobs": logprobs}
        params["logprobs_mode"] = LogprobsMode.PROCESSED_LOGPROBS
        if structured_outputs_regex is not None:
            params["structured_outputs"] = {"regex": structured_outputs_regex}
        params |= generation_kwargs or {}
        counts = [n] * len(prompts) if isinstance(n, int) else n
        bodies = [
            {
                "model": self.model,
                "sampling_params": {"n": count} | self._seed(prompt, count) | params,
            }
            for prompt, count in zip(prompts, counts, strict=True)
        ]
        with ThreadPoolExecutor(MAX_CONNECTIONS) as pool:
            replies = list(pool.map(generate_one, [self.server] * len(bodies), bodies, prompts))

        choices = [choice for reply in replies for choice in reply.choices or ()]
        if any(choice.finish_reason == FinishReason.ABORT for choice in choices):
            raise EngineError(f"{self.base_url} aborted a rollout, as it does when it is paused")
        scored = [_best_first(choice.logprobs) for choice in choices if choice.logprobs is not None]
        masks = [c.sampling_mask.tolist() for c in choices if c.sampling_mask is not None]
        has_scores = params["logprobs"] is not None  # A process with no prompts needs empty lists.
        return {
            "prompt_ids": [reply.prompt_token_ids for reply in replies],
            "completion_ids": [choice.token_ids for choice in choices],
            "logprobs": [values for values, _ in scored] if has_scores else None,
            "logprob_token_ids": [ids for _, ids in scored] if has_scores else None,
            "sampling_mask": masks if masks or params.get("return_sampling_mask") else None,
        }

    def update_named_params(
        self, metadata: Sequence[TensorMetadata], named_params: Iterable[tuple[str, torch.Tensor]]
    ) -> None:
        self._send(named_params, metadata=metadata)

    def update_adapter(self, tensors: Iterable[tuple[str, torch.Tensor]], config: Any) -> None:
        self._send(tensors, lora=ADAPTER, config=config)

    def _send(self, tensors: Iterable[tuple[str, torch.Tensor]], **options: Any) -> None:
        if self.weights is None or self._seeds is None:
            raise ConfigError("this process does not send weights to this engine")
        self.weights.send(tensors, f"step {self._seeds.step()}", **options)

    def _seed(self, prompt: object, n: int) -> dict[str, int]:
        return {"seed": self._seeds.take(prompt, n)} if self._seeds else {}


def generate_one(
    server: RemoteServer, body: dict[str, Any], prompt: str | list[int]
) -> GenerateReply:
    given = {"prompt" if isinstance(prompt, str) else "token_ids": prompt, "return_token_ids": True}
    headers = {"Accept": "application/msgpack"}
    response = server.call("POST", GENERATE, json=body | given, headers=headers)
    return decode(response.content, GenerateReply)


def _best_first(scores: Scores) -> tuple[list[list[float]], list[list[int]]]:
    """Lists the logprobs and the ids of each token and its alternatives, best first as in TRL."""
    own = zip(scores.token_ids.tolist(), scores.logprobs.tolist(), strict=True)
    tops = zip(scores.top_token_ids.tolist(), scores.top_logprobs.tolist(), strict=True)
    rows = []
    for (token, logprob), top in zip(own, tops, strict=True):
        by_id = {token: logprob} | {i: value for i, value in zip(*top, strict=True) if i >= 0}
        rows.append(dict(sorted(by_id.items(), key=lambda item: -item[1])))
    return [list(row.values()) for row in rows], [list(row) for row in rows]
