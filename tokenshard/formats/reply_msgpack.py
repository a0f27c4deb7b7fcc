"""A reply as MessagePack, in the oldest format that suits its reader and its masks.

The two versions differ only in a sampling mask. Version 1 pads each token's mask to the widest
that the request allows, and version 2 keeps the masks end to end, as `SamplingMask` does.
"""

import msgspec
import numpy as np

from tokenshard.api.outputs import CompletionOutput, padded_masks
from tokenshard.formats import piecewise
from tokenshard.formats.replies import GenerateReply

COMPACT_VERSION = 2


def pieces(reply: GenerateReply, may_compact: bool) -> piecewise.SizedPieces:
    """Version 2 is used only for bitmaps, which cost the whole vocabulary at every token."""
    masks = (choice.sampling_mask for choice in reply.choices or ())
    if may_compact and any(mask is not None and mask.is_bitmap for mask in masks):
        reply = msgspec.structs.replace(reply, format_version=COMPACT_VERSION)
    elif reply.choices:
        reply = msgspec.structs.replace(reply, choices=list(map(_padded, reply.choices)))
    return piecewise.msgpack_pieces(reply)


def _padded(choice: CompletionOutput) -> CompletionOutput:
    if (mask := choice.sampling_mask) is None:
        return choice
    step = max(1, piecewise.CHUNK_BYTES // max(1, mask.width))
    blocks = (padded_masks(mask, start, start + step) for start in range(0, len(mask), step))
    packed = piecewise.DeferredArray(np.dtype(np.int32), (len(mask), mask.width), blocks)
    fields = {"sizes": mask.sizes, "packed": packed, "is_bitmap": mask.is_bitmap}
    return msgspec.structs.replace(choice, sampling_mask=fields)
