"""Speeds up a command's imports, by means that only the owner of a process may use."""

import contextlib
import gc
import importlib
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenshard.utils import collector_paused

_ACTIVATIONS = "transformers.activations"


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Import the engine and read a model's config and tokenizer in here, but start no worker.

    The garbage collector never again looks at an object that exists at the end of the block, so it
    could not free a worker that has failed.
    """
    with collector_paused(), _activations_deferred():
        _index_models_once()
        yield
        gc.freeze()


def _index_models_once() -> None:
    """transformers reads all its models' source to index their names, and caches the index.

    `transformers.models` then asks for the same folder by another path, and would read it again.
    """
    from transformers.utils import import_utils

    if not (index := getattr(import_utils, "create_import_structure_from_path", None)):
        return
    folder = Path(import_utils.__file__).parents[1] / "models"
    import_utils.create_import_structure_from_path = lambda path: index(
        folder if path == str(folder / "__init__.py") else path
    )
    try:
        importlib.import_module("transformers.models")
    finally:
        import_utils.create_import_structure_from_path = index


@contextlib.contextmanager
def _activations_deferred() -> Iterator[None]:
    """Put off the import of transformers' activation functions until something uses one.

    Llama's and Gemma 4's configs import a module of validators, one of which checks an activation's
    name. For those names it imports the code that loads models, and so DTensor, FSDP and sympy.
    """
    sys.modules.setdefault(_ACTIVATIONS, _DeferredActivations(_ACTIVATIONS))
    try:
        yield
    finally:
        _remove_deferred()


def _remove_deferred() -> None:
    if isinstance(sys.modules.get(_ACTIVATIONS), _DeferredActivations):
        del sys.modules[_ACTIVATIONS]


def _activations() -> types.ModuleType:
    _remove_deferred()
    return importlib.import_module(_ACTIVATIONS)


class _DeferredTable(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _activations().ACT2FN[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_activations().ACT2FN)

    def __len__(self) -> int:
        return len(_activations().ACT2FN)


class _DeferredActivations(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for its `__file__`.
            raise AttributeError(name)
        # An extension's code gets the real table, which it may add to.
        importer = sys._getframe(1).f_globals.get("__name__")
        if name == "ACT2FN" and importer == "transformers.utils.type_validators":
            return _DeferredTable()
        return getattr(_activations(), name)
