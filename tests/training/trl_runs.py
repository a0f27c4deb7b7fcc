"""Three steps of real TRL on a tiny model, and what must hold after them."""

import contextlib

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl.chat_template_utils import qwen2_5_chat_template

from tests.checkpoints import TOKENIZER_SIZE, oracle, tiny_checkpoint, tiny_tokenizer
from tests.server.harness import GENERATE, serving
from tokenshard.training.trl import GRPOConfig, GRPOTrainer

KEY = "a-key"
SMALL = {"num_kv_blocks": 512}
DIFFERENCE = "sampling/sampling_logp_difference/max"
PROMPTS = ["the rest is in", "a cat", "on the way to the sea", "it was"]


@contextlib.contextmanager
def serving_a_trainer(engine):
    with serving(engine, enable_admin_routes=True, api_key=KEY) as client:
        client.headers["authorization"] = f"Bearer {KEY}"
        yield client


def with_a_trained_norm(checkpoint):
    model = get_peft_model(oracle(checkpoint), LoraConfig(r=4, target_modules=["q_proj"]))
    model.get_decoder().norm.requires_grad_()
    return model


def ascii_share(completions, **_):
    return [sum(map(str.isascii, text)) / (len(text) + 1) for text in completions]


def config_of(kind, folder, url, **settings):
    """With no `url`, the mode is TRL's default."""
    defaults = {
        "use_vllm": True,
        "max_steps": 3,
        "per_device_train_batch_size": 8,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "bf16": False,
    }
    if url:
        defaults |= {"vllm_mode": "server", "vllm_server_base_url": str(url)}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return kind(output_dir=str(folder), use_cpu=True, **quiet, **defaults | settings)


def plug_options(url, api_key=KEY, **engine):
    return {"api_key": api_key} | ({} if url else {"engine_kwargs": SMALL | engine})


def make_trainer(
    checkpoint, url, folder, api_key=KEY, peft_config=None, exact=False, engine=(), **settings
):
    defaults = {"num_generations": 4, "max_completion_length": 6, "temperature": 0.8}
    args = config_of(GRPOConfig, folder, url, **defaults | {"top_p": 0.9, "top_k": 20} | settings)
    options = plug_options(url, api_key, **dict(engine))
    dataset = Dataset.from_dict({"prompt": PROMPTS})
    return GRPOTrainer(
        checkpoint, ascii_share, args, dataset, peft_config=peft_config, exact=exact, **options
    )


def logged(trainer, metric):
    return [row[metric] for row in trainer.state.log_history if "grad_norm" in row]


def scores_of(model, ids):
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def assert_every_rollout_is_on_policy(trainer):
    """For any trainer: as it generates, the engine scores a text as its model does."""
    generation, ids, seen = trainer.vllm_generation, [5, 17, 3, 40, 41], {}
    generate = generation.generate

    def checked(*args, **options):
        with generation.awake():
            theirs = generation.vllm_client.get_sequence_logprobs([ids], [1], top_logprobs=1)
            seen[trainer.state.global_step] = ours = scores_of(trainer.model, ids)
            assert (ours - torch.tensor(theirs["actual_logprobs"][0])[:, 0]).abs().max() < 1e-4
            return generate(*args, **options)

    generation.generate = checked
    trainer.train()
    assert list(seen) == [0, 1, 2]
    assert (seen[2] - seen[0]).abs().max() > 1e-2  # so stale weights would have shown


def tool_checkpoint(folder):
    """It has Qwen2.5's chat template, whose calls TRL can read."""
    tiny_checkpoint(folder, max_position_embeddings=2048, eos_token_id=TOKENIZER_SIZE + 1)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", qwen2_5_chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


def ping() -> str:
    """Answers."""
    return "pong"


def assert_trains_with_tools(checkpoint, url, folder, **settings):
    """A grammar makes each turn a call or a word, so rollouts differ in their number of turns."""
    call = r'<tool_call>\n\{"name": "ping", "arguments": \{\}\}\n</tool_call>'
    settings = {
        "vllm_structured_outputs_regex": f"{call}|z[a-z]",
        "max_tool_calling_iterations": 2,
        "max_completion_length": 300,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "temperature": 3.0,
        "top_k": 40,
    } | settings
    dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": p}] for p in PROMPTS]})
    trainer = GRPOTrainer(
        checkpoint,
        id_sum,
        config_of(GRPOConfig, folder, url, **settings),
        dataset,
        tools=[ping],
        **plug_options(url),
    )
    trainer.train()
    assert max(logged(trainer, "tools/call_frequency")) > 0
    assert max(logged(trainer, DIFFERENCE)) < 1e-4
    assert min(logged(trainer, "grad_norm")) > 0


def id_sum(completion_ids, **_):
    return [float(sum(ids) % 17) for ids in completion_ids]


def assert_trains_on_policy(trainer, server):
    ids = [5, 17, 3, 40, 41]

    def scores():
        reply = server.ok(GENERATE, {"token_ids": ids, "sampling_params": {"prompt_logprobs": 0}})
        rows = zip(ids[1:], reply["prompt_logprobs"][1:], strict=True)
        return torch.tensor([row[str(token)]["logprob"] for token, row in rows])

    def own_scores():
        return scores_of(trainer.model, ids)

    before = own_scores()
    trainer.train()
    differences = logged(trainer, DIFFERENCE)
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
