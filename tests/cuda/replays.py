"""Stand-ins for CUDA graphs, on the CPU."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenshard.kernels import cuda
from tokenshard.kernels.cuda import runtime
from tokenshard.workers import forward


def run_again(work):
    """A replay that is the work itself, with whatever it was given when it was made."""
    return lambda rows: work()[:rows]


class Tape(TorchDispatchMode):
    """A graph for Triton's interpreter: the work's launches, repeated on the very same tensors.

    No Python of the work runs again, so whatever a real graph would freeze is frozen here too.
    """

    def __init__(self, work):
        super().__init__()
        self._steps, launch = [], runtime.launch

        def note(*arguments, **constants):
            self._steps.append(lambda: launch(*arguments, **constants))

        with mock.patch.object(runtime, "launch", note), self:
            self._output = work()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        """Kernels do not run during a capture, so indexes are made valid by starting at zero."""
        result = operator(*args, **kwargs or {})
        outputs = [value for value in tree_leaves(result) if torch.is_tensor(value)]
        if "empty" in operator.__name__:
            result.zero_()
            return result

        def again():
            new = [v for v in tree_leaves(operator(*args, **kwargs or {})) if torch.is_tensor(v)]
            for output, value in zip(outputs, new, strict=True):
                if output.data_ptr() != value.data_ptr():
                    output.copy_(value)

        self._steps.append(again)
        return result

    def __call__(self, rows):
        for step in self._steps:
            step()
        return self._output[:rows]


def record_on_tapes(monkeypatch):
    """The forward pass gets small buckets, since a row of padding is slow in the interpreter."""
    monkeypatch.setattr(cuda, "record", lambda works, device: list(map(Tape, works)))
    monkeypatch.setattr(forward, "PROMPT_BUCKETS", (2, 6, 10))


def padded(replay):
    return lambda rows: replay(len(replay.output))[:rows]
