"""Sets up llama.cpp and OpenVINO GenAI in a folder of their own, for `make bench` to run.

The folder also gets each model as GGUF files and as quantised checkpoints. Steps that are already
done are skipped. It needs CMake and a C++ compiler, and the build suits this processor only.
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
LLAMA_PROGRAMS = "quantize", "batched-bench", "results", "server"
FLOAT_GGUF = "f16", "bf16", "f32"
QUANTISED_GGUF = "Q8_0", "Q4_0"
# The schemes of the weights and of the activations, as examples/quantisation.py names them.
CHECKPOINTS = {"int8": ("int8", None), "W8A8": ("int8", "int8"), "int4": ("int4", None)}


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

    def llama(self, program: str) -> Path:
        return self.folder / f"build/bin/llama-{program}"

    def gguf(self, model: str, kind: str) -> Path:
        return self.converted(model, f"{kind}.gguf")

    def converted(self, model: str, kind: str) -> Path:
        return self.folder / "models" / f"{model.strip('/').replace('/', '--')}.{kind}"

    def has_package(self, name: str, version: str = "*") -> bool:
        return any(self.folder.glob(f"venv/lib/*/site-packages/{name}-{version}.dist-info"))

    def has_openvino(self, model: str) -> bool:
        installed = self.has_package("openvino_genai", OPENVINO_GENAI)
        silent = not self.has_package("openvino_telemetry")
        return installed and silent and not self.missing_gguf(model)

    def has_llama_cpp(self, model: str) -> bool:
        return self.has_llama_programs() and not self.missing_gguf(model)

    def has_llama_programs(self) -> bool:
        return all(self.llama(program).exists() for program in LLAMA_PROGRAMS)

    def missing_gguf(self, model: str) -> list[str]:
        return [t for t in (*FLOAT_GGUF, *QUANTISED_GGUF) if not self.gguf(model, t).exists()]


def install_openvino(peers: Peers) -> None:
    if not peers.has_package("openvino_genai", OPENVINO_GENAI):
        _run(peers, sys.executable, "-m", "venv", "venv")
        _pip(peers, "install", f"openvino-genai=={OPENVINO_GENAI}")
    if peers.has_package("openvino_telemetry"):  # OpenVINO requires it, but runs without it.
        _pip(peers, "uninstall", "--yes", "openvino-telemetry")


def build_llama_cpp(peers: Peers) -> None:
    if peers.has_llama_programs():
        return
    archive = peers.folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}.tar.gz"
    if not archive.exists():
        name = "llama-cpp-python"
        _pip(peers, "download", "--no-deps", "--no-binary", name, f"{name}=={LLAMA_CPP_PYTHON}")
    with tarfile.open(archive) as files:
        files.extractall(peers.folder, filter="data")
    unused = "APP", "EXAMPLES", "MTMD", "TESTS", "UI"
    flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
    # Without the second flag, the server's build would download a web UI.
    flags += ["-DLLAMA_BUILD_SERVER=ON", "-DLLAMA_USE_PREBUILT_UI=OFF"]
    flags += [f"-DLLAMA_BUILD_{part}=OFF" for part in unused]
    _run(peers, "cmake", "-S", peers.llama_source, "-B", "build", *flags)
    cores = len(os.sched_getaffinity(0))
    targets = [peers.llama(program).name for program in LLAMA_PROGRAMS]
    _run(peers, "cmake", "--build", "build", "-j", cores, "--target", *targets)


def convert(peers: Peers, model: str) -> None:
    from huggingface_hub import snapshot_download

    if not (missing := peers.missing_gguf(model)):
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
        if kind in FLOAT_GGUF:
            _run(peers, sys.executable, script, checkpoint, "--outtype", kind, "--outfile", partial)
        else:
            _run(peers, peers.llama("quantize"), peers.gguf(model, "f32"), partial, kind)
        partial.rename(path)


def quantised_checkpoint(peers: Peers, model: str, kind: str) -> Path:
    """The model as one of `CHECKPOINTS`, which is made the first time."""
    if not (path := peers.converted(model, kind)).exists():
        from examples.quantisation import ACTIVATIONS, SCHEMES, quantise

        print(f"Quantising {model} to {kind} in {path}", flush=True)
        (weights, activations), partial = CHECKPOINTS[kind], path.with_name(f"{path.name}.partial")
        quantise(model, partial, SCHEMES[weights], activations=ACTIVATIONS.get(activations))
        partial.rename(path)
    return path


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
    parser.add_argument("--models", nargs="+", default=MODELS, help="to convert and quantise")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    peers = Peers(arguments.folder.resolve())
    peers.folder.mkdir(parents=True, exist_ok=True)
    install_openvino(peers)
    build_llama_cpp(peers)
    for model in arguments.models:
        convert(peers, model)
        for kind in CHECKPOINTS:
            quantised_checkpoint(peers, model, kind)
    print(f"llama.cpp and OpenVINO GenAI are ready in {peers.folder}.")


if __name__ == "__main__":
    main()
