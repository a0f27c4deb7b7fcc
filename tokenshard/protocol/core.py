"""The messages between the driver and an `EngineCore`. Nothing else crosses that boundary."""

import msgspec

from tokenshard.api.errors import WorkerError
from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import EngineStats
from tokenshard.protocol.plan import SequenceSettings
from tokenshard.protocol.timing import Stages


class CoreChoice(msgspec.Struct, gc=False):
    index: int
    seed: int
    tokens: list[int]  # The output so far, which the core goes on from.


class CoreRequest(msgspec.Struct, gc=False, kw_only=True):
    """All that a core needs to take up a request, whether it is new or has run elsewhere."""

    id: int  # Unlike the caller's id for the request, this is never used again.
    prompt: list[int]
    cache_salt: str | None
    lora_id: int | None = None  # `EngineCore.set_loras` says what it stands for.
    settings: SequenceSettings
    choices: list[CoreChoice]  # Those that have finished are left out.
    max_tokens: int  # This is 0 if the prompt fills the context and is only scored.
    stop_ids: frozenset[int]
    has_prompt_outputs: bool  # If the driver has them already, the prompt is not scored again.
    report_every: int  # A choice is reported once it has gained this many tokens, at the latest.


class PackedRecords(msgspec.Struct, gc=False):
    """The records of consecutive rows (see `records`), with their masks apart and unpadded."""

    gathered: bytearray = msgspec.field(default_factory=bytearray)
    masks: bytearray = msgspec.field(default_factory=bytearray)
    direct: bytearray = msgspec.field(default_factory=bytearray)


class PromptOutput(msgspec.Struct, gc=False):
    """A core sends this once for each request, together with its first `ChoiceOutput`."""

    request_id: int
    num_cached_tokens: int
    rows: PackedRecords


class ChoiceOutput(msgspec.Struct, gc=False):
    """What a choice has gained since it was last reported."""

    request_id: int
    index: int
    tokens: list[int]
    rows: PackedRecords  # There is one for each token.
    finish_reason: FinishReason | None
    error: str | None
    # The prompt's routed experts come with the first token. Each later token brings the row of the
    # token before it.
    prompt_routes: bytes = b""
    routes: bytes = b""
    is_stale: bool = False  # The tokens were drawn on state that earlier weights had computed.


class Crash(msgspec.Struct):
    error: WorkerError
    # The requests that were in a step. None if the core itself was lost, with its unreported rows.
    request_ids: list[int] | None


class CoreOutputs(msgspec.Struct, gc=False, kw_only=True):
    prompts: list[PromptOutput] = []
    choices: list[ChoiceOutput] = []
    stats: EngineStats
    drains: int = 0  # The core has carried out this many calls of `drain`.
    is_recomputing: bool = False  # Some sequence has gained no token since the cache was forgotten.
    stages: list[Stages] = []  # These are only kept for a profile.
    crash: Crash | None = None  # After this, the core does nothing more.
