"""The classes that verl builds: one that starts a replica, and one in each process of a GPU."""

import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from tokenshard.api.errors import ConfigError, WeightUpdateError
from tokenshard.executors.placement import Placement
from tokenshard.training.verl.server import RolloutServer
from tokenshard.training.verl.settings import check_logprobs
from tokenshard.training.verl.updates import Stream, StreamSender, each

# Requests that wait for a resume hold their calls open, and must not keep that resume out.
_MAX_CALLS = 1_000_000


class Server(RolloutServer):
    def __init__(self, rollout: Any, model: Any, mode: str, replica: int) -> None:
        # This fetches the model to the node.
        super().__init__(rollout, omega_conf_to_dataclass(model, HFModelConfig), mode, replica)

    async def generate(self, *args: Any, **kwargs: Any) -> Any:
        return TokenOutput(**await self.complete(*args, **kwargs))


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        """The ranks start on the GPUs of verl's workers, and the driver on the first one's node."""
        if self.is_reward_model:
            raise ConfigError("verl reaches a reward model over HTTP: use `tokenshard serve`")
        if not self.is_teacher_model:
            check_logprobs(self.config)
        node = await self.workers[0].__ray_call__.remote(
            lambda _: ray.get_runtime_context().get_node_id()
        )
        role = f"teacher{self.name_suffix}" if self.is_teacher_model else "policy"
        name = _actor_name(role, self.replica_rank)
        actor_class: Any = ray.remote(Server)
        server = actor_class.options(
            name=name,
            num_cpus=0,
            max_concurrency=_MAX_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(self.config, self.model_config, self.rollout_mode.value, self.replica_rank)
        await server.start.remote(Placement(beside=self.workers))
        self.servers, self._server_handle, self._server_address = [server], server, name


class ServerAdapter(BaseRollout):
    """verl has one of these for each of a replica's GPUs. The first acts for all."""

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        size = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        replica, rank = divmod(int(os.environ["RANK"]), size)
        self.replica_rank = replica if replica_rank < 0 else replica_rank
        self.is_leader_rank = rank == 0
        self._sender: StreamSender | None = None

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self._server().wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server().sleep.remote()

    async def update_weights(
        self,
        weights: Stream,
        global_steps: int | None = None,
        peft_config: Any = None,
        base_sync_done: bool = True,
        wire_format: str = "named_tensors",
    ) -> None:
        """With `peft_config` the weights are an adapter, once the base has been sent."""
        if wire_format != "named_tensors":
            raise WeightUpdateError(f"weights must come as whole tensors, not as {wire_format}")
        if self.is_leader_rank:
            self._sender = self._sender or await self._connect()
            await self._sender.send(weights, global_steps, peft_config if base_sync_done else None)
        else:
            async for _ in each(weights):  # Every rank takes part in gathering each tensor.
                pass

    def _server(self) -> Any:
        return ray.get_actor(_actor_name("policy", self.replica_rank))

    async def _connect(self) -> StreamSender:
        server, own = self._server(), ray.util.get_node_ip_address()
        hosts = await server.rank_hosts.remote()
        host = "127.0.0.1" if set(hosts) == {own} else own  # On loopback, no port is opened.
        megabytes = self.config.checkpoint_engine.update_weights_bucket_megabytes
        return StreamSender(server, len(hosts), host, megabytes << 20)


def _actor_name(role: str, replica: int) -> str:
    return f"tokenshard_{role}_{replica}"
