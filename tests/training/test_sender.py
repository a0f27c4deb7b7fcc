"""One WeightSender, and several engines that know nothing of each other."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import tiny_checkpoint
from tests.ranks import run, threaded_driver
from tests.server.harness import serving
from tokenshard import WeightUpdateError
from tokenshard.collectives import broadcast, shared_memory
from tokenshard.protocol import weight_transfer
from tokenshard.training import WeightSender

KEY = "a-key"
NORM = "model.norm.weight"
REQUEST = [[5, 17, 3]], {"seed": 1, "max_tokens": 4, "logprobs": 2}


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("newer"), seed=1)


@pytest.fixture
def tensors(newer):
    return load_file(f"{newer}/model.safetensors")


@pytest.fixture
def drivers(checkpoint):
    """Three ranks in all."""
    with (
        threaded_driver(checkpoint, tensor_parallel_size=2) as two,
        threaded_driver(checkpoint) as one,
    ):
        yield two, one


@pytest.fixture
def urls(drivers):
    with contextlib.ExitStack() as stack:
        servers = [serving(d.engine, enable_admin_routes=True, api_key=KEY) for d in drivers]
        yield [stack.enter_context(server).server.url for server in servers]


def assert_all_serve(drivers, folder, version):
    expected = run(folder, *REQUEST)[0].outputs[0].logprobs
    for driver in drivers:
        assert driver.generate(*REQUEST)[0].outputs[0].logprobs == expected
        assert driver.weight_version == version


@pytest.mark.parametrize("near", [3, 1, 0], ids=["shared-memory", "both", "gloo"])
def test_engines_take_the_same_broadcast_with_no_rank_offset(
    drivers, newer, tensors, monkeypatch, near
):
    """The first `near` ranks to come are on the sender's device, and map its buffer."""
    places, attach = iter(["here"] * near + ["there"] * 3), mock.Mock(wraps=shared_memory.attach)

    def domain(_):
        return "here" if "sender" in threading.current_thread().name else next(places)

    monkeypatch.setattr(shared_memory, "domain", domain)
    monkeypatch.setattr(shared_memory, "attach", attach)
    monkeypatch.setattr(weight_transfer, "BUFFER_BYTES", 30_000)  # Some tensors are larger.
    sender = WeightSender(3, timeout=60)
    offer = sender.send(tensors)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda driver: driver.update_weights(offer, "both"), drivers))
    sender.wait()
    assert_all_serve(drivers, newer, "both")
    assert attach.call_count == near


def test_more_ranks_than_receivers_are_refused(drivers, tensors):
    sender = WeightSender(1, timeout=60)
    offer = sender.send(tensors)
    with pytest.raises(WeightUpdateError, match="2 ranks do not fit among the 1 receivers"):
        drivers[0].update_weights(offer)
    taken = f"{broadcast._standing_offer(sender._store).id}/receivers"
    sender._store.add(taken, 1)  # as a rank of another engine would
    with pytest.raises(WeightUpdateError, match="more ranks came than the sender's 1 receivers"):
        drivers[1].update_weights(offer)
    broadcast.withdraw(sender._store)
    with pytest.raises(WeightUpdateError, match="0 of its 1 receivers came"):
        sender.wait()


def test_servers_take_tensors_that_live_only_until_the_next(drivers, urls, newer, tensors):
    def gathered():
        for name, tensor in tensors.items():
            yield name, (whole := tensor.double())
            whole.fill_(torch.nan)

    metadata = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
    WeightSender(3, timeout=60).update_servers(urls, gathered(), "streamed", KEY, metadata)
    assert_all_serve(drivers, newer, "streamed")


def test_a_failure_anywhere_leaves_every_server_as_it_was(
    drivers, urls, checkpoint, newer, tensors, monkeypatch
):
    def refuse(*_):
        raise WeightUpdateError("this one has no memory")

    def broken():
        yield NORM, tensors[NORM]
        raise KeyError("the trainer's own")

    sender, norm = WeightSender(3, timeout=60), [(NORM, "float32", [72])]
    for cause, arguments in {
        "2 ranks in all, but receivers is 3": (urls[0], tensors, None, KEY),
        "named twice": (urls[1:] * 3, tensors, None, KEY),
        "begins with http": (["127.0.0.1"], tensors, None, KEY),
        "pass api_key": (urls, tensors),
        "holds NaN": (urls, {NORM: tensors[NORM] * torch.nan}, None, KEY),
        r"\[72\] next, but model.norm.weight \[3\] came": (
            (urls, {NORM: torch.ones(3)}, None, KEY, norm)
        ),
        "but nothing came": (urls, {}, None, KEY, norm),
        "b is not in the metadata": (
            urls,
            {NORM: torch.ones(72), "b": torch.ones(1)},
            None,
            KEY,
            norm,
        ),
        "a version is a line of text.*0 of 2 servers": (urls, tensors, "\n", KEY),
    }.items():
        with pytest.raises(WeightUpdateError, match=cause):
            sender.update_servers(*arguments)
    with pytest.raises(KeyError, match="the trainer's own"):
        sender.update_servers(urls, broken(), None, KEY, norm * 2)
    with monkeypatch.context() as patch:
        patch.setattr(drivers[1].engine.updates, "stage", refuse)
        with pytest.raises(WeightUpdateError, match=f"^{urls[1]}: this one has no memory"):
            sender.update_servers(urls, tensors, None, KEY)
    assert_all_serve(drivers, checkpoint, "default")

    sender.update_servers(urls, tensors, "at last", KEY)
    assert_all_serve(drivers, newer, "at last")
