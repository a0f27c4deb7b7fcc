"""Reads a checkpoint's JSON files, and refuses a model that the engine would get wrong."""

import logging
from pathlib import Path

from tokenshard.api.config import EngineConfig, LoadFormat
from tokenshard.api.errors import ConfigError
from tokenshard.driver.startup.architectures import require_transformers, spec_of
from tokenshard.driver.startup.hf_overrides import check_keys, overridden
from tokenshard.driver.startup.kv_cache import check_declared
from tokenshard.driver.startup.quantization import rounding_on_load
from tokenshard.models import FAMILIES
from tokenshard.text import kimi_tokenizer
from tokenshard.text.tokenizer import Tokenizer
from tokenshard.weights.checkpoint import open_checkpoint
from tokenshard.weights.dummy import DUMMY
from tokenshard.weights.folder import (
    check_newest,
    download,
    download_weights,
    for_transformers,
    read_json,
    read_schemes,
    refuse_adapter,
)

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", kimi_tokenizer.RANKS]
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json"),
    *("tokenizer.model", "vocab.json", "tekken.json"),
)


class ModelFiles:
    """A model's small files. Its weights are fetched only once everything else has passed."""

    def __init__(self, name: str, settings: EngineConfig | None = None) -> None:
        self._name, self._settings = name, (settings := settings or EngineConfig(name))
        self._cache = settings.download_dir and str(
            Path(settings.download_dir).expanduser().resolve()
        )
        self._folder, self._on_hub = locate(name, _SMALL_FILES, settings.revision, self._cache)
        # Trainers pass "main" by default, and a snapshot's folder is named for its commit.
        if not self._on_hub and (settings.revision or "main") not in ("main", self._folder.name):
            raise ConfigError(
                f"revision={settings.revision!r} chooses among the commits of a hub model, but "
                f"{name} is a folder; leave the setting out, or give the hub name"
            )
        refuse_adapter(self._folder)
        if (self._folder / "params.json").exists() and not (self._folder / "config.json").exists():
            raise ConfigError(
                f"{name} has params.json and no config.json. Mistral's and Meta's own layouts are "
                "not read, so give a copy in that of transformers"
            )
        config = read_json(self._folder / "config.json")
        schemes = read_schemes(self._folder, config)
        if schemes and schemes.unsupported_inputs and settings.quantize_activations:
            raise ConfigError(
                f"{name} has {schemes.unsupported_inputs}, which cannot be applied; "
                "--no-quantize-activations runs its weights alone"
            )
        self.quantization = rounding_on_load(settings.quantization, schemes, name)
        check_declared(settings.kv_cache_dtype, schemes, name)
        self.schemes = schemes
        if settings.hf_overrides:
            check_keys(config, settings.hf_overrides, self._folder / "config.json")
            config = overridden(config, settings.hf_overrides)
        self.spec = spec_of(config, self._folder / "config.json", settings.max_model_len)
        generation = self._folder / "generation_config.json"
        self.generation_config = read_json(generation) if generation.exists() else {}
        text_config = config.get("text_config") or config  # of a model that also takes images
        eos = self.generation_config.get("eos_token_id", (text_config | config).get("eos_token_id"))
        listed = eos if isinstance(eos, list) else [eos]
        self.eos_token_ids = [token for token in listed if isinstance(token, int)]

    @property
    def has_tokenizer(self) -> bool:
        return _has_tokenizer(self._folder)

    def load_tokenizer(self, name: str | None) -> Tokenizer | None:
        if name and name != self._name:  # The model's own name keeps the model's revision.
            return load_tokenizer(name, self._cache)
        folder = self._folder
        if _has_tokenizer(folder):
            return _tokenizer_in(folder)
        logger.warning("%s has no tokenizer: prompts must be token ids, and text is empty", folder)
        return None

    def fetch_weights(self) -> tuple[str, str | None]:
        """What workers load: a folder, or a hub name and its commit."""
        if self._settings.load_format is LoadFormat.DUMMY:
            logger.warning("load_format is dummy: the weights are random")
            return DUMMY, None
        source = (self._name, self._folder.name) if self._on_hub else (str(self._folder), None)
        if self._on_hub:
            logger.info("fetching the weights of %s at commit %s", *source)
            if self._cache:
                source = str(download_weights(self._name, self._folder.name, self._cache)), None
        # Opening it here shows a missing or truncated file before the workers start.
        with open_checkpoint(*source) as checkpoint:
            if not self._on_hub:
                check_newest(self._folder, checkpoint.paths)
        return source


def load_tokenizer(name: str, cache: str | None = None) -> Tokenizer:
    folder = locate(name, _SMALL_FILES, None, cache)[0]
    if not _has_tokenizer(folder):
        raise ConfigError(f"tokenizer {name!r} has no tokenizer files")
    return _tokenizer_in(folder)


def _tokenizer_in(folder: Path) -> Tokenizer:
    # transformers would silently put a class of its own in the place of the checkpoint's.
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    classes, files = settings.get("auto_map"), {}
    code = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    # Code in another repository is named as OWNER/NAME--module.Class.
    named = {str(name).rpartition("--")[2] for name in code if name} if code else set()
    if named and named.issubset(kimi_tokenizer.CLASSES):
        files = kimi_tokenizer.converted(folder, settings)
    elif code:
        raise ConfigError(
            f"{path} names code of its own in auto_map ({code}), and code in a checkpoint is never "
            "run. Set tokenizer to a folder whose tokenizer.json does the same without that key"
        )
    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        # Earlier releases leave no room for the special tokens, so that every id is wrong.
        require_transformers((5, 15), folder / "tekken.json")
    # Loading a tokenizer reads config.json too, and fails if this release cannot.
    raw = read_json(path) if (path := folder / "config.json").exists() else {}
    family = FAMILIES.get(str(raw.get("model_type")))
    if family and (config := family.standardise(raw)) != raw:
        files["config.json"] = config
    with for_transformers(folder, files) as readable:
        return Tokenizer(readable)


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZER_FILES)


def locate(
    name: str, files: list[str], revision: str | None, cache: str | None
) -> tuple[Path, bool]:
    """The folder of this name or with these files of a hub repository, and whether the latter."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve(), False
    if path.exists():
        raise ConfigError(f"{name!r} is a file; give the folder that holds it")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ConfigError(f"there is no folder {name!r}")
    return download(name, files, revision, cache), True
