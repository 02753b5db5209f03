"""What an operator sees: Prometheus metrics, and a line of JSON for each request. Neither has its text."""

import asyncio
import json
import logging
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from streamsvc.pipeline.core import Pipeline
from streamsvc.protocol.errors import RequestError, internal_error
from streamsvc.protocol.frames import FinishReason, Usage

log = logging.getLogger(__name__)
request_log = logging.getLogger("streamsvc.requests")

_PREFIX = "streamsvc:"  # what follows it is vLLM's name, where vLLM has the same measure
_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3.5, 5, 7.5)]


class _Durations(Collector):
    """A histogram for one thread. prometheus-client's own takes two locks and a scan, for every token."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = _PREFIX + name, meaning
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(self._counts), strict=True)
        yield HistogramMetricFamily(self._name, self._meaning, list(buckets), self._sum)


class Monitor(Collector):
    def __init__(self, pipeline: Callable[[], Pipeline | None], connections: Callable[[], int]) -> None:
        self._pipeline, self._connections = pipeline, connections
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str) -> _Durations:
            registry.register(durations := _Durations(name, meaning))
            return durations

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "Between a request's tokens.")
        self.whole = histogram("e2e_request_latency_seconds", "From arrival to the finish.")
        self.finishes = counter("request_success", "Requests that finished.", "finished_reason")
        self.failures = counter("request_failure", "Requests that were refused, failed or left.", "code")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.output_tokens = counter("generation_tokens", "Generated tokens.")
        self.cache_queries = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self.cache_hits = counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self.malformed_calls = counter("malformed_tool_calls", "Calls whose arguments don't parse.")

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(_PREFIX + "connections", "Open connections.", self._connections())
        yield GaugeMetricFamily(_PREFIX + "tasks", "The event loop's tasks.", len(asyncio.all_tasks()))
        if (pipeline := self._pipeline()) is None:
            return
        traffic, stats = pipeline.traffic, pipeline.backend.stats
        yield GaugeMetricFamily(_PREFIX + "num_requests_waiting", "With no token yet.", traffic.queued)
        yield GaugeMetricFamily(_PREFIX + "num_requests_running", "Generating.", len(traffic.running))
        if stats:
            yield GaugeMetricFamily(_PREFIX + "kv_cache_usage_perc", "Pages held, 0 to 1.", stats.cache_use)
            yield CounterMetricFamily(_PREFIX + "num_preemptions", "For want of pages.", stats.preemptions)
            yield CounterMetricFamily(_PREFIX + "engine_restarts", "Deaths and hangs.", stats.restarts)


class Trace:
    """The `Watcher` of one request. It is written once, by the first ending that it hears of."""

    def __init__(self, monitor: Monitor, id: str, route: str) -> None:
        self._monitor, self.id, self._route = monitor, id, route
        self._arrival = time.perf_counter()
        self._first: float | None = None
        self._latest = 0.0
        self._written = False

    def tokens_came(self) -> None:
        now = time.perf_counter()
        if self._first is None:
            self._first = now - self._arrival
            self._monitor.first_token.observe(self._first)
        else:
            self._monitor.between_tokens.observe(now - self._latest)
        self._latest = now

    def finished(self, reason: FinishReason, usage: Usage, malformed_calls: int) -> None:
        self._monitor.finishes.labels(reason).inc()
        self._monitor.whole.observe(time.perf_counter() - self._arrival)
        self._monitor.malformed_calls.inc(malformed_calls)
        self._write({"finish_reason": reason, "malformed_calls": malformed_calls}, usage)

    def failed(self, code: str, usage: Usage | None = None) -> None:
        """An error's message is left out, since it may quote the request."""
        if not self._written:
            self._monitor.failures.labels(code).inc()
            self._write({"error": code}, usage)

    def refusal(self, failure: Exception) -> RequestError:
        """Record a failure, and give what its client may be told."""
        if not isinstance(failure, RequestError):
            log.error("the request %r failed", self.id, exc_info=failure)
            failure = internal_error()
        self.failed(failure.code)
        return failure

    def _write(self, outcome: dict[str, object], usage: Usage | None) -> None:
        self._written, monitor = True, self._monitor
        when = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "id": self.id, "route": self._route, **outcome}
        if usage:
            line |= {name: getattr(usage, name) for name in usage.__struct_fields__}
        if usage and self._first is not None:
            line["first_token_ms"] = round(self._first * 1e3, 1)
            monitor.prompt_tokens.inc(usage.prompt_tokens)
            monitor.output_tokens.inc(usage.completion_tokens)
            monitor.cache_queries.inc(usage.prompt_tokens)
            monitor.cache_hits.inc(usage.cached_tokens)
        line["ms"] = round((time.perf_counter() - self._arrival) * 1e3, 1)
        request_log.info("%s", json.dumps(line))  # in ASCII: a client's id can't break a line or terminal
