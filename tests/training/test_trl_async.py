"""TRL's asynchronous trainers, with plain attention in place of a kernel that needs a GPU."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig
from torch.optim.lr_scheduler import LambdaLR
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from trl import AsyncGRPOConfig
from trl.trainer import async_grpo_trainer

from tests.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tests.server.harness import serving, start_engine
from tests.training.trl_runs import (
    DIFFERENCE,
    PROMPTS,
    id_sum,
    logged,
    scores_of,
    with_a_trained_norm,
)
from tokenshard import ConfigError
from tokenshard.training import trl as plugged
from tokenshard.training.remote import RemoteServer
from tokenshard.training.trl.client import Client

DATASET = Dataset.from_dict({"prompt": [[{"role": "user", "content": p}] for p in PROMPTS * 8]})
LORA = LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "dtype": "float32",
    "max_steps": 3,
    "max_staleness": 0,
    "max_completion_length": 6,
    "token_budget": 128,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}
IDS = [5, 17, 3, 40, 41]


def plain_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's `flash_attn_varlen_func`, on [tokens, heads, width]."""
    parts = []
    spans = (itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k))
    for (a, b), (c, d) in zip(*spans, strict=True):
        heads = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        mask = torch.ones(b - a, d - c, dtype=torch.bool).tril(d - c - (b - a))
        parts.append(
            F.scaled_dot_product_attention(*heads, mask, scale=softmax_scale, enable_gqa=True)
        )
    return torch.cat(parts, 1).transpose(0, 1)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("policy"), vocab_size=TOKENIZER_SIZE)


@pytest.fixture(autouse=True)
def _no_gpu_to_name(monkeypatch):
    """TRL looks up the GPU's peak speed, for a metric."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "none")


@contextlib.contextmanager
def url_of(checkpoint, **settings):
    fixed = {"served_model_name": None, "logprobs_mode": "processed_logprobs"}
    with (
        start_engine(checkpoint, **fixed | settings) as engine,
        serving(engine, enable_admin_routes=True) as server,
    ):
        yield str(server.base_url)


def served_scores(url):
    client = Client(RemoteServer(url, None), None, None)
    return torch.tensor(client.get_sequence_logprobs([IDS], [1], 1)["actual_logprobs"]).flatten()


@pytest.mark.slow
@pytest.mark.parametrize("peft_config", [None, LORA], ids=["whole", "lora"])
def test_grpo_catches_up_with_an_update(checkpoint, tmp_path, monkeypatch, peft_config):
    """Only the first step learns. TRL has fetched the next batches by then, so they are stale."""
    kernel = SimpleNamespace(flash_attn_varlen_func=plain_attention)
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda *_: kernel)
    slots = {"enable_lora": True, "max_loras": 2} if peft_config else {}
    with url_of(checkpoint, return_sampling_mask=True, **slots) as url:
        sampling = {
            "num_generations": 4,
            "top_k": 20,
            "top_p": 0.9,
            "temperature": 0.8,
            "max_steps": 5,
        }
        args = AsyncGRPOConfig(str(tmp_path), vllm_server_base_url=url, **SETTINGS | sampling)
        trainer = plugged.AsyncGRPOTrainer(
            checkpoint, id_sum, args, DATASET, peft_config=peft_config
        )
        trainer.lr_scheduler = LambdaLR(trainer.create_optimizer(), lambda step: float(step == 0))
        trainer.train()
    first, stale, _, _, last = logged(trainer, DIFFERENCE)
    assert max(first, last) < 1e-4 and stale > 1e-2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_distillation_leaves_its_weights_on_the_server(checkpoint, tmp_path, monkeypatch):
    from trl.experimental.async_distillation import AsyncDistillationConfig

    def use_sdpa(model, _):
        model.config._attn_implementation = name

    name = "flash_stand_in"  # TRL looks for "flash" in the name.
    for interface in AttentionInterface, AttentionMaskInterface:
        monkeypatch.setitem(interface._global_mapping, name, interface._global_mapping["sdpa"])
    monkeypatch.setattr(PreTrainedModel, "set_attn_implementation", use_sdpa)
    other = tiny_checkpoint(tmp_path / "teacher", vocab_size=TOKENIZER_SIZE, seed=1)
    with url_of(checkpoint) as url, url_of(other) as teacher:
        before = served_scores(url)
        args = AsyncDistillationConfig(
            str(tmp_path),
            vllm_server_base_url=url,
            teacher_server_urls={"default": teacher},
            model_init_kwargs={"attn_implementation": "eager"},
            **SETTINGS,
        )
        trainer = plugged.AsyncDistillationTrainer(checkpoint, args, DATASET)
        assert trainer.train().global_step == 3
        after = served_scores(url)
    assert (after - before).abs().max() > 1e-2
    assert (after - scores_of(trainer.model, IDS)).abs().max() < 1e-4


def test_weights_arrive_but_an_adapter_is_never_merged_into_16_bits(checkpoint, tmp_path):
    def transfer_of(url, **options):
        args = AsyncGRPOConfig(str(tmp_path), vllm_server_base_url=url, **SETTINGS)
        trainer = plugged.AsyncGRPOTrainer(checkpoint, id_sum, args, DATASET, **options)
        trainer.weight_transfer.init_weight_transfer()
        return trainer

    with url_of(checkpoint) as url:
        expected = served_scores(url)
    with url_of(checkpoint, load_format="dummy") as url:
        transfer_of(url)._sync_weight()
        assert torch.equal(served_scores(url), expected)
    with url_of(checkpoint, dtype="bfloat16") as url, pytest.raises(ConfigError, match="merging"):
        transfer_of(url, peft_config=LORA)


def test_an_adapter_is_not_sent_alone_if_its_base_is_trained(checkpoint, tmp_path):
    with url_of(checkpoint, enable_lora=True, max_loras=2) as url:
        args = AsyncGRPOConfig(str(tmp_path), vllm_server_base_url=url, **SETTINGS)
        with pytest.raises(ConfigError, match=r"norm\.weight is trained beside the adapter"):
            plugged.AsyncGRPOTrainer(with_a_trained_norm(checkpoint), id_sum, args, DATASET)
