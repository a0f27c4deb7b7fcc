"""The package as users get it: installed away from the checkout, and run by its command."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.integration.clusters import ROOT

MAIN_JOB = "--tensor-parallel-size 2 --top-k 5 --seed 123 --logprobs 5 --return-sampling-mask"


def install(requirement, target):
    options = [
        "--quiet",
        "--no-compile",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        target,
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
    return {p.relative_to(target): p.read_bytes() for p in target.glob("tokenshard/**/*.py")}


def test_a_wheel_and_a_git_url_install_the_same_package_which_runs_the_main_job(
    smollm, device, tmp_path
):
    if device == "cpu" and smollm.workers[0].device != "cpu":
        pytest.skip("the expected tokens come from a GPU on this machine")
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "tokenshard", source / "tokenshard", ignore=shutil.ignore_patterns("__py*")
    )
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init", "-q"], ["add", "."], ["commit", "-qm", "package"]:
        subprocess.run([*git, *arguments], cwd=source, check=True)
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True)

    site = tmp_path / "from-wheel"
    files = install(next(tmp_path.glob("*.whl")), site)
    assert files == install(f"git+{source.as_uri()}", tmp_path / "from-git")
    assert len(files) == len(list(ROOT.glob("tokenshard/**/*.py")))

    prompt = "The capital of France is"
    command = [site / "bin" / "tokenshard", "generate", smollm.config.model, *MAIN_JOB.split()]
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    shown = subprocess.check_output(
        [*command, "--prompt", prompt], env=environment, cwd=site, text=True
    )

    params = {"top_k": 5, "seed": 123, "logprobs": 0, "return_sampling_mask": True}
    choice = smollm.generate(prompt, params)[0].outputs[0]
    assert shown.startswith(prompt + choice.text)
    rows = [line for line in shown.splitlines() if "%" in line]
    for row, logprob, mask in zip(
        rows, choice.logprobs.logprobs, choice.sampling_mask, strict=True
    ):
        assert f"{logprob:.4f}" in row
        assert ", ".join(map(str, mask)) in row
    assert list(site.glob("tokenshard/workers/__pycache__/worker.*"))  # the installed copy ran
