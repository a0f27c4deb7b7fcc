"""Three steps of real TRL on a tiny model, and what must hold after them."""

import contextlib

import torch
from datasets import Dataset

from tests.server.harness import GENERATE, serving
from tokenshard.training.trl import GRPOConfig, GRPOTrainer

KEY = "a-key"
DIFFERENCE = "sampling/sampling_logp_difference/max"
PROMPTS = ["the rest is in", "a cat", "on the way to the sea", "it was"]


@contextlib.contextmanager
def serving_a_trainer(engine):
    with serving(engine, enable_admin_routes=True, api_key=KEY) as client:
        client.headers["authorization"] = f"Bearer {KEY}"
        yield client


def ascii_share(completions, **_):
    return [sum(map(str.isascii, text)) / (len(text) + 1) for text in completions]


def make_trainer(checkpoint, url, folder, api_key=KEY, peft_config=None, exact=False, **settings):
    defaults = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": str(url),
        "max_steps": 3,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 1e-2,
        "temperature": 0.8,
        "top_p": 0.9,
        "top_k": 20,
        "logging_steps": 1,
        "bf16": False,
    }
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    args = GRPOConfig(folder, use_cpu=True, **quiet, **defaults | settings)
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    return GRPOTrainer(
        checkpoint,
        ascii_share,
        args,
        dataset,
        peft_config=peft_config,
        api_key=api_key,
        exact=exact,
    )


def assert_trains_on_policy(trainer, server):
    ids = [5, 17, 3, 40, 41]

    def scores():
        reply = server.ok(GENERATE, {"token_ids": ids, "sampling_params": {"prompt_logprobs": 0}})
        rows = zip(ids[1:], reply["prompt_logprobs"][1:], strict=True)
        return torch.tensor([row[str(token)]["logprob"] for token, row in rows])

    def own_scores():
        with torch.no_grad():
            logits = trainer.model(torch.tensor([ids])).logits[0, :-1]
        return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]

    before = own_scores()
    trainer.train()
    differences = [row[DIFFERENCE] for row in trainer.state.log_history if "grad_norm" in row]
    assert len(differences) == 3
    assert max(differences) < 1e-4, differences
    assert (own_scores() - before).abs().max() > 1e-2  # so stale weights would have shown
    assert (own_scores() - scores()).abs().max() < 1e-4
    assert server.get("/weight_info").json() == {"weight_version": "step 3"}


def assert_trains_on_both_replicas(driver, folder):
    with serving_a_trainer(driver.engine) as server:
        assert_trains_on_policy(make_trainer(driver.config.model, server.base_url, folder), server)
        for replica in "01":
            assert server.metric("vllm:generation_tokens_total", engine=replica) > 24
