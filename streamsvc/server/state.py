"""What all of the server's requests share."""

import time

from streamsvc.pipeline.core import Pipeline
from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.reply import ReasoningField
from streamsvc.server.metrics import Metrics
from streamsvc.server.stream_store import StreamLimits, StreamStore
from streamsvc.server.transport.http import ConnectionCount
from streamsvc.server.turn_store import TurnBudget, TurnStore


class ServerState:
    def __init__(
        self, reasoning_field: ReasoningField, stream_limits: StreamLimits, connections: ConnectionCount
    ) -> None:
        self.pipeline: Pipeline | None = None  # None while the model loads
        self.reasoning_field = reasoning_field
        self.started = int(time.time())
        self.metrics = Metrics(lambda: self.pipeline, connections)
        self.streams = StreamStore(stream_limits)
        self.turn_budget = TurnBudget(limits.TURN_BYTES)
        # Turns that came by POST. Each WebSocket has a store of its own, under the same budget.
        self.posted_turns = TurnStore(self.turn_budget, limits.TURN_BYTES, limits.TURN_SECONDS)

    def ready_pipeline(self) -> Pipeline:
        if self.pipeline is None:
            raise RequestError("the server is starting", code="not_ready", status=503)
        return self.pipeline
