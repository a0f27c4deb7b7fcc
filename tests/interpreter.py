"""Makes Triton's interpreter quicker, and truer to a GPU."""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import torch


def speed_up():
    """Halve its time, by dropping work whose result it never uses."""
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


def round_to_nearest():
    """It would cut a float32 off to make a bfloat16, where a GPU rounds."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    cast = builder.cast_impl

    def rounding_cast(source, to):
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            widened = (source.data.astype(np.uint32) << 16).view(np.float32)
            return interpreter.TensorHandle(widened, tl.float32)
        return cast(source, to)

    builder.cast_impl = rounding_cast
