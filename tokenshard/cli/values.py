"""The types of the commands' options. Paths are checked here, before a long run begins."""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from tokenshard.capture.manifest import is_capture_file

STANDARD = Path("-")  # standard input or output
_SCALED = re.compile(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])")


def parse_integer(text: str) -> int:
    """4k is 4,000 and 4K is 4,096, as in vLLM. A script that reads a table may write 4 as 4.0."""
    if not (match := _SCALED.fullmatch(text.strip())):
        return int(re.sub(r"\.0*$", "", text))
    if match[1]:
        return round(float(match[1]) * 1000 ** (1 + "kmgt".index(match[2])))
    return int(match[3]) * 1024 ** (1 + "KMGT".index(match[4]))


def at_least(least: int, most: int | None = None) -> Callable[[str], int]:
    def integer(text: str) -> int:  # argparse's message for a ValueError has this function's name.
        number = parse_integer(text)
        if number < least:
            raise ArgumentTypeError(f"{number} is less than {least}")
        if most is not None and number > most:
            raise ArgumentTypeError(f"{number} is more than {most}")
        return number

    return integer


def or_standard(path_type: Callable[[str], Path]) -> Callable[[str], Path]:
    return lambda text: STANDARD if text == str(STANDARD) else path_type(text)


def input_path(text: str) -> Path:
    if not os.path.exists(text):
        raise ArgumentTypeError(f"{text!r} does not exist")
    if not os.access(text, os.R_OK):
        raise ArgumentTypeError(f"{text!r} is not readable")
    return Path(text)


def input_file(text: str) -> Path:
    """A file or a pipe."""
    if os.path.isdir(text):
        raise ArgumentTypeError(f"{text!r} is a folder")
    return input_path(text)


def output_folder(text: str) -> Path:
    if os.path.isfile(text):
        raise ArgumentTypeError(f"{text!r} is a file")
    if os.path.exists(text) and not os.access(text, os.W_OK):
        raise ArgumentTypeError(f"{text!r} is read-only")
    return Path(text)


def output_stream(text: str) -> Path:
    """A file, a pipe or a device, which is written as results come."""
    path = Path(text)
    if path.is_dir():
        raise ArgumentTypeError(f"{text!r} is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        reason = "it is read-only" if path.exists() else "its folder is missing or read-only"
        raise ArgumentTypeError(f"Cannot write {text!r}: {reason}")
    return path


def output_file(*suffixes: str) -> Callable[[str], Path]:
    """A regular file outside any capture, with one of `suffixes` if there are any."""

    def checked(text: str) -> Path:
        path = output_stream(text)
        if suffixes and path.suffix.lower() not in suffixes:
            raise ArgumentTypeError(f"the name must end in {' or '.join(suffixes)}")
        if path.exists() and not path.is_file():
            raise ArgumentTypeError(f"{text!r} is not a regular file")
        path = path.resolve() if path.is_symlink() else path
        # A file may be replaced by renaming, so even one that exists needs a writable folder.
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ArgumentTypeError(f"the folder of {str(path)!r} is missing or read-only")
        if is_capture_file(path):
            raise ArgumentTypeError(f"{str(path)!r} is part of a capture")
        return path

    return checked
