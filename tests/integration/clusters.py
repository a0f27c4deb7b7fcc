"""A cluster from `ray start`, as an operator would have, that keeps to loopback."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import ray
from ray._private import services, state
from ray._private.utils import set_kill_on_parent_death_linux
from ray.util.placement_group import placement_group_table

from tests.integration.processes import eventually, kill_family

ROOT = Path(__file__).parents[2]
# For processes with another home folder, which would otherwise compile every kernel again.
SAME_CACHE = {"XDG_CACHE_HOME": platformdirs.user_cache_dir()}
RAY = [sys.executable, "-m", "ray.scripts.scripts"]

# `ray start --address` refuses to add a node to a cluster on loopback.
SECOND_NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

address, gpus = sys.argv[1:]
node = Node(RayParams(gcs_address=address, num_cpus=2, num_gpus=int(gpus),
                      dashboard_agent_listen_port=0), shutdown_at_exit=False)
print(node.node_id, flush=True)
sys.stdin.read()
raylet = node.all_processes["raylet"][0].process
raylet.terminate()  # so that it signs off, and the head need not wait to miss it
raylet.wait(30)
node.kill_all_processes(check_alive=False, wait=True)
"""


class SharedCluster:
    """A head node of two CPUs with a job server. Tests reach it through a connection of theirs."""

    def __init__(self, stack, takes_jobs=True, cpus=2, gpus=None, **variables):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # short, for the sockets
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        # Unless this file is in its home folder, a head asks cloud metadata addresses about itself.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.token = secrets.token_hex(32)
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            **SAME_CACHE,
            "HOME": str(self.folder),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # for the report that reports are off
            "RAY_enable_metrics_collection": "0",
            **variables,
        }
        ports = ["port", "dashboard-port", "dashboard-agent-listen-port"]
        ports += ["min-worker-port", "max-worker-port"]
        options = [f"--num-cpus={cpus}", *(f"--{port}=0" for port in ports)]
        if gpus:
            options.append(f"--num-gpus={gpus}")
        if not takes_jobs:  # The job server is nine more processes, which Ray 2.55 gives 30 s.
            options.append("--include-dashboard=false")
        log = self.folder / "head.log"
        head = subprocess.Popen(
            [*RAY, "start", "--head", "--block", *options],
            env=self.environment,
            cwd=self.folder,
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
            preexec_fn=set_kill_on_parent_death_linux,
        )
        stack.callback(kill_family, head)
        self.pid = head.pid
        announced = self.folder / "ray" / "ray_current_cluster"
        eventually(lambda: head.poll() is not None or _read(announced), timeout=120)
        assert head.poll() is None, log.read_text()
        self.address = _read(announced)

    def job(self, command, *arguments, cwd=None):
        """Run `ray job COMMAND`, and return what it printed."""
        server = f"http://{services.get_webui_url_from_internal_kv()}"
        done = subprocess.run(
            [*RAY, "job", command, f"--address={server}", *map(str, arguments)],
            env=self.environment | {"no_proxy": "*"},
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextlib.contextmanager
    def second_node(self, gpus=0, **environment):
        """A node of two more CPUs, and its id."""
        with subprocess.Popen(
            [sys.executable, "-c", SECOND_NODE, self.address, str(gpus)],
            env=self.environment | environment,
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as node:
            yield node.stdout.readline().strip()
        eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, timeout=60)


def _read(path):
    return path.read_text() if path.exists() else ""


def live_actors(class_name=""):
    """Ray's records of the actors whose class has this in its name. A job server's are left out."""
    return [
        actor
        for actor in state.actors().values()
        if actor["State"] != "DEAD"
        and class_name in actor["ActorClassName"]
        and actor["ActorClassName"] not in ("JobSupervisor", "_StatsActor")
    ]


def live_groups():
    return [group for group in placement_group_table().values() if group["state"] != "REMOVED"]


def assert_nothing_is_left(timeout=15.0):
    eventually(lambda: not live_actors() and not live_groups(), timeout)
