"""The engines that take turns on the workloads. None of them runs outside its own turn."""

import dataclasses
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from benchmarks.engine_process import openvino_cache_type
from benchmarks.figures import OURS
from benchmarks.peers import GGUF_TYPES, LLAMA_CPP_PYTHON, OPENVINO_GENAI, Peers
from benchmarks.workloads import ROLLOUTS, Workload
from tokenshard import __version__
from tokenshard.utils import cdiv

Settings = dict[str, str]

ROOT = Path(__file__).parents[1]
_FIRST_RUN = dataclasses.replace(ROLLOUTS, prompts=1, prompt_tokens=16, new_tokens=2)
_LLAMA_CACHE_STEP = 256  # llama.cpp gives each sequence a multiple of this many positions


class Engine(ABC):
    name: ClassVar[str]
    PRECISIONS: ClassVar[Sequence[str]]
    OTHER_OPTIONS: ClassVar[Mapping[str, Sequence[str]]] = {}

    def __init__(self, model: str, peers: Peers, threads: int) -> None:
        self.model, self.peers, self.threads = model, peers, threads
        self.options = {"precision": self.PRECISIONS, **self.OTHER_OPTIONS}
        self._processes: dict[str, Process] = {}

    @abstractmethod
    def seconds(self, settings: Settings, workload: Workload, repeat: str) -> float: ...

    @abstractmethod
    def version(self) -> str: ...

    def is_set_up(self) -> bool:
        return True

    def precisions(self) -> Sequence[str]:
        """Those that it has on this processor."""
        return self.PRECISIONS

    def caveat(self, workload: Workload) -> str | None:
        """How its work differs from Tokenshard's."""
        return None

    def close(self) -> None:
        for process in self._processes.values():
            process.close()


class Resident(Engine):
    """An engine that stays loaded between its turns, in one process for each choice of settings."""

    def seconds(self, settings: Settings, workload: Workload, repeat: str) -> float:
        return _seconds(self._process(settings), workload, repeat)

    def _python_and_model(self) -> tuple[str, str]:
        return sys.executable, self.model

    def _process(self, settings: Settings) -> "Process":
        python, model = self._python_and_model()
        arguments = json.dumps({"model": model, "threads": self.threads, "settings": settings})
        if arguments not in self._processes:
            command = [python, "-m", "benchmarks.engine_process", type(self).__name__, arguments]
            self._processes[arguments] = Process(self.name, command)
            _seconds(self._processes[arguments], _FIRST_RUN, "first")  # It pages the weights in.
        return self._processes[arguments]


class Tokenshard(Resident):
    name, PRECISIONS = OURS, ("float32", "bfloat16")

    def version(self) -> str:
        return __version__

    def save_logits(self, settings: Settings, tokens: int, path: Path) -> None:
        self._process(settings).call("save_logits", tokens=tokens, path=str(path))


class Transformers(Resident):
    name, PRECISIONS = "transformers", ("float32", "bfloat16")

    def version(self) -> str:
        return importlib.metadata.version("transformers")


class OpenVINO(Resident):
    name, PRECISIONS = "OpenVINO GenAI", ("f32", "bf16", "f16")
    OTHER_OPTIONS: ClassVar = {"cache": ("f16", "f32")}

    def version(self) -> str:
        return OPENVINO_GENAI

    def is_set_up(self) -> bool:
        return self.peers.has_openvino(self.model)

    def precisions(self) -> Sequence[str]:
        """It is asked, because it computes in float32 when given a type that it does not have."""
        script = "import openvino\n"
        script += "print(*openvino.Core().get_property('CPU', 'OPTIMIZATION_CAPABILITIES'))"
        native = _output(self.name, [self.peers.python, "-c", script]).split()
        names = {"f32": "FP32", "bf16": "BF16", "f16": "FP16"}
        return [precision for precision in self.PRECISIONS if names[precision] in native]

    def seconds(self, settings: Settings, workload: Workload, repeat: str) -> float:
        return super().seconds(
            settings | {"cache": openvino_cache_type(settings)}, workload, repeat
        )

    def caveat(self, workload: Workload) -> str | None:
        return f"{self.name} returns no top logprobs or masks." if workload.sampled else None

    def _python_and_model(self) -> tuple[str, str]:
        # It reads only this type of GGUF file, whatever it then computes in.
        return str(self.peers.python), str(self.peers.gguf(self.model, "f16"))


