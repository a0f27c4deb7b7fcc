"""Runs a client's program in a process of its own, which knows of no service but ours."""

import json
import subprocess
from pathlib import Path

NO_TELEMETRY = {
    **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "DO_NOT_TRACK"), "1"),
}


def run_program(python, program, arguments, home, **variables):
    """Returns the JSON on the last line that it prints."""
    command = [python, Path(__file__).with_name(program), *arguments]
    # The user's own environment may hold keys, proxies and addresses of real services.
    environment = NO_TELEMETRY | {"HOME": str(home)} | variables
    done = subprocess.run(
        command, env=environment, cwd=home, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])
