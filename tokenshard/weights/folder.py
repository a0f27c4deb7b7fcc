"""Finds the files that hold a checkpoint's current weights. Only safetensors are ever loaded."""

import codecs
import contextlib
import glob
import json
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenshard.api.errors import ConfigError
from tokenshard.weights.schemes import Schemes, schemes_of
from tokenshard.weights.stored import open_tensors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARDS = "model*-of-*.safetensors"
_PICKLES = "pytorch_model*.bin"
_GPTQ = "quantize_config.json"
# Older releases of these methods' tools declare the scheme only in a file of their own.
_SCHEME_FILES = {"hf_quant_config.json": "modelopt", _GPTQ: "gptq", "quant_config.json": "awq"}
_BITS_KEYS = {"bits", "w_bit"}
_OTHER_FORMATS = "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.gguf", "*.safetensors"


def download(
    name: str, files: Sequence[str], revision: str | None = None, cache: str | None = None
) -> Path:
    """The folder that holds a hub model's matching files. Its name is the commit."""
    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=cache,
            allow_patterns=list(files),
            ignore_patterns=["*/*.json"],  # A star matches slashes too.
        )
    except Exception as error:  # the hub client's errors have no common base
        reason = next((line for line in str(error).splitlines() if line.strip()), "")
        raise ConfigError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}: {reason})"
        ) from error
    return Path(str(folder))


def download_weights(name: str, revision: str, cache: str | None = None) -> Path:
    """Like `download`, for the files that hold a hub model's weights, whatever their names."""
    folder = download(name, ["config.json", _INDEX, *_SCHEME_FILES], revision, cache)
    named = read_json(folder / "config.json").get("transformers_weights")
    if named:
        download(name, [glob.escape(str(named))], revision, cache)
    index = folder / str(named or _INDEX)
    if index.suffix != ".json":
        return folder
    shards = [_SHARDS, *map(glob.escape, _autogptq_file(folder))]
    if index.exists():
        shards = [glob.escape(str(path.relative_to(folder))) for path in _indexed(index)]
    return download(name, shards if named else [_SINGLE, *shards], revision, cache)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # Given bytes, json skips a byte order mark.
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


@contextlib.contextmanager
def for_transformers(folder: Path, files: Mapping[str, dict[str, Any]]) -> Iterator[Path]:
    """The folder as transformers can read it, with these JSON files in place of its own.

    transformers fails on a JSON file that starts with a byte order mark, and puts a template's mark
    into each prompt.
    """
    replaced = {}
    for path in folder.iterdir():
        if path.suffix in (".json", ".jinja", ".txt") and path.is_file():
            with contextlib.suppress(OSError), path.open("rb") as file:
                if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
                    replaced[path] = file.read()
    replaced |= {folder / name: json.dumps(content).encode() for name, content in files.items()}
    if not replaced:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix=f"{folder.name}-") as copy:
        for path in {*folder.iterdir(), *replaced}:
            if path in replaced:
                Path(copy, path.name).write_bytes(replaced[path])
            else:
                Path(copy, path.name).symlink_to(path.absolute())
        yield Path(copy)


def read_schemes(folder: Path, config: dict[str, Any]) -> Schemes | None:
    """How the model with this config.json is quantised, if it is."""
    text = config.get("text_config")  # As in transformers, the decoder's config may declare it.
    for part in config, text if isinstance(text, dict) else {}:
        if schemes := schemes_of(part, folder / "config.json"):
            return schemes
    for name, method in _SCHEME_FILES.items():
        if (path := folder / name).exists():
            declared = {"quant_method": method} | read_json(path)
            # Other tools leave files with the last two names beside float weights.
            if method == "modelopt" or declared.keys() & _BITS_KEYS:
                return schemes_of({"quantization_config": declared}, path)
    return None


def refuse_adapter(folder: Path) -> None:
    """transformers applies an adapter that lies beside the weights, so we cannot pass over it."""
    if adapter := [*folder.glob("adapter_config.json"), *folder.glob("adapter_model.*")]:
        raise ConfigError(
            f"{folder} holds a PEFT adapter ({_listed(adapter)}). Give its base as the model, and "
            "the adapter to --lora or load_lora. If the folder has weights that already include "
            "it, as after merge_and_unload(), remove these files"
        )


