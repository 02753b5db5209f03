"""Follows one request for the operator: it updates the metrics, and logs one line of JSON at the end.

Neither has the request's text. An error's message is left out too, since it may quote the request.
"""

import json
import logging
import time
from datetime import UTC, datetime

from msgspec.structs import asdict

from streamsvc.protocol.errors import RequestError, internal_error
from streamsvc.protocol.frames import FinishReason, Usage
from streamsvc.server.metrics import Metrics

log = logging.getLogger(__name__)
request_log = logging.getLogger("streamsvc.requests")


class RequestTrace:
    """The pipeline's `RequestObserver`. Only the first ending that it is told of is recorded."""

    def __init__(self, metrics: Metrics, id: str, route: str) -> None:
        self.id = id
        self._metrics = metrics
        self._route = route
        self._arrival_time = time.perf_counter()
        self._first_token_seconds: float | None = None
        self._last_token_time = 0.0
        self._ended = False

    def tokens_arrived(self) -> None:
        now = time.perf_counter()
        if self._first_token_seconds is None:
            self._first_token_seconds = now - self._arrival_time
            self._metrics.first_token.observe(self._first_token_seconds)
        else:
            self._metrics.between_tokens.observe(now - self._last_token_time)
        self._last_token_time = now

    def finished(self, reason: FinishReason, usage: Usage, malformed_calls: int) -> None:
        if self._ended:
            return
        self._metrics.finishes.labels(reason).inc()
        self._metrics.end_to_end.observe(time.perf_counter() - self._arrival_time)
        self._metrics.malformed_calls.inc(malformed_calls)
        self._end({"finish_reason": reason, "malformed_calls": malformed_calls}, usage)

    def failed(self, code: str, usage: Usage | None = None) -> None:
        if self._ended:
            return
        self._metrics.failures.labels(code).inc()
        self._end({"error": code}, usage)

    def record_failure(self, failure: Exception) -> RequestError:
        """Returns what the client may be told. For a bug that is a 500, and the traceback goes to the log."""
        if not isinstance(failure, RequestError):
            log.error("the request %r failed", self.id, exc_info=failure)
            failure = internal_error()
        self.failed(failure.code)
        return failure

    def _end(self, outcome: dict[str, object], usage: Usage | None) -> None:
        self._ended = True
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"time": now, "id": self.id, "route": self._route, **outcome}
        if usage:
            line |= asdict(usage)
        if usage and self._first_token_seconds is not None:
            line["first_token_ms"] = _milliseconds(self._first_token_seconds)
            self._count_tokens(usage)
        line["ms"] = _milliseconds(time.perf_counter() - self._arrival_time)
        # json.dumps writes ASCII, so an id that a client chose can't break the line or steer a terminal.
        request_log.info("%s", json.dumps(line))

    def _count_tokens(self, usage: Usage) -> None:
        self._metrics.prompt_tokens.inc(usage.prompt_tokens)
        self._metrics.output_tokens.inc(usage.completion_tokens)
        self._metrics.cache_queries.inc(usage.prompt_tokens)
        self._metrics.cache_hits.inc(usage.cached_tokens)


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1e3, 1)
