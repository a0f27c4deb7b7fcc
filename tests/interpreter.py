"""Halves the time that Triton's interpreter takes, by dropping work whose result it never uses."""

import dataclasses
import functools
from types import SimpleNamespace


def speed_up():
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, but looks at the verdict only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It swaps all of `triton.language` for NumPy at each call of a kernel or a helper, and back
    # after a launch. A process that interprets never compiles, so the swap can stay.
    patch_language = interpreter._patch_lang

    @functools.cache
    def patch_language_once(function):
        patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_language_once
