"""`/v1/responses` over a WebSocket. A lane's responses run in order, and lanes run side by side."""

import asyncio
import re
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from websockets.asyncio.server import ServerConnection

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json
from streamsvc.protocol.stored_turn import Past
from streamsvc.protocol.text import well_formed
from streamsvc.server.apis.chat_completions import error_body
from streamsvc.server.apis.responses.translation import Exchange
from streamsvc.server.transport.http import Head
from streamsvc.server.transport.websocket import Session, bad_frame

if TYPE_CHECKING:
    from streamsvc.server.app import App

_LANE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,256}")


@dataclass
class _Lane:
    name: str | None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    unstored: str | None = None  # its latest response, if that is held only for as long as it is the latest


class LaneSession(Session):
    def __init__(self, app: "App", head: Head, socket: ServerConnection) -> None:
        super().__init__(app, head, socket)
        self._lanes: dict[str | None, _Lane] = {None: _Lane(None)}
        self._seats = asyncio.Semaphore(limits.RUNNING_RESPONSES)
        self._running: dict[str, Exchange] = {}

    async def _handle(self, data: str | bytes) -> None:
        name = None
        try:
            event = self._decode(data)
            name = _lane_name(event)
            match event.pop("type", None):
                case "response.create":
                    self._create(event, name)
                case "response.interrupt":
                    await self._send(self._interrupt(event, name))
                case "response.steer":
                    await self._send(_declined(event, name))
                case _:
                    raise bad_frame('the event\'s `type` must be "response.create" or "response.interrupt"')
        except RequestError as error:
            await self._send(_error(self._app.trace(self._head, name or "").refusal(error), name))

    def _create(self, body: Json, name: str | None) -> None:
        if name not in self._lanes and len(self._lanes) > limits.LANES:
            problem = f"a connection takes {limits.LANES} named lanes"
            raise RequestError(problem, code="websocket_stream_limit_reached", param="stream_id")
        if len(self._tasks) >= limits.OPEN_RESPONSES:
            problem = f"a connection takes {limits.OPEN_RESPONSES} responses at once, waiting ones included"
            raise RequestError(problem, code="too_many_requests", status=429)
        self._spawn(self._respond(body, self._lanes.setdefault(name, _Lane(name))))

    async def _respond(self, body: Json, lane: _Lane) -> None:
        async with lane.turn, self._seats:
            trace = self._app.trace(self._head, lane.name or "")
            try:
                exchange = await Exchange.accept(
                    self._app.ready_pipeline(), self._turns, body, trace, lane.name
                )
                exchange.on_end = partial(self._keep, lane, exchange.generation.id, exchange.store)
                await self._stream(exchange)
            except Exception as failure:
                await self._send(_error(trace.refusal(failure), lane.name))
            if lane.unstored and lane.unstored == body.get("previous_response_id"):  # its sequel has failed
                self._turns.drop(lane.unstored)

    async def _stream(self, exchange: Exchange) -> None:
        self._running[exchange.generation.id] = exchange
        try:
            async with aclosing(exchange.batches(self._send_now)) as batches:
                async for events in batches:
                    self._send_now(events[:-1])  # in one go, so that no other event is numbered among them
                    for event in events[-1:]:
                        await self._send(event)
        finally:
            del self._running[exchange.generation.id]

    def _keep(self, lane: _Lane, id: str, store: bool, past: Past) -> None:
        if lane.unstored:
            self._turns.drop(lane.unstored)
        lane.unstored = None if store else id
        self._turns.keep(id, past)

    def _interrupt(self, event: Json, lane: str | None) -> Json:
        id = well_formed(str(event.get("response_id")))
        if exchange := self._running.get(id):
            exchange.generation.cancel()
            return exchange.events.event("interrupt.accepted", response_id=id)
        error = RequestError("no response with this id is running", code="response_not_found")
        return _in_lane({"type": "response.interrupt.failed", "response_id": id} | error_body(error), lane)


def _lane_name(event: Json) -> str | None:
    name = event.pop("stream_id", None)
    if name is not None and not (isinstance(name, str) and _LANE_NAME.fullmatch(name)):
        problem = "`stream_id` has 1 to 256 letters, digits, `_`, `.` and `-`"
        raise RequestError(problem, code="invalid_stream_id", param="stream_id")
    return name


def _in_lane(event: Json, name: str | None) -> Json:
    return event | {"stream_id": name} if name else event


def _error(error: RequestError, lane: str | None) -> Json:
    return _in_lane({"type": "error", "status": error.status} | error_body(error), lane)


def _declined(event: Json, lane: str | None) -> Json:
    steer = {name: well_formed(event.get(name, "")) for name in ("previous_response_id", "input")}
    problem = "steering is not supported: interrupt the response, or wait for its end, and create another"
    error = error_body(RequestError(problem, code="steering_not_supported"))
    return _in_lane({"type": "response.steer.failed", "sequence_number": 0, "steer": steer} | error, lane)
