"""What verifiers and SkyRL do with a server. `python rl_programs.py NAME URL ARGS` prints JSON."""

import asyncio
import json
import sys
import types
import typing
from unittest import mock


async def verifiers_episode(url, model, adapter):
    """Two turns around a tool's result, as prime-rl's orchestrator collects them."""
    from renderers import Qwen3RendererConfig
    from verifiers.v1.clients.train import TrainClient
    from verifiers.v1.configs.client import TrainClientConfig
    from verifiers.v1.dialects import ChatDialect
    from verifiers.v1.graph import prepare_turn
    from verifiers.v1.trace import Trace
    from verifiers.v1.types import SamplingConfig, ToolMessage, UserMessage

    config = TrainClientConfig(
        base_url=f"{url}/v1",  # The default is a hosted service.
        api_key_var="NO_KEY",
        renderer=Qwen3RendererConfig(enable_thinking=False),
        renderer_model_name=model,
    )
    client, trace = TrainClient(config), Trace.model_construct()
    sampling = SamplingConfig(temperature=0.7, top_p=0.9, max_tokens=8, seed=1)
    messages = [UserMessage(content="the rest is in")]
    for _ in range(2):
        turn = prepare_turn(trace, messages)
        response = await client.get_response(ChatDialect(), {"model": adapter}, sampling, "a", turn)
        turn.commit(response)
        messages = [*messages, response.message, ToolMessage(tool_call_id="0", content="sun")]
    await client.close()
    (branch,) = trace.branches
    return {
        "token_ids": branch.token_ids,
        "drawn": branch.sampled_mask,
        "logprobs": branch.logprobs,
        "mask_ids": branch.sampling_mask.ids.tolist(),
        "mask_sizes": branch.sampling_mask.counts.tolist(),
        "routed_experts": branch.routed_experts.tolist(),
    }


async def skyrl_steps(url, newer, adapter):
    """Rollouts before and after a weight sync during sleep, and then with an adapter."""
    import numpy as np
    import torch
    import typing_extensions
    from safetensors.torch import load_file

    from tokenshard.training.skyrl import WeightSync

    typing.TypedDict = typing_extensions.TypedDict  # Pydantic wants this before Python 3.12.
    # SkyRL's own senders import these from vLLM, and are never called.
    for name in "base", "packed_tensor":
        sys.modules[f"vllm.distributed.weight_transfer.{name}"] = mock.Mock()
    from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
        RemoteInferenceClient,
    )
    from skyrl.backends.skyrl_train.workers.worker import Worker
    from skyrl.train.config import SkyRLTrainConfig

    config = SkyRLTrainConfig()
    config.trainer.placement.colocate_all = False
    engine_config = config.generator.inference_engine
    engine_config.model_dtype = "float32"

    class PolicyWorker(WeightSync, Worker):
        """SkyRL's FSDP worker needs a GPU, so the weights come from a file."""

        def __init__(self):
            self.cfg = config.trainer

        def _build_weight_source(self, dtype, backend):
            tensors = {n: t.to(dtype) for n, t in load_file(f"{newer}/model.safetensors").items()}
            metadata = [
                types.SimpleNamespace(name=name, dtype=dtype, shape=tuple(tensor.shape))
                for name, tensor in tensors.items()
            ]
            return types.SimpleNamespace(metadata=metadata, iter_full=tensors.items)

    async def roll_out(model):
        params = {"seed": 1, "max_tokens": 8, "temperature": 0.7, "top_k": 6, "top_p": 0.9}
        params |= {"min_tokens": 1, "logprobs": 1}
        batch = {"prompt_token_ids": [[5, 17, 3]], "sampling_params": params}
        output = await client.generate(batch | {"return_sample_support": True}, model)
        (ids,), (support,) = output["response_ids"], output["rollout_sample_support"]
        is_drawn = support.token_ids == np.repeat(ids, support.row_lengths)
        assert support.logprobs[is_drawn].tolist() == output["response_logprobs"][0]
        return {
            "token_ids": [5, 17, 3, *ids],
            "drawn": [False] * 3 + [True] * len(ids),
            "logprobs": [0.0] * 3 + output["response_logprobs"][0],
            "mask_ids": support.token_ids.tolist(),
            "mask_sizes": support.row_lengths.tolist(),
            "routed_experts": output["rollout_expert_indices"][0].tolist(),
        }

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    async with RemoteInferenceClient(
        proxy_url=url,
        server_urls=[url],
        data_parallel_size=1,
        model_name="tiny",
        enable_return_routed_experts=True,
        enable_return_sample_support_set=True,
        enable_return_sample_support_logprobs=True,
    ) as client:
        worker = PolicyWorker()
        await worker.init_weight_sync_state(client, engine_config)
        rollouts = [await roll_out("tiny")]
        await client.sleep()
        await client.wake_up(["weights"])
        await worker._sync_weights_to_inference_engines(client, engine_config)
        await client.wake_up(["kv_cache"])
        rollouts.append(await roll_out("tiny"))

        await client.pause_generation()
        await worker._sync_weights_to_inference_engines(client, engine_config)
        await client.resume_generation()
        await client.load_lora_adapter("skyrl-lora", adapter)
        rollouts.append(await roll_out("skyrl-lora"))
        await client.unload_lora_adapter("skyrl-lora")
    return rollouts


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    print(json.dumps(asyncio.run(globals()[name](*arguments))))
