"""Starts engines on the trainer's own devices, as private servers on loopback."""

import logging
import secrets
import weakref
from collections.abc import Mapping
from typing import Any

from accelerate.utils import gather_object

from tokenshard.api.errors import ConfigError
from tokenshard.driver.driver import Driver
from tokenshard.server.config import ServerConfig
from tokenshard.server.server import Server
from tokenshard.training.remote import RemoteServer
from tokenshard.training.trl.adapters import obstacle
from tokenshard.weights.peft import largest_rank

logger = logging.getLogger(__name__)

_MIN_SEQUENCES = 256  # Tool loops and evaluation can ask for more than one training batch.


def start_engine(trainer: Any, engine_kwargs: Mapping[str, Any]) -> tuple[RemoteServer, bool]:
    """Returns this process's server, and whether this process is the one that owns it.

    Without tensor parallelism each process has an engine. With it, the first process of each
    machine has one, whose replicas together cover the devices of that machine's processes.
    """
    accelerator, size = trainer.accelerator, trainer.args.vllm_tensor_parallel_size
    owner = accelerator.process_index - (accelerator.local_process_index if size > 1 else 0)
    owners = gather_object([owner])
    if uneven := {owners.count(each) for each in owners if owners.count(each) % size}:
        raise ConfigError(
            f"vllm_tensor_parallel_size is {size}, and must divide the number of processes on "
            f"each machine, which is {min(uneven)}"
        )
    address = None
    if owner == accelerator.process_index:
        driver = Driver(_settings(trainer, size, owners.count(owner) // size) | dict(engine_kwargs))
        key = secrets.token_urlsafe()  # Other users of this machine can reach loopback too.
        server = Server(ServerConfig(port=0, api_key=key, enable_admin_routes=True))
        server.serve(driver.engine)
        address = server.url, key
    remote = RemoteServer(*gather_object([address])[owner])
    if address:
        weakref.finalize(remote, _close, server, driver)
    return remote, bool(address)


def _close(server: Server, driver: Driver) -> None:
    server.close()
    driver.close()


def _settings(trainer: Any, size: int, replicas: int) -> dict[str, Any]:
    args, model = trainer.args, trainer.model
    if args.vllm_model_impl not in ("auto", "vllm"):
        logger.warning("vllm_model_impl has no effect: Tokenshard runs its own models")
    batches = getattr(args, "steps_per_generation", None) or args.gradient_accumulation_steps
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    # Newer releases of transformers do not note which commit a model came from.
    revision = (getattr(args, "model_init_kwargs", None) or {}).get("revision")
    settings = {
        "model": model.name_or_path,
        "revision": getattr(model.config, "_commit_hash", None) or revision,
        "device": trainer.accelerator.device.type,
        "executor": "inline" if size == 1 else "ray",
        "tensor_parallel_size": size,
        "data_parallel_size": replicas,
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_len": getattr(args, "vllm_max_model_length", None),
        "max_num_seqs": max(args.per_device_train_batch_size * batches * size, _MIN_SEQUENCES),
        "max_restarts": 0,  # A rebuild would need a backup of every update in host memory.
    }
    if tokenizer.name_or_path not in ("", model.name_or_path):
        settings["tokenizer"] = tokenizer.name_or_path
    if hasattr(model, "peft_config") and not obstacle(model):
        settings |= {"enable_lora": True, "max_lora_rank": largest_rank(model.active_peft_config)}
    return settings
