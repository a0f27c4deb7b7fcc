"""What the driver and a worker tell each other at start-up."""

import msgspec

from tokenshard.api.config import EngineConfig
from tokenshard.api.params import SamplingParams
from tokenshard.api.speculation import Method
from tokenshard.protocol.decode_shape import DecodeShape
from tokenshard.protocol.diffusion import DiffusionConfig
from tokenshard.protocol.kv_cache import CacheScheme
from tokenshard.protocol.model import ModelSpec
from tokenshard.protocol.probes import ProbeSpec
from tokenshard.protocol.states import Paged, StateSpec

DRAFT_POOL = "draft:"  # precedes the names of a model drafter's states


class DraftSetup(msgspec.Struct, frozen=True):
    """A model drafter, and where its weights are."""

    method: Method
    spec: ModelSpec
    checkpoint: str | None  # None if its weights will come from a backup
    revision: str | None
    kv_cache: CacheScheme = CacheScheme()


class WorkerSetup(msgspec.Struct, frozen=True, kw_only=True):
    config: EngineConfig
    spec: ModelSpec
    checkpoint: str | None  # an absolute folder, a hub name with `revision`, or None for no weights
    revision: str | None  # the hub commit that the driver saw, so that every node loads the same
    max_model_len: int
    undrawable_ids: list[int]  # the head has them and the tokenizer does not
    kv_cache: CacheScheme = CacheScheme()
    quantization: str | None = None  # the setting, if it rounds a float model as that loads
    diffusion: DiffusionConfig | None = None
    probe: ProbeSpec | None = None
    draft: DraftSetup | None = None
    replica: int = 0

    @property
    def states(self) -> dict[str, StateSpec]:
        """The state of the model and of its drafter, with room for drafts, by pool."""
        drafts, overrun = self.config.num_speculative_tokens, self.decode_shape.overrun
        states: dict[str, StateSpec] = {
            name: msgspec.structs.replace(state, overrun=overrun)
            if isinstance(state, Paged)
            else msgspec.structs.replace(state, rollback=drafts)
            for name, state in self.spec.states.items()
        }
        # A drafter also runs the token before the newest again, so it looks one further back.
        for name, state in self.draft.spec.states.items() if self.draft else ():
            states[DRAFT_POOL + name] = (
                Paged(state.window, lookahead=drafts)
                if isinstance(state, Paged)
                else msgspec.structs.replace(state, rollback=drafts + 1)
            )
        return states

    @property
    def decode_shape(self) -> DecodeShape:
        if self.diffusion:
            return DecodeShape.canvas_by_canvas(self.diffusion.canvas_length)
        return DecodeShape.token_by_token(self.config.num_speculative_tokens)

    def check_decodable(self, params: SamplingParams) -> None:
        """Raises InvalidRequestError for settings that this way of decoding cannot honour."""
        if self.diffusion:
            self.diffusion.check(params)

    @property
    def max_sequence_len(self) -> int:
        """The most tokens of a prompt and its output. A score takes no room in the context."""
        return self.max_model_len + (self.spec.score_head is not None)

    @property
    def max_reserved_len(self) -> int:
        """The most positions that a sequence may have state for."""
        return self.max_sequence_len + self.decode_shape.overrun

    @property
    def decode_rows(self) -> int:
        """The most rows that one sequence needs in a decode step."""
        return self.decode_shape.rows

    @property
    def max_dense_rows(self) -> int:
        """The most rows of a step that return their logits, which dwarf all other outputs."""
        return max(256, self.decode_rows)

    @property
    def samplers(self) -> int:
        """How many ranks the rows to be sampled are dealt to."""
        config = self.config
        return config.tensor_parallel_size if config.enable_batch_sharded_sampling else 1


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    node: str
    pid: int
    device: str  # "cpu" or "cuda:N"
    platform: str  # GPU architecture or CPU instruction set: bits are the same within one
    max_kv_blocks: int  # as many as this rank has memory for
    is_faster_in_bfloat16: bool = False  # It runs float32 on a CPU with bfloat16 instructions.
    replica: int = 0  # `rank` counts within it
