"""Watching the processes that a test starts."""

import contextlib
import ipaddress
import time

import psutil


def eventually(condition, timeout=30.0):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.05)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_ended(pids, timeout=15.0):
    pids = list(pids)
    assert pids
    eventually(lambda: not any(map(is_running, pids)), timeout)


def family(pid):
    """A process and all of its descendants."""
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def kill_family(popen):
    members = family(popen.pid) if popen.poll() is None else []
    for process in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    popen.wait()
    eventually(lambda: not any(is_running(process.pid) for process in members))


def assert_on_loopback(processes):
    """No socket of these processes is bound or connected to any other address."""
    hosts = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for socket in process.net_connections("inet"):
                hosts |= {ipaddress.ip_address(e.ip) for e in (socket.laddr, socket.raddr) if e}
    assert hosts
    assert [h for h in hosts if not (getattr(h, "ipv4_mapped", None) or h).is_loopback] == []