class LlamaCpp(Engine):
    """Its own benchmark program, which loads, warms up and exits in each turn."""

    name, PRECISIONS = "llama.cpp", GGUF_TYPES
    OTHER_OPTIONS: ClassVar = {"flash attention": ("on", "off")}

    def version(self) -> str:
        return f"as in llama-cpp-python {LLAMA_CPP_PYTHON}"

    def is_set_up(self) -> bool:
        return self.peers.has_llama_cpp(self.model)

    def seconds(self, settings: Settings, workload: Workload, repeat: str) -> float:
        prompts, length = workload.prompts, workload.prompt_tokens
        steps = workload.new_tokens - 1  # The first token comes from the prefill.
        if workload.n == 1:
            return self._times(settings, prompts, length, steps)["t"]
        # It shares one prompt or none. So that a prompt's samples are charged one prefill, the
        # prefill is timed in one run and the decoding in another.
        prefill = self._times(settings, prompts, length, 1)["t_pp"]
        return prefill + self._times(settings, prompts * workload.n, length, steps, "-pps")["t_tg"]

    def caveat(self, workload: Workload) -> str | None:
        also = ", and returns no logprobs or masks" if workload.sampled else ""
        return f"{self.name} stops at the logits: it picks no tokens{also}."

    def _times(
        self, settings: Settings, sequences: int, length: int, steps: int, *flags: str
    ) -> dict[str, float]:
        options = {
            "--model": self.peers.gguf(self.model, settings["precision"]),
            "--flash-attn": settings["flash attention"],
            "--threads": self.threads,
            "--ctx-size": sequences * cdiv(length + steps, _LLAMA_CACHE_STEP) * _LLAMA_CACHE_STEP,
            "-npl": sequences,
            "-npp": length,
            "-ntg": steps,
            "--output-format": "jsonl",
        }
        words = [word for pair in options.items() for word in pair]
        output = _output(self.name, [self.peers.llama_bench, *words, *flags])
        (line,) = (line for line in output.splitlines() if '"t_pp"' in line)
        return json.loads(line[line.index("{") :])


ENGINES: dict[str, type[Engine]] = {
    "tokenshard": Tokenshard,
    "llama.cpp": LlamaCpp,
    "openvino": OpenVINO,
    "transformers": Transformers,
}


class Process:
    """A child that is suspended between calls, so that its idle threads cannot spin."""

    def __init__(self, name: str, command: Sequence[str]) -> None:
        self._name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        # The kernel ends a suspended process group whose parent has died, so none is left behind.
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=_environment(),
            process_group=0,
        )

    def call(self, method: str, **arguments: Any) -> Any:
        self._child.send_signal(signal.SIGCONT)
        print(json.dumps([method, arguments]), file=self._child.stdin, flush=True)
        if not (answer := self._child.stdout.readline()):
            self._log.seek(0)
            raise _failure(self._name, self._log.read())
        self._child.send_signal(signal.SIGSTOP)
        return json.loads(answer)

    def close(self) -> None:
        with self._log, self._child:
            self._child.kill()


def _seconds(process: Process, workload: Workload, repeat: str) -> float:
    return process.call("seconds", workload=dataclasses.asdict(workload), repeat=repeat)


def _output(name: str, words: Sequence[object]) -> str:
    done = subprocess.run(
        [str(word) for word in words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=_environment(),
    )
    if done.returncode:
        raise _failure(name, done.stdout)
    return done.stdout


def _environment() -> dict[str, str]:
    """Each engine has the cores to itself, so its threads wait in the way that it prefers."""
    inherited = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
    return inherited | {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_TELEMETRY": "1"}


def _failure(name: str, output: str) -> SystemExit:
    return SystemExit(f"{name} failed. Its output ends:\n{output[-4000:]}")
