"""SkyRL's generate route, whose routed experts and masks are raw arrays."""

import functools
from typing import Any

import msgspec
import numpy as np

from tokenshard.api.errors import InvalidRequestError
from tokenshard.api.params import LogprobsMode
from tokenshard.api.validation import checked
from tokenshard.formats.piecewise import raw_array
from tokenshard.formats.reply_json import floats
from tokenshard.formats.requests import GenerateRequest
from tokenshard.server.calls import Call, Reply, Stream
from tokenshard.server.endpoint import route
from tokenshard.server.generation import ChoicePart
from tokenshard.server.routes import generate


class Support(msgspec.Struct):
    """SkyRL calls a sampling mask the support."""

    return_sample_support: bool = False
    return_sample_support_logprobs: bool = False  # These are of every id in a mask.


async def skyrl_generate(call: Call) -> Reply | Stream:
    body, support = await call.parse(functools.partial(_parse, call))
    return await generate.answer(call, body, functools.partial(_arrays, support))


def _parse(call: Call, fields: dict[str, Any]) -> tuple[GenerateRequest, Support]:
    own = {name: fields[name] for name in Support.__struct_fields__ if name in fields}
    support = checked(Support, own, "field")
    body = generate.parse(call, {name: fields[name] for name in fields if name not in own})
    params = dict(body.sampling_params or {})
    if support.return_sample_support:
        params["return_sampling_mask"] = True
    if support.return_sample_support_logprobs:
        name, top_k = "return_sample_support_logprobs", params.get("top_k")
        if not (support.return_sample_support and isinstance(top_k, int) and top_k > 0):
            raise InvalidRequestError(f"{name} needs return_sample_support and a top_k", name)
        params |= {"logprobs": top_k, "logprobs_mode": LogprobsMode.PROCESSED_LOGPROBS}
    return msgspec.structs.replace(body, sampling_params=params), support


def _arrays(support: Support, part: ChoicePart) -> dict[str, Any]:
    choice, fields = part.choice, dict[str, Any]()
    if (experts := choice.routed_experts) is not None:
        # SkyRL refuses any dtype but the narrowest of its own that holds this array's values.
        dtype = np.uint8 if experts.max(initial=0) < 256 else np.int16
        fields["routed_experts"] = raw_array(experts.astype(dtype))
    if not support.return_sample_support:
        return fields
    mask, drawn, scores = choice.sampling_mask, choice.sampling_logprobs, choice.logprobs
    assert mask is not None and drawn is not None
    fields["logprobs"] = {"content": [{"logprob": value} for value in floats(drawn)]}
    ids = mask.token_ids
    if support.return_sample_support_logprobs:
        assert scores is not None
        # Processed logprobs list a mask's ids first, so both arrays take that order.
        kept = np.arange(scores.top_token_ids.shape[1]) < mask.sizes[:, None]
        ids = scores.top_token_ids[kept]
        # A greedy row's processed logprobs span the vocabulary, though its mask is one id.
        logprobs = np.where(mask.sizes[:, None] > 1, scores.top_logprobs, np.float32(0))
        fields["rollout_sample_support_logprobs"] = raw_array(logprobs[kept])
    widest = max(part.params.top_k, int(mask.sizes.max(initial=1)))
    packed = raw_array(np.concatenate([mask.sizes, ids])) | {"num_rows": len(mask), "top_k": widest}
    return fields | {"sampling_mask": None, "rollout_sample_support": packed}


ROUTES = [route("POST", "/skyrl/v1/generate", skyrl_generate, queued=True)]
