"""What a command imports, which decides how long it takes to start."""

import gc
import subprocess
import sys
from unittest import mock

import pytest

from tests.capture.commands import tokenshard
from tokenshard.cli.loading import loading

# A one-rank run on the CPU has no use for any of these.
UNUSED = {
    *("ray", "triton", "uvicorn", "starlette", "prometheus_client", "llguidance", "matplotlib"),
    *("sympy", "accelerate", "torch._dynamo", "torch.distributed.tensor"),
    *("transformers.modeling_utils", "transformers.core_model_loading"),
    *("scipy.linalg", "numba.np.arraymath"),  # Only compiling needs these.
    *("tokenshard.cli.kld", "tokenshard.server.app", "tokenshard.training"),
}


def imported_by(*words):
    """The modules that the command's process holds at its exit, and what the command printed."""
    script = (
        "import atexit, sys; from tokenshard.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main()"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, *words], text=True)
    *lines, modules = printed.splitlines(keepends=True)
    return set(modules.split()), "".join(lines)


def test_generate_imports_only_what_it_needs_and_gives_the_same_reply(checkpoint):
    words = "generate", checkpoint, "--prompt=a", "--seed=1", "--logprobs=2", "--output=-"
    words += "--device=cpu", "--executor=inline", "--num-kv-blocks=64"
    expected = tokenshard(*words)  # This also compiles any kernel that is not yet cached.
    modules, printed = imported_by(*words)
    assert {"transformers.models.llama.configuration_llama", "numba"} <= modules
    assert not modules & UNUSED
    assert printed == expected.out


def test_the_list_of_commands_imports_none_of_them():
    modules, printed = imported_by("--help")
    assert "generate" in printed
    assert not modules & {"numpy", "rich", "tokenshard.cli.generate"}


def test_deferred_activations_load_when_they_are_used(monkeypatch):
    from transformers import activations

    monkeypatch.delitem(sys.modules, activations.__name__)
    validators = {"__name__": "transformers.utils.type_validators"}
    with mock.patch.object(gc, "freeze"), loading():
        deferred = sys.modules[activations.__name__]
        exec("from transformers.activations import ACT2FN", validators)
        assert sys.modules[activations.__name__] is deferred
        sys.modules[activations.__name__] = activations  # as if it had been imported meanwhile
        assert deferred.ACT2FN is activations.ACT2FN
    assert sys.modules[activations.__name__] is activations
    table = validators["ACT2FN"]
    assert "silu" in table and "other" not in table
    assert (list(table), len(table)) == (list(activations.ACT2FN), len(activations.ACT2FN))


def test_a_failure_while_loading_leaves_the_process_as_it_was(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.activations", raising=False)
    with pytest.raises(KeyError), loading():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
    assert "transformers.activations" not in sys.modules
