"""Prometheus metrics. Those that vLLM has keep its names, so that its dashboards work."""

import bisect
import itertools
import time
from collections.abc import Collection, Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenshard.api.outputs import FinishReason
from tokenshard.api.stats import ReplicaStatus
from tokenshard.driver.engine import Engine
from tokenshard.driver.requests.open_requests import Watcher
from tokenshard.driver.requests.request import Request
from tokenshard.server.pending import Pending

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]

# By field of EngineStats
_COUNTERS = {
    "generated_tokens": ("vllm:generation_tokens", "Tokens generated."),
    "preemptions": ("vllm:num_preemptions", "Sequences that gave up their KV blocks."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Tokens drafted."),
    "accepted_draft_tokens": ("vllm:spec_decode_num_accepted_tokens", "Drafts kept."),
    "steps": ("tokenshard:steps", "Steps run."),
    "prefill_tokens": ("tokenshard:prefill_tokens", "Tokens prefilled, recomputed ones included."),
    "cached_tokens": ("tokenshard:cached_tokens", "Tokens whose KV was already there."),
    "restarts": ("tokenshard:worker_restarts", "Times that the workers were rebuilt."),
}
_GAUGES = {
    "running": ("vllm:num_requests_running", "Sequences that are running."),
    "waiting": ("vllm:num_requests_waiting", "Sequences that wait to run."),
    "kv_blocks": ("tokenshard:kv_blocks", "Blocks in the KV cache."),
    "kv_blocks_in_use": ("tokenshard:kv_blocks_in_use", "Blocks that sequences hold."),
}


class _Latencies:
    """A histogram that takes many equal observations at once, which Prometheus's own does not."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = f"vllm:{name}_seconds", text
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self._counts[bisect.bisect_left(_SECONDS, seconds)] += count
        self._sum += seconds * count

    def family(self, labels: dict[str, str]) -> Metric:
        bounds = map(floatToGoString, [*_SECONDS, "inf"])
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        family = HistogramMetricFamily(self._name, self._text, labels=list(labels))
        family.add_metric(list(labels.values()), buckets, self._sum)
        return family


class Metrics(Collector):
    def __init__(self, engine: Engine, pending: Pending) -> None:
        self._engine, self._pending = engine, pending
        self._labels = {"model_name": engine.model.name, "engine": "0"}
        self.registry = prometheus.CollectorRegistry()  # its own: a process may have two servers
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)

        self._first_token = _Latencies("time_to_first_token", "From arrival to a token.")
        self._next_token = _Latencies("inter_token_latency", "Between a request's steps.")
        self._last_token = _Latencies("e2e_request_latency", "From arrival to the end.")
        self._prompt_tokens = self._counter("vllm:prompt_tokens", "Tokens of prompts that ran.")
        self._ended = self._counter("vllm:request_success", "Choices ended.", "finished_reason")
        self._responses = self._counter("tokenshard:http_responses", "Replies.", "route", "status")
        self._prompt_tokens.labels(**self._labels)  # so that a series begins at 0
        for reason in FinishReason:
            self._ended.labels(**self._labels, finished_reason=reason.value)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for replica in self._engine.replicas():  # vLLM's label for a replica is `engine`.
            labels = self._labels | {"engine": str(replica.replica)}
            for kind, rows in self._values(replica):
                for name, text, value in rows:
                    metric = families.setdefault(name, kind(name, text, labels=list(labels)))
                    metric.add_metric(list(labels.values()), value)
            cache = self.cache_config(replica.stats.kv_blocks)
            labels |= {name: str(value) for name, value in cache.items()}
            info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache.", labels=list(labels))
            families.setdefault(info.name, info).add_metric(list(labels.values()), 1)
        yield from families.values()
        for latencies in self._first_token, self._next_token, self._last_token:
            yield latencies.family(self._labels)

    def _values(self, replica: ReplicaStatus) -> list[tuple[Any, list[tuple[str, str, float]]]]:
        stats, pending = replica.stats, self._pending
        gauges = [(*names, getattr(stats, field)) for field, names in _GAUGES.items()] + [
            ("vllm:kv_cache_usage_perc", "1 is full.", stats.kv_blocks_in_use / stats.kv_blocks),
            ("tokenshard:replica_up", "1 if it can run steps.", replica.problem is None),
        ]
        if replica.replica == 0:  # What belongs to the server stands under the first replica.
            gauges += [
                ("tokenshard:pending_sequences", "Held for clients.", pending.sequences),
                ("tokenshard:pending_bytes", "Set aside for bodies and outputs.", pending.bytes),
            ]
        counters = [(*names, getattr(stats, field)) for field, names in _COUNTERS.items()]
        queried = stats.prefill_tokens + stats.cached_tokens
        counters += [
            ("vllm:prefix_cache_queries", "Tokens that were prefilled or found.", queried),
            ("vllm:prefix_cache_hits", "Tokens that were found.", stats.cached_tokens),
        ]
        return [(GaugeMetricFamily, gauges), (CounterMetricFamily, counters)]

    def cache_config(self, blocks: int) -> dict[str, float]:
        """Under vLLM's names. Trainers and routers choose their concurrency from these."""
        config = self._engine.config
        return {
            "block_size": config.block_size,
            "num_gpu_blocks": blocks,
            "kv_cache_size_tokens": blocks * config.block_size,
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": config.gpu_memory_utilization,
        }

    def watcher(self, request: Request, arrived: float) -> Watcher:
        """Follows one request from the engine's thread, so a slow reader does not skew times."""
        tokens, step, latest = 0, 0, arrived

        def watch() -> None:
            nonlocal tokens, step, latest
            now, count = time.monotonic(), request.progress.tokens
            if count > tokens:
                if tokens:
                    # A request that nobody streams gets the tokens of many steps at once.
                    steps = max(1, min(request.last_step - step, count - tokens))
                    self._next_token.observe((now - latest) / steps, steps)
                else:
                    self._first_token.observe(now - latest)
                    self._prompt_tokens.labels(**self._labels).inc(len(request.prompt))
                tokens, step, latest = count, request.last_step, now
            if request.finished:
                self._last_token.observe(now - arrived)
                for choice in request.choices:
                    self._ended.labels(**self._labels, finished_reason=choice.finish_reason).inc()

        return watch

    def counting(self, app: ASGIApp, paths: Collection[str]) -> ASGIApp:
        """Count `app`'s replies. Labels come from `paths`, never from what a client wrote."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def count(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = scope["path"] if scope["path"] in paths else "other"
                    status = message["status"]
                    self._responses.labels(**self._labels, route=route, status=status).inc()
                await send(message)

            await app(scope, receive, count)

        return counted

    def _counter(self, name: str, text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, text, [*self._labels, *labels], registry=self.registry)
