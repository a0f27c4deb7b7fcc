"""The engines that take turns on the workloads. None of them runs outside its own turn."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import psutil

from benchmarks.engine_process import openvino_cache_type
from benchmarks.figures import OURS
from benchmarks.peers import (
    FLOAT_GGUF,
    LLAMA_CPP_PYTHON,
    OPENVINO_GENAI,
    Peers,
    quantised_checkpoint,
)
from benchmarks.workloads import ROLLOUTS, Workload
from tokenshard import __version__
from tokenshard.utils import cdiv

Settings = dict[str, str]

ROOT = Path(__file__).parents[1]
_FIRST_RUN = dataclasses.replace(ROLLOUTS, prompts=1, prompt_tokens=16, new_tokens=2)
_LLAMA_CACHE_STEP = 256  # llama.cpp gives each sequence a multiple of this many positions
_START_TIMEOUT, _EXIT_TIMEOUT = 600, 30  # seconds
_READ_LLAMA_RESULTS = """
import sys
sys.path.insert(0, sys.argv[1])
import gguf, numpy
numpy.savez(sys.argv[3], **{t.name: t.data.ravel() for t in gguf.GGUFReader(sys.argv[2]).tensors})
"""


class Text(NamedTuple):
    string: str
    token_ids: list[int]


class Engine(ABC):
    name: ClassVar[str]
    PRECISIONS: ClassVar[Sequence[str]]
    OTHER_OPTIONS: ClassVar[Mapping[str, Sequence[str]]] = {}

    def __init__(self, model: str, peers: Peers, threads: int, weights: str = "") -> None:
        """`weights` names one of the model's quantised forms in the peers' folder."""
        self.model, self.peers, self.threads, self.weights = model, peers, threads, weights
        self.options = {"precision": self.PRECISIONS, **self.OTHER_OPTIONS}
        self._processes: dict[str, Process] = {}

    @abstractmethod
    def seconds(self, settings: Settings, workload: Workload, repeat: str) -> float: ...

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def logits(self, settings: Settings, text: Text) -> np.ndarray:
        """[tokens - 1, vocab], in which row i predicts token i + 1. It serves to take a KL."""

    def label(self, settings: Settings) -> str:
        return " ".join(filter(None, [self.name, self.weights, settings["precision"]]))

    def quantised(self, weights: str) -> Self:
        """The same engine, with the same options, for a quantised form of the model."""
        engine = type(self)(self.model, self.peers, self.threads, weights)
        engine.options.update(self.options)
        return engine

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

    def logits(self, settings: Settings, text: Text) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/logits.npy"
            self._process(settings).call("save_logits", token_ids=text.token_ids, path=path)
            return np.load(path)[: len(text.token_ids) - 1]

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

    def last_tokens(self, settings: Settings) -> list[list[int]]:
        return self._process(settings).call("last_tokens")

    def server(self, settings: Settings, sequences: int, length: int) -> "Server":
        command = [sys.executable, "-m", "tokenshard", "serve", self.model, "--device", "cpu"]
        command += ["--dtype", settings["precision"], "--host", "127.0.0.1", "--port", "0"]
        return Server(self.name, command, "serving .* at")

    def _python_and_model(self) -> tuple[str, str]:
        if not self.weights:
            return super()._python_and_model()
        return sys.executable, str(quantised_checkpoint(self.peers, self.model, self.weights))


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

    def caveat(self, workload: Workload) -> str | None:
        return f"{self.name} returns no top logprobs or masks." if workload.sampled else None

    def _python_and_model(self) -> tuple[str, str]:
        # Of the float GGUF files it reads only this type, whatever it then computes in.
        return str(self.peers.python), str(self.peers.gguf(self.model, self.weights or "f16"))

    def _process(self, settings: Settings) -> "Process":
        return super()._process(settings | {"cache": openvino_cache_type(settings)})


class LlamaCpp(Engine):
    """Its own benchmark program, which loads, warms up and exits in each turn."""

    name, PRECISIONS = "llama.cpp", FLOAT_GGUF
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

    def label(self, settings: Settings) -> str:
        return f"{self.name} {settings['precision']}"

    def quantised(self, weights: str) -> Self:
        """The type of its file is all the precision that it has."""
        engine = super().quantised(weights)
        engine.options["precision"] = [weights]
        return engine

    def logits(self, settings: Settings, text: Text) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            results, arrays = f"{folder}/results.gguf", f"{folder}/results.npz"
            command = self._command("results", settings, 1, len(text.token_ids))
            _output(self.name, [*command, "--prompt", text.string, "--output", results])
            reader = self.peers.llama_source / "gguf-py"
            _output(self.name, [sys.executable, "-c", _READ_LLAMA_RESULTS, reader, results, arrays])
            with np.load(arrays) as saved:
                if saved["tokens"].tolist() != text.token_ids:
                    raise SystemExit(
                        f"{self.name} tokenises the text differently, so it has no KL."
                    )
                return saved["logits"].reshape(len(text.token_ids), -1)[:-1]

    def server(self, settings: Settings, sequences: int, length: int) -> "Server":
        command = self._command("server", settings, sequences, length)
        command += ["--parallel", sequences, "--host", "127.0.0.1", "--port", 0]
        # No prompt comes twice, so copying finished ones to its cache would only cost it time.
        command += ["--cache-ram", 0, "--no-ui", "--offline"]
        return Server(self.name, [str(word) for word in command], "listening on")

    def _command(
        self, program: str, settings: Settings, sequences: int, length: int
    ) -> list[object]:
        options = {
            "--model": self.peers.gguf(self.model, settings["precision"]),
            "--flash-attn": settings["flash attention"],
            "--threads": self.threads,
            "--ctx-size": sequences * cdiv(length, _LLAMA_CACHE_STEP) * _LLAMA_CACHE_STEP,
        }
        return [self.peers.llama(program), *(word for pair in options.items() for word in pair)]

    def _times(
        self, settings: Settings, sequences: int, length: int, steps: int, *flags: str
    ) -> dict[str, float]:
        command = self._command("batched-bench", settings, sequences, length + steps)
        command += ["-npl", sequences, "-npp", length, "-ntg", steps, "--output-format", "jsonl"]
        output = _output(self.name, [*command, *flags])
        (line,) = (line for line in output.splitlines() if '"t_pp"' in line)
        return json.loads(line[line.index("{") :])


ENGINES: dict[str, type[Engine]] = {
    "tokenshard": Tokenshard,
    "llama.cpp": LlamaCpp,
    "openvino": OpenVINO,
    "transformers": Transformers,
}


class Process:
    """A child that is suspended between turns, with all its descendants, so that none can spin."""

    def __init__(self, name: str, command: Sequence[str]) -> None:
        self._name, self._log = name, tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._suspended: list[psutil.Process] = []
        # The kernel ends a suspended process group whose parent has died, so none is left behind.
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=environment(),
            process_group=0,
        )

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self._resume()
        yield
        child = psutil.Process(self._child.pid)
        self._suspended = [child, *child.children(recursive=True)]
        for process in self._suspended:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def call(self, method: str, **arguments: Any) -> Any:
        with self.turn():
            print(json.dumps([method, arguments]), file=self._child.stdin, flush=True)
            if not (answer := self._child.stdout.readline()):
                raise failure(self._name, self._logged())
        return json.loads(answer)

    def close(self) -> None:
        """Ray removes itself once the child is gone, and must not run on into another's turn."""
        self._resume()
        with self._log, self._child:
            self._child.kill()
        psutil.wait_procs(self._suspended[1:], _EXIT_TIMEOUT)

    def _resume(self) -> None:
        for process in reversed(self._suspended):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def _logged(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


class Server(Process):
    """An HTTP server, which is ready once it has logged `announcement` and then its URL."""

    def __init__(self, name: str, command: Sequence[str], announcement: str) -> None:
        super().__init__(name, command)
        pattern, deadline = rf"{announcement} (http://\S+)\s", time.monotonic() + _START_TIMEOUT
        try:
            with self.turn():
                while not (found := re.search(pattern, self._logged())):
                    if self._child.poll() is not None or time.monotonic() > deadline:
                        raise failure(name, self._logged())
                    time.sleep(0.1)
        except BaseException:
            self.close()
            raise
        self.url = found[1]


def _seconds(process: Process, workload: Workload, repeat: str) -> float:
    return process.call("seconds", workload=dataclasses.asdict(workload), repeat=repeat)


def _output(name: str, words: Sequence[object]) -> str:
    done = subprocess.run(
        [str(word) for word in words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=environment(),
    )
    if done.returncode:
        raise failure(name, done.stdout)
    return done.stdout


def environment(checkout: Path = ROOT) -> dict[str, str]:
    """Each engine has the cores to itself, so its threads wait in the way that it prefers."""
    inherited = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
    # The ranks of a cluster that is already there could not be suspended.
    private = {"RAY_ADDRESS": "local", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return inherited | private | {"PYTHONPATH": str(checkout)}


def failure(name: str, output: str) -> SystemExit:
    return SystemExit(f"{name} failed. Its output ends:\n{output[-4000:]}")
