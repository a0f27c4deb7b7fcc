"""capture.json: what a capture was made from, and which files hold it.

Every later release must read what this one writes. docs/quantisation.md describes the format.
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from tokenshard.api.config import DType

FORMAT, FORMAT_VERSION = "tokenshard-capture", 1
# Raise a back end's revision with any change that moves a bit of some model's outputs there in
# exact mode. A capture or reply file of another revision still opens, but it cannot be continued,
# and `kld` warns of the rounding.
ARITHMETIC_REVISIONS = {"cpu": 1, "cuda": 2}
# The rules by which an input becomes windows. A capture is resumed under those that began it.
# Rules 1 cut every line at `context`, put BOS in the first window only, and drop extra columns.
WINDOWING = 2
MANIFEST, HEAD = "capture.json", "head.safetensors"

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Model(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    fingerprint: str  # a hub model's commit, or the SHA-256 of a folder's shape and weights
    vocab_size: Positive
    hidden_size: Positive
    quantization: str | None = None  # what float weights were rounded to as they loaded
    logit_cap: float | None = None  # If it is set, a logit is `cap * tanh(product / cap)`.
    lora: str | None = None  # the digest of the adapter that was applied


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    fingerprint: str  # the SHA-256 of the id-to-token map
    size: int  # one more than the highest id


class Arithmetic(msgspec.Struct, frozen=True, kw_only=True):
    """What decides the last bits of a model's outputs."""

    mode: str
    dtype: DType
    platform: str
    kv_cache: str | None = None  # how the cache rounds, if it is not simply in `dtype`
    rounds_activations: bool = False
    revision: int = 1  # Captures of release 0.1.0 lack this field, and are of revision 1.
    release: str  # The release that began the capture is for the record, and is not compared.

    def matches(self, other: Self) -> bool:
        """Whether a model that is quantised alike gives the same bits under both, if exact."""
        compared = "mode", "dtype", "platform", "revision"
        return all(getattr(self, name) == getattr(other, name) for name in compared)

    def __str__(self) -> str:
        return f"{self.mode} {self.dtype} on {self.platform}, revision {self.revision}"


class ReferenceHead(msgspec.Struct, frozen=True, kw_only=True):
    """The output head of a captured model, which turns its hidden states back into its logits."""

    path: str  # a safetensors file with `weight` [vocab, hidden], which every node must see
    vocab_size: int  # only the ids below this are compared
    hidden_size: int
    dtype: DType  # the dtype that the captured model computed in
    logit_cap: float | None = None


class Text(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies the input, after it has been cut into windows."""

    fingerprint: str  # the SHA-256 of each window's length and ids
    windows: Positive
    tokens: int


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `tokenshard capture` that decide what is stored."""

    context: int  # 0 if each line of JSON Lines is one window
    windowing: int = 1  # Captures of release 0.1.0 lack this field.
    generate: int = 0
    sampling: dict[str, Any] = {}  # parameters for generating; window i uses seed + i
    extensions: list[str] = []  # the logits processors and the sampler used in generating
    teacher_top_k: int = 0
    hidden_states: bool = True


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    bytes: int
    sha256: str


class Shard(Stored, frozen=True, kw_only=True):
    windows: int
    positions: int
    longest: int  # the tokens in the shard's longest window


class Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    model: Model
    tokenizer: Vocabulary | None
    text: Text
    recipe: Recipe
    numerics: Arithmetic | None = None  # known once the workers have started
    head: Stored | None = None
    shards: list[Shard] = []

    @property
    def windows(self) -> int:
        """The number of windows that are stored so far."""
        return sum(shard.windows for shard in self.shards)

    @property
    def positions(self) -> int:
        return sum(shard.positions for shard in self.shards)

    @property
    def longest(self) -> int:
        return max(shard.longest for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in (self.head, *self.shards) if file)

    def to_json(self) -> str:
        fields = msgspec.to_builtins(self)
        return json.dumps(fields | {"sha256": checksum(fields)}, indent=2) + "\n"


def checksum(fields: dict[str, Any]) -> str:
    """Hashes a manifest's fields, so that the layout of its file does not matter."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def shard_name(index: int) -> str:
    return f"shard-{index:05d}.safetensors"


def is_capture_file(path: Path) -> bool:
    named = path.name in (MANIFEST, HEAD) or path.match("shard-*.safetensors")
    return named and (path.parent / MANIFEST).exists()
