"""The Makefile's commands suit any number of GPUs, and test the versions that are allowed."""

import re
import shlex
import subprocess
from pathlib import Path


def last_command(target):
    make = ["make", "--dry-run", "--no-print-directory", target]
    script = subprocess.check_output(make, cwd=Path(__file__).parents[1], text=True)
    return shlex.split(script.replace("\\\n", "").splitlines()[-1])


def test_the_demo_asks_for_no_gpu():
    words = last_command("demo")
    assert words[words.index("--device") + 1] == "cpu"


def test_only_the_gpu_tests_see_gpus():
    assert "CUDA_VISIBLE_DEVICES=" in last_command("test")
    assert "CUDA_VISIBLE_DEVICES=" not in last_command("test-gpu")


def test_the_transformers_that_is_tested_as_the_oldest_is_the_oldest_that_is_allowed():
    root = Path(__file__).parents[1]
    (oldest,) = re.findall(r"transformers>=([\d.]+)", (root / "pyproject.toml").read_text())
    assert f"transformers=={oldest}.0 " in (root / "Makefile").read_text()


def test_the_tritons_that_are_tested_begin_with_the_oldest_that_is_allowed():
    root = Path(__file__).parents[1]
    (oldest,) = re.findall(r"triton>=([\d.]+)", (root / "pyproject.toml").read_text())
    assert f"OTHER_TRITONS := {oldest}.0 " in (root / "Makefile").read_text()


def test_a_whole_run_must_check_every_kernel():
    assert "--every-kernel" in last_command("test")
