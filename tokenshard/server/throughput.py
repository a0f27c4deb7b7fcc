"""The periodic line of throughput, queue and cache use."""

import logging
import time
from collections.abc import Callable

from tokenshard.api.stats import EngineStats

logger = logging.getLogger(__name__)


class ThroughputLog:
    def __init__(
        self,
        stats: Callable[[], EngineStats],
        interval: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._stats, self._interval, self._clock = stats, interval, clock
        self._last, self._last_time = stats(), clock()

    def log_if_due(self) -> None:
        """Logs a line once per interval, unless the engine has had nothing to do."""
        if not self._interval or (seconds := self._clock() - self._last_time) < self._interval:
            return
        before, now = self._last, self._stats()
        self._last, self._last_time = now, self._clock()
        if now.steps == before.steps and not (now.running or now.waiting):
            return
        prefilled = now.prefill_tokens - before.prefill_tokens
        cached = now.cached_tokens - before.cached_tokens
        parts = [
            f"prompt {prefilled / seconds:.1f} tokens/s",
            f"generation {(now.generated_tokens - before.generated_tokens) / seconds:.1f} tokens/s",
            f"running {now.running}",
            f"waiting {now.waiting}",
            f"KV cache {now.kv_blocks_in_use / now.kv_blocks:.1%}",
        ]
        if cached or prefilled:
            parts.append(f"prefix cache hits {cached / (cached + prefilled):.1%}")
        if drafts := now.draft_tokens - before.draft_tokens:
            accepted = now.accepted_draft_tokens - before.accepted_draft_tokens
            parts.append(f"drafts accepted {accepted / drafts:.1%}")
        if preemptions := now.preemptions - before.preemptions:
            parts.append(f"preemptions {preemptions}")
        logger.info("%s", ", ".join(parts))
