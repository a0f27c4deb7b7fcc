"""The process that holds a private Ray. `private.py` runs this file as a script.

It prints the cluster's address, waits for its parent to let go or die, and then removes every
process and file of the cluster. Ray's own processes end with it if it is killed itself.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import sys
from unittest import mock

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

PR_SET_CHILD_SUBREAPER = 36


def main(folder: str, parent: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if sys.platform == "linux":
        # Workers whose raylet has died become our children, where we can find and reap them.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Standard output is the pipe to the parent, and must carry the address alone.
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        print(start_ray(folder), file=to_parent, flush=True)
        # The end of input would be enough, but a fork of the parent may hold the pipe open.
        while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
            pass
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # nothing is left that could need a slower exit


def start_ray(folder: str) -> str:
    parameters = RayParams(
        temp_dir=folder,
        resources={"TPU": 0},  # Ray asks a metadata server about any TPU that it finds
        no_monitor=True,  # the autoscaler
        include_dashboard=False,
        dashboard_agent_listen_port=0,  # any: the usual one is for a cluster that takes jobs
    )
    # Even without a dashboard, Ray starts an API server that asks cloud metadata addresses where
    # it runs. Should a later Ray rename the method, patching fails and nothing starts.
    with mock.patch.object(Node, "start_api_server"):
        node = Node(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    return node.gcs_address


def kill_descendants() -> None:
    """SIGKILL, since nothing is worth saving, and a stopped worker would ignore anything else."""
    for _ in range(10):  # one may have forked meanwhile
        if not (descendants := psutil.Process().children(recursive=True)):
            return
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=2)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
