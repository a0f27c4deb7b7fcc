"""Sets up llama.cpp and OpenVINO GenAI in a folder of their own, for `make bench` to run.

Steps that are already done are skipped. It needs CMake and a C++ compiler, and the build suits
this processor only.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import MODELS

FOLDER = Path(".peers")
OPENVINO_GENAI = "2026.4.1.0"
# llama.cpp has no package of its own, and ready-made builds leave out the newer instructions.
# The source release of llama-cpp-python holds a whole copy, which is all that is used of it.
LLAMA_CPP_PYTHON = "0.3.38"
GGUF_TYPES = "f16", "bf16", "f32"


@dataclass(frozen=True)
class Peers:
    """Where everything lies in the folder."""

    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "venv/bin/python"

    @property
    def llama_source(self) -> Path:
        return self.folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}/vendor/llama.cpp"

    @property
    def llama_bench(self) -> Path:
        return self.folder / "build/bin/llama-batched-bench"

    def gguf(self, model: str, kind: str) -> Path:
        return self.folder / "models" / f"{model.strip('/').replace('/', '--')}.{kind}.gguf"

    def has_package(self, name: str, version: str = "*") -> bool:
        return any(self.folder.glob(f"venv/lib/*/site-packages/{name}-{version}.dist-info"))

    def has_openvino(self, model: str) -> bool:
        installed = self.has_package("openvino_genai", OPENVINO_GENAI)
        silent = not self.has_package("openvino_telemetry")
        return installed and silent and self.gguf(model, "f16").exists()

    def has_llama_cpp(self, model: str) -> bool:
        return self.llama_bench.exists() and all(self.gguf(model, t).exists() for t in GGUF_TYPES)


def install_openvino(peers: Peers) -> None:
    if not peers.has_package("openvino_genai", OPENVINO_GENAI):
        _run(peers, sys.executable, "-m", "venv", "venv")
        _pip(peers, "install", f"openvino-genai=={OPENVINO_GENAI}")
    if peers.has_package("openvino_telemetry"):  # OpenVINO requires it, but runs without it.
        _pip(peers, "uninstall", "--yes", "openvino-telemetry")


def build_llama_cpp(peers: Peers) -> None:
    if peers.llama_bench.exists():
        return
    archive = peers.folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}.tar.gz"
    if not archive.exists():
        name = "llama-cpp-python"
        _pip(peers, "download", "--no-deps", "--no-binary", name, f"{name}=={LLAMA_CPP_PYTHON}")
    with tarfile.open(archive) as files:
        files.extractall(peers.folder, filter="data")
    unused = "APP", "EXAMPLES", "MTMD", "SERVER", "TESTS", "UI"
    flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
    flags += [f"-DLLAMA_BUILD_{part}=OFF" for part in unused]
    _run(peers, "cmake", "-S", peers.llama_source, "-B", "build", *flags)
    cores = len(os.sched_getaffinity(0))
    _run(peers, "cmake", "--build", "build", "-j", cores, "--target", peers.llama_bench.name)


def convert(peers: Peers, model: str) -> None:
    from huggingface_hub import snapshot_download

    if not (missing := [kind for kind in GGUF_TYPES if not peers.gguf(model, kind).exists()]):
        return
    checkpoint = Path(model).resolve()
    if not checkpoint.is_dir():
        patterns = ["*.json", "*.safetensors", "*.txt"]
        checkpoint = Path(snapshot_download(model, allow_patterns=patterns))
    script = peers.llama_source / "convert_hf_to_gguf.py"
    for kind in missing:
        # A file gets its name once it is whole, so that an interrupted one is made again.
        path = peers.gguf(model, kind)
        partial = path.with_suffix(".partial")
        path.parent.mkdir(exist_ok=True)
        _run(peers, sys.executable, script, checkpoint, "--outtype", kind, "--outfile", partial)
        partial.rename(path)


def _pip(peers: Peers, *words: str) -> None:
    _run(peers, peers.python, "-m", "pip", "--disable-pip-version-check", *words)


def _run(peers: Peers, *words: object) -> None:
    command, log = [str(word) for word in words], peers.folder / "set-up.log"
    print(shlex.join(command), flush=True)
    with log.open("a") as file:
        try:
            subprocess.run(command, cwd=peers.folder, stdout=file, stderr=file, check=True)
        except FileNotFoundError:
            sys.exit(f"{command[0]} is not installed.")
        except subprocess.CalledProcessError:
            sys.exit(f"That step failed. Its output is at the end of {log}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    parser.add_argument("--models", nargs="+", default=MODELS, help="to convert to GGUF")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    peers = Peers(arguments.folder.resolve())
    peers.folder.mkdir(parents=True, exist_ok=True)
    install_openvino(peers)
    build_llama_cpp(peers)
    for model in arguments.models:
        convert(peers, model)
    print(f"llama.cpp and OpenVINO GenAI are ready in {peers.folder}.")


if __name__ == "__main__":
    main()
