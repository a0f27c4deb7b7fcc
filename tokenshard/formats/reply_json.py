"""Results as JSON in vLLM's shape, for files and for HTTP.

The large values are deferred, so only a few tokens' outputs are Python objects at any time.
`piecewise.json_pieces` encodes the documents that are made here.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat, zip_longest
from typing import Any

import msgspec
import numpy as np

from tokenshard.api.outputs import CompletionOutput, RequestOutput, SamplingMask, Scores
from tokenshard.api.params import SamplingParams
from tokenshard.formats.piecewise import array, array_of_blocks, npy
from tokenshard.formats.replies import GenerateReply
from tokenshard.protocol.records import ARRAY_FIELDS

FORMAT_VERSION = 1  # JSON spells masks as lists, so MessagePack's version 2 changed nothing here.
MINUS_INFINITY = -9999.0  # JSON has no spelling for minus infinity.
_SCORES_AT_ONCE, _IDS_AT_ONCE = 1024, 8192


def document(
    reply: GenerateReply,
    prompt: dict[str, Any],
    names_tokens: bool = False,
    overrides: Iterable[dict[str, Any]] = (),
) -> dict[str, Any]:
    """The JSON form of a generate reply. `prompt` is the result of `prompt_fields`, or is empty.

    With `names_tokens`, each logprob also has the `token` that vLLM gave it before 0.32.
    `overrides` has fields to add to each choice, or to replace its own.
    """
    reply = msgspec.structs.replace(reply, format_version=FORMAT_VERSION)
    if reply.error:
        return msgspec.to_builtins(reply)
    fields = msgspec.structs.asdict(reply) | prompt
    del fields["error"]
    for name in "fingerprint", "sampling_settings":
        if fields[name] is None:
            del fields[name]
    choices = zip_longest(reply.choices or (), overrides)
    return fields | {"choices": array(_choice(c, names_tokens) | (own or {}) for c, own in choices)}


def prompt_fields(output: RequestOutput | None, params: SamplingParams) -> dict[str, Any]:
    """A request's prompt outputs. All are None for a delta that does not carry the prompt's."""
    scored = None
    if output and output.prompt_logprobs is not None:
        rows = map(_by_token_id, entries(output.prompt_logprobs))
        scored = array(by_prompt_position(output, params, rows))
    return {
        "prompt_logprobs": scored,
        "prompt_token_id_logprobs": output and npy(output.prompt_token_id_logprobs),
        "prompt_logits": output and npy(output.prompt_logits),
    }


def sampling_fields(choice: CompletionOutput) -> dict[str, Any]:
    """The outputs that vLLM's OpenAI routes lack. A 1-D array becomes a list, any other .npy."""
    mask = choice.sampling_mask
    fields: dict[str, Any] = {
        "sampling_mask": None if mask is None else array_of_blocks(_mask_blocks(mask))
    }
    for name in (*ARRAY_FIELDS, "routed_experts"):
        values = getattr(choice, name)
        fields[name] = floats(values) if values is not None and values.ndim == 1 else npy(values)
    return fields


def entries(scores: Scores) -> Iterator[dict[str, Any]]:
    """Yields each token's id, score and rank, with its alternatives under `top_logprobs`."""
    return chain.from_iterable(_entry_blocks(scores))


def with_itself_listed(entry: dict[str, Any]) -> dict[str, Any]:
    """One of `entries`, whose token comes first among its own alternatives."""
    own = {name: value for name, value in entry.items() if name != "top_logprobs"}
    others = (item for item in entry["top_logprobs"] if item["token_id"] != own["token_id"])
    return own | {"top_logprobs": [own, *others]}


def rows_of(scores: Scores, start: int, end: int) -> Scores:
    columns = msgspec.structs.asdict(scores)
    return Scores(**{name: column[start:end] for name, column in columns.items()})


def by_prompt_position(
    output: RequestOutput, params: SamplingParams, rows: Iterable[Any]
) -> Iterator[Any]:
    """Gives one item for each prompt token: the token's row if it was scored, and None if not.

    The tokens up to `prompt_logprob_start` have no row, nor have tokens that an abort cut off.
    """
    length, start = len(output.prompt_token_ids or ()), 1 + (params.prompt_logprob_start or 0)
    unreached = length - start - len(output.prompt_logprobs or ())
    return chain(repeat(None, start), rows, repeat(None, unreached))


def floats(values: np.ndarray) -> list[Any]:
    return np.where(np.isneginf(values), MINUS_INFINITY, values).tolist()


def _choice(choice: CompletionOutput, names_tokens: bool) -> dict[str, Any]:
    fields = msgspec.structs.asdict(choice) | sampling_fields(choice)
    del fields["error"]
    if choice.logprobs is not None:
        blocks = _entry_blocks(choice.logprobs)
        if not choice.logprobs.top_token_ids.shape[1]:  # vLLM lists one entry for `logprobs=0`.
            blocks = ([*map(with_itself_listed, block)] for block in blocks)
        if names_tokens:
            blocks = ([*map(_named, block)] for block in blocks)
        fields["logprobs"] = {"content": array_of_blocks(blocks)}
    return fields


def _named(entry: dict[str, Any]) -> dict[str, Any]:
    for item in entry, *entry["top_logprobs"]:
        item["token"] = f"token_id:{item['token_id']}"
    return entry


def _entry_blocks(scores: Scores) -> Iterator[list[dict[str, Any]]]:
    width = scores.top_token_ids.shape[1]
    step = max(1, _SCORES_AT_ONCE // (1 + width))
    for start in range(0, len(scores), step):
        some = rows_of(scores, start, start + step)
        block = _listed(some.token_ids, some.logprobs, some.ranks)
        listed = some.top_token_ids >= 0  # A row with fewer alternatives is padded with -1.
        tops = iter(
            _listed(some.top_token_ids[listed], some.top_logprobs[listed], some.top_ranks[listed])
        )
        for entry, count in zip(block, listed.sum(axis=1).tolist(), strict=True):
            entry["top_logprobs"] = list(islice(tops, count))
        yield block


def _mask_blocks(mask: SamplingMask) -> Iterator[list[list[int]]]:
    step = max(1, _IDS_AT_ONCE // int(mask.sizes.max(initial=1)))
    rows = iter(mask)
    while block := [ids.tolist() for ids in islice(rows, step)]:
        yield block


def _listed(ids: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> list[dict[str, Any]]:
    rows = zip(ids.tolist(), floats(values), ranks.tolist(), strict=True)
    return [{"token_id": i, "logprob": value, "rank": rank} for i, value, rank in rows]


def _by_token_id(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        str(item["token_id"]): {"logprob": item["logprob"], "rank": item["rank"]}
        for item in (entry, *entry["top_logprobs"])
    }
