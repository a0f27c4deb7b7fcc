"""A real model on a cluster that someone else started: from Python, and as a job."""

import json
import shutil
import subprocess
import sys

import pytest
import ray
from ray.util.placement_group import placement_group_table
from safetensors.torch import load_file, save_file

from tests.integration import workload
from tests.integration.clusters import ROOT, assert_nothing_is_left, live_actors
from tests.integration.processes import assert_ended, eventually
from tokenshard import Driver, Placement
from tokenshard.api.errors import ConfigError

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.slow
def test_a_failed_load_and_a_close_both_leave_the_cluster_free(checkpoint, device, tmp_path):
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    weights = load_file(damaged / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, damaged / "model.safetensors")
    groups_before = len(placement_group_table())
    whole_cluster = Placement(cpus_per_worker=2)

    def start(model):
        return Driver(workload.config(model, device, placement_timeout=5), placement=whole_cluster)

    with pytest.raises(ConfigError, match=r"model\.norm\.weight") as raised:
        start(str(damaged))
    assert "Traceback" not in str(raised.value)
    assert_nothing_is_left(timeout=0)
    with start(checkpoint) as driver:
        workload.assert_as_expected(workload.run(driver), checkpoint, device)
    assert_nothing_is_left(timeout=0)
    assert len(placement_group_table()) == groups_before + 2
    assert ray.is_initialized()


@pytest.mark.slow
def test_the_example_orchestrator_runs_two_drivers_inside_actors(cluster, checkpoint):
    command = [sys.executable, ROOT / "examples" / "orchestrator.py", checkpoint]
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    log = subprocess.check_output(command, env=environment, text=True, timeout=180)
    replicas = [line.split(":")[0] for line in log.splitlines() if line.startswith("replica ")]
    assert replicas == ["replica 0"] * 2 + ["replica 1"] * 2


def generate_command(checkpoint, device, folder, size, copies=1, **params):
    """A job that writes copies of the workload's first request to out.jsonl."""
    params |= {"seed": 1, "top_k": 5, "max_tokens": 6, "ignore_eos": True}
    request = {"token_ids": workload.PROMPTS[0], "sampling_params": params}
    (folder / "in.jsonl").write_text((json.dumps(request) + "\n") * copies)
    files = ["--input", folder / "in.jsonl", "--output", folder / "out.jsonl"]
    engine = ["--device", device, "--tensor-parallel-size", size, "--return-sampling-mask"]
    return ["--", "python", "-m", "tokenshard", "generate", checkpoint, *files, *engine]


def assert_first_reply(checkpoint, device, folder):
    [choice] = json.loads((folder / "out.jsonl").read_text().splitlines()[0])["choices"]
    [reference] = workload.expected(checkpoint, device)[0].outputs
    assert choice["token_ids"] == reference.token_ids
    assert choice["sampling_mask"] == reference.sampling_mask.tolist()


@pytest.mark.slow
def test_the_installed_package_runs_as_a_job_to_its_end(cluster, checkpoint, device, tmp_path):
    cluster.job("submit", *generate_command(checkpoint, device, tmp_path, size=2))
    assert_first_reply(checkpoint, device, tmp_path)


WHERE = """
import pathlib, tokenshard

class Where:
    def __call__(self, scores, params, history, position):
        if not (note := pathlib.Path(params.extra_args["note"])).exists():
            note.write_text(tokenshard.__file__)
        return scores
"""


def test_a_working_directory_runs_as_a_job_and_stops_clean(cluster, checkpoint, device, tmp_path):
    project, note = tmp_path / "project", tmp_path / "note"
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "tokenshard", project / "tokenshard", ignore=caches)
    (project / "where.py").write_text(WHERE)
    options = ["--runtime-env", ROOT / "configs" / "ray-runtime-env.yaml"]  # has `working_dir: .`
    options += ["--no-wait", f"--submission-id=long-{device}"]
    params = {"extra_args": {"note": str(note)}}
    command = generate_command(checkpoint, device, tmp_path, size=1, copies=200_000, **params)
    cluster.job("submit", *options, *command, "--logits-processors=where:Where", cwd=project)
    try:
        output = tmp_path / "out.jsonl"
        eventually(lambda: output.exists() and b"\n" in output.read_bytes(), timeout=180)
        [worker] = [actor["Pid"] for actor in live_actors("RankActor")]
    finally:
        cluster.job("stop", f"long-{device}")
    assert_ended([worker])
    assert note.read_text().startswith(str(cluster.folder))  # the workers ran the shipped copy
    assert_first_reply(checkpoint, device, tmp_path)
