"""The Ray that Tokenshard starts when there is no cluster."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import pytest
import ray
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

from tests.integration.clusters import ROOT, SAME_CACHE
from tests.integration.host import running_host
from tests.integration.processes import assert_ended, assert_on_loopback, eventually, family
from tests.integration.scripted import InOrderActor, plan, worker_setup
from tokenshard.api.errors import ConfigError, EngineError
from tokenshard.executors.placement import cluster_is_present
from tokenshard.executors.ray import RayExecutor, private, ranks
from tokenshard.executors.ray.connection import connect


def test_it_keeps_to_loopback_and_to_itself_and_dies_with_a_killed_host(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_"))}
    temp = Path(tempfile.mkdtemp(dir="/tmp"))
    environment |= SAME_CACHE | {"HOME": str(tmp_path), "TMPDIR": str(temp)}
    with running_host("thread", environment) as (host, report):
        members = family(host.pid)
        assert set(report["workers"]) < {process.pid for process in members}
        assert_on_loopback(members)
        # This is the process that would ask cloud metadata addresses where it is.
        assert not [p for p in members if any("dashboard.py" in part for part in p.cmdline())]
        assert report["after"] == report["before"]
        assert list(temp.glob("tokenshard-*"))

        with grpc.insecure_channel(report["address"], [("grpc.enable_http_proxy", 0)]) as channel:
            keys = gcs_service_pb2_grpc.InternalKVGcsServiceStub(channel)
            with pytest.raises(grpc.RpcError) as refusal:
                keys.InternalKVKeys(gcs_service_pb2.InternalKVKeysRequest(), timeout=10)
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED

        host.kill()
        assert_ended(process.pid for process in members)
        assert host.stdout.read() == b""
    assert not list(tmp_path.iterdir())
    assert not list(temp.glob("tokenshard-*"))
    shutil.rmtree(temp)


@pytest.mark.slow
def test_it_is_shared_keeps_off_standard_output_and_survives_a_shutdown(monkeypatch, capfd):
    monkeypatch.setattr(ranks, "RankActor", InOrderActor)
    before, printed = set(family(None)), []

    def has_spoken():
        printed.append(capfd.readouterr())
        errors = "".join(part.err for part in printed)
        return "A worker died" in errors and "a worker's chatter" in errors

    with connect():  # its first user, which leaves first
        executor = RayExecutor(worker_setup(device="cpu"))
        assert sum(process.name() == "raylet" for process in set(family(None)) - before) == 1
    executor.launch(plan(1))
    assert len(executor.collect()) == 1

    os.kill(executor.workers[0].pid, signal.SIGKILL)  # Ray has things to say about this
    eventually(has_spoken)

    ray.shutdown()
    with pytest.raises(EngineError, match="Ray was shut down"):
        executor.check_health()
    executor.close()
    assert set(family(None)) <= before
    assert not any(part.out for part in [*printed, capfd.readouterr()])


def test_a_ray_that_cannot_start_gives_its_reason(monkeypatch):
    before = set(family(None))
    monkeypatch.setenv("RAY_ROTATION_MAX_BYTES", "plenty")
    with pytest.raises(EngineError, match=r"(?s)could not start a private Ray: .*'plenty'"):
        private.PrivateRay()
    assert set(family(None)) <= before


def test_a_ray_that_lacks_an_internal_is_refused_before_anything_starts(monkeypatch):
    before = set(family(None))
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    cause = rf"Ray {ray.__version__} has no .*start_api_server.* Call ray.init\(\) before"
    with pytest.raises(ConfigError, match=cause), connect():
        pass
    assert set(family(None)) <= before


def test_only_opening_a_connection_uses_rays_internals():
    private_name = re.compile(r"\bray(\.\w+)*\._[a-z]|_context\(\)\.(worker\b|_)")
    users = {p.name for p in ROOT.glob("tokenshard/**/*.py") if private_name.search(p.read_text())}
    assert users == {"guest.py", "private_node.py"}


@pytest.fixture
def dead_address():
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_an_address_that_does_not_answer_is_refused_at_once(monkeypatch, dead_address):
    monkeypatch.setenv("RAY_ADDRESS", dead_address)
    assert cluster_is_present()
    with pytest.raises(ConfigError, match=f"at {dead_address}: nothing answers"), connect():
        pass


def test_what_a_dead_cluster_left_behind_is_no_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")  # for `ray job submit` only
    assert not cluster_is_present()
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        (tmp_path / "ray" / "ray_current_cluster").write_text(address)
        assert not cluster_is_present()


def test_looking_for_a_cluster_does_not_import_ray():
    check = (
        "import sys; from tokenshard.executors.placement import cluster_is_present; "
        "sys.exit(cluster_is_present() or 'ray' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