def weight_files(folder: Path, config: dict[str, Any]) -> list[Path]:
    """`config` is the folder's config.json, which may name the file to start from."""
    if named := config.get("transformers_weights"):
        path = folder / str(named)
        return _indexed(path) if path.suffix == ".json" else [path]
    single, index = folder / _SINGLE, folder / _INDEX
    if not single.exists():
        if index.exists():
            return _indexed(index)
        if own := [folder / name for name in _autogptq_file(folder) if (folder / name).exists()]:
            return own
        others = {path for pattern in _OTHER_FORMATS for path in folder.glob(pattern)}
        raise ConfigError(
            f"{folder} has no {_SINGLE} or {_INDEX}; only safetensors are read, under those names"
            + (f". Load {_listed(others)} and save it with save_pretrained()" if others else "")
        )

    # save_pretrained() deletes old shards, but neither an old index nor an old single file.
    try:
        listed = _indexed(index)
    except ConfigError:  # a single file needs no index
        listed = []
    if single in listed:
        return listed
    shards = sorted({*folder.glob(_SHARDS), *filter(Path.exists, listed)})
    if shards and not _hold_the_same([single], shards):
        raise ConfigError(
            f"{folder} holds two different sets of weights: {_SINGLE}, and the shards "
            f"{_listed(shards)}{f' with {_INDEX}' if listed else ''}. Delete the stale set"
        )
    return [single]


def check_newest(folder: Path, paths: Sequence[Path]) -> None:
    """Raises if the folder has other weights that are never read and were written after `paths`.

    A clone or a copy writes its files in any order, so a newer set passes if it is the same.
    """
    written = max(path.stat().st_mtime_ns for path in paths)
    for pattern, are_same in (_SHARDS, _hold_the_same), (_PICKLES, _are_pickled_in):
        unread = sorted(set(filter(Path.exists, folder.glob(pattern))).difference(paths))
        if not (newer := [path for path in unread if path.stat().st_mtime_ns > written]):
            continue
        with contextlib.suppress(ConfigError, OSError, zipfile.BadZipFile):
            if are_same(list(paths), unread):
                continue
        raise ConfigError(
            f"the weights of {folder} are read from {_listed(paths)}, but it also holds the "
            f"newer {_listed(newer)}, with other bytes. Delete the stale set"
        )


def _autogptq_file(folder: Path) -> list[str]:
    """The name that AutoGPTQ gave the weights' file, if it wrote this folder."""
    declared = read_json(path) if (path := folder / _GPTQ).exists() else {}
    base = declared.get("model_file_base_name")
    return [f"{Path(str(base)).name}.safetensors"] if base else []


def _indexed(index: Path) -> list[Path]:
    content = read_json(index)
    try:
        return [index.parent / name for name in sorted(set(content["weight_map"].values()))]
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{index} is damaged: {error!r}") from error


def _hold_the_same(first: list[Path], second: list[Path]) -> bool:
    with contextlib.ExitStack() as stack:
        one, other = ({t.name: t for t in open_tensors(paths, stack)} for paths in (first, second))
        return one.keys() == other.keys() and all(one[name].equals(other[name]) for name in one)


def _are_pickled_in(paths: list[Path], pickles: list[Path]) -> bool:
    """torch.save writes a zip archive, whose checksums can be read with nothing unpickled."""
    pickled: set[tuple[int, int]] = set()
    for path in pickles:
        with zipfile.ZipFile(path) as archive:
            pickled |= {(entry.file_size, entry.CRC) for entry in archive.infolist()}
    with contextlib.ExitStack() as stack:
        stored = (tensor.read_bytes() for tensor in open_tensors(paths, stack))
        return all((len(data), zlib.crc32(data)) in pickled for data in stored)


def _listed(paths: Collection[Path]) -> str:
    names = sorted(path.name for path in paths)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
