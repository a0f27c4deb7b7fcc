"""Runs candidates against a capture for `tokenshard kld`, and shows the progress.

The methods import the engine themselves, so that bad usage does not have to wait for torch.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tokenshard.api.config import KVCacheDType
from tokenshard.api.errors import ConfigError, TokenshardError
from tokenshard.capture.reader import Capture
from tokenshard.capture.report import (
    PART_NAMES,
    Candidate,
    FailedCandidate,
    Part,
    Report,
    Tally,
    spell_ids,
)
from tokenshard.capture.statement import mean_with_error
from tokenshard.cli.loading import loading
from tokenshard.cli.meter import meter
from tokenshard.cli.terminal import stderr

if TYPE_CHECKING:
    from tokenshard.capture.compare import Compared
    from tokenshard.driver.startup.settings import ServedModel
    from tokenshard.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    capture: Capture
    min_context: int
    worst: int
    has_breakdown: bool

    def of_models(
        self, names: Sequence[str], settings: Mapping[str, Any]
    ) -> Iterator[Report | FailedCandidate]:
        """Yields a result for each name, in order, with one model loaded at a time."""
        # All models are checked before any runs, so that a mistyped name shows at once.
        models: list[ServedModel | FailedCandidate] = []
        with loading():
            from tokenshard.capture import scoring

            for name in names:
                try:
                    models.append(scoring.prepare({**settings, "model": name}))
                except (TokenshardError, OSError) as error:
                    models.append(FailedCandidate(_encodable(name), _encodable(str(error))))
        failures = [model for model in models if isinstance(model, FailedCandidate)]
        if len(failures) == len(models):
            raise ConfigError.listing(list(dict.fromkeys(failure.error for failure in failures)))
        for failure in failures:
            logger.error("%s failed: %s", failure.candidate, failure.error)

        for model in models:
            yield model if isinstance(model, FailedCandidate) else self._attempt(model)

    def of_model(self, model: "ServedModel") -> tuple[Report, Tally]:
        report, tally = self._run(model)
        if self.has_breakdown:
            report.breakdown = self._breakdown(model, report)
        return report, tally

    def _breakdown(self, model: "ServedModel", whole: Report) -> dict[Part, float]:
        """Runs the model again for each part but the last, with the later parts unrounded."""
        from tokenshard.driver.startup.settings import prepare

        # Each part's settings turn off those after it.
        plain_cache = {"kv_cache_dtype": KVCacheDType.UNQUANTIZED}
        parts: dict[Part, dict[str, Any]] = {
            "weights": plain_cache | {"quantize_activations": False}
        }
        if whole.rounds_activations:
            parts["activations"] = plain_cache
        if whole.kv_cache:
            parts["kv_cache"] = {}
        *earlier, last = parts
        breakdown = {}
        for part in earlier:
            config = msgspec.structs.replace(model.setup.config, **parts[part])
            breakdown[part] = self._run(prepare(config), f", {PART_NAMES[part]}")[0].mean_kld
        return breakdown | {last: whole.mean_kld}

    def _run(self, model: "ServedModel", remark: str = "") -> tuple[Report, Tally]:
        from tokenshard.capture import compare

        with contextlib.ExitStack() as stack:
            with stderr.status("Starting the workers"):
                engine = stack.enter_context(compare.candidate_engine(model, self.capture))
            name = " + ".join(filter(None, [model.name, model.setup.config.lora]))
            candidate = compare.describe(engine, self.capture, _encodable(name))
            compared = compare.with_model(engine, self.capture, self.min_context)
            return self._sum_up(candidate, compared, model.tokenizer, remark)

    def of_logits(self, path: Path, tokenizer: str | None) -> tuple[Report, Tally]:
        from tokenshard.capture import compare, saved_logits

        saved = saved_logits.SavedLogits(path, self.capture)
        candidate = Candidate(_encodable(str(path)), "logits")
        compared = compare.with_logits(saved, self.capture, self.min_context)
        return self._sum_up(candidate, compared, _tokenizer(self.capture, tokenizer))

    def _attempt(self, model: "ServedModel") -> Report | FailedCandidate:
        try:
            report, _ = self.of_model(model)
        except (TokenshardError, OSError) as error:
            logger.error("%s failed: %s", model.name, error)
            return FailedCandidate(_encodable(model.name), _encodable(str(error)))
        logger.info("%s has a mean KL of %s", model.name, mean_with_error(report))
        return report

    def _sum_up(
        self,
        candidate: Candidate,
        compared: "Compared",
        tokenizer: "Tokenizer | None",
        remark: str = "",
    ) -> tuple[Report, Tally]:
        tally = Tally(self.min_context, self.worst, tokenizer.decode if tokenizer else spell_ids)
        manifest = self.capture.manifest
        with meter(f"Comparing {candidate.candidate}{remark}") as progress:
            for window, columns in compared:
                progress(window.index, manifest.windows)
                tally.add(window, columns)
            # The last windows may have been too short to score.
            progress(manifest.windows, manifest.windows)
        return tally.report(manifest.model.name, candidate), tally


def _encodable(text: str) -> str:
    """A path may hold bytes that are not UTF-8, which JSON cannot."""
    return text.encode(errors="replace").decode()


def _tokenizer(capture: Capture, given: str | None) -> "Tokenizer | None":
    """With saved logits, a tokenizer only shows the worst positions, so it may be missing."""
    from tokenshard.capture.compare import check_tokenizer
    from tokenshard.driver.startup.model_files import load_tokenizer

    name = given or capture.manifest.model.name
    try:
        tokenizer = load_tokenizer(name)
        check_tokenizer(capture, tokenizer, name)
    except TokenshardError:
        if given:
            raise
        logger.warning("the capture's tokenizer is not at %s; give --tokenizer to see text", name)
        return None
    return tokenizer
