"""A weight update from a trainer's process on this machine, beside one copy of its bytes."""

import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection

from benchmarks.figures import OURS, Figure, Options, alternate, seconds
from benchmarks.workloads import MODELS, load_transformers
from tokenshard import Driver, EngineConfig
from tokenshard.training import WeightSender

MODEL = MODELS[1]
COPY = "one copy"


def from_another_process(options: Options) -> Iterator[Figure]:
    context = multiprocessing.get_context("spawn")
    trainer, far_end = context.Pipe()
    context.Process(target=train, args=(options.model, far_end), daemon=True).start()
    far_end.close()

    def ask(order: str) -> object:
        trainer.send(order)
        return trainer.recv()

    # An engine that is never rebuilt keeps no backup.
    settings = {"device": "cpu", "executor": "inline", "num_kv_blocks": 64, "max_restarts": 0}
    with Driver(EngineConfig(options.model, **settings)) as driver:
        update = {OURS: lambda _: seconds(lambda: driver.update_weights(ask(OURS)))}
        times = alternate({**update, COPY: lambda _: ask(COPY)}, options.repeats)
    trainer.send(None)  # This ends its process.
    yield Figure("Updating all weights in float32 from another process", "s", times, at_most=3)


def train(model: str, orders: Connection) -> None:
    tensors = {name: p.detach() for name, p in load_transformers(model).named_parameters()}
    sender = WeightSender(receivers=1)
    while order := orders.recv():
        if order == COPY:
            orders.send(seconds(lambda: [tensor.clone() for tensor in tensors.values()]))
        else:
            orders.send(sender.send(tensors))
            sender.wait()
