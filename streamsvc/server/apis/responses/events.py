"""Translates frames into the events of one response, and builds the response object along the way.

A response's output is a list of items: reasoning, messages and function calls. An item opens at its first
delta, and closes when another opens or the response ends.
"""

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import (
    Content,
    Done,
    Frame,
    Logprobs,
    Reasoning,
    Start,
    ToolArgs,
    ToolCall,
    ToolEnd,
    Usage,
)
from streamsvc.protocol.request import Json, Request
from streamsvc.server.apis.responses.logprobs import PendingLogprobs
from streamsvc.server.apis.responses.request import ResponseRequest

_ItemKind = Literal["reasoning", "message", "function_call"]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_TEXT_TYPES = {  # each kind's text streams as `response.TYPE.delta` and `response.TYPE.done`
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


@dataclass
class _OutputItem:
    kind: _ItemKind
    fields: Json  # those that are known when it opens
    location: Json  # the fields by which an event points to it
    deltas: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    def content_part(self) -> Json:
        part: Json = {"type": _TEXT_TYPES[self.kind], "text": self.text}
        if self.kind == "message":
            part |= {"annotations": [], "logprobs": list(self.logprobs)}
        return part

    def to_json(self, status: str) -> Json:
        if self.kind == "function_call":
            return self.fields | {"status": status, "arguments": self.text}
        return self.fields | {"status": status, "content": [self.content_part()] if self.deltas else []}


class ResponseEvents:
    def __init__(
        self, id: str, model: str, chat_request: Request, request: ResponseRequest, lane: str | None
    ) -> None:
        self.output: list[Json] = []  # the closed items
        self.error: RequestError | None = None
        self.response: Json = request.echoed_fields() | {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "parallel_tool_calls": chat_request.parallel_tool_calls,
            "temperature": chat_request.temperature,
            "top_p": chat_request.top_p,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._tools = request.tools
        # By finish reason. After an interrupt, Codex takes any reason but "interrupted" for a failure.
        # The SDK's types refuse that one, and have no other that fits.
        self._incomplete_reasons = {
            "length": "max_output_tokens",
            "cancelled": "interrupted" if request.is_from_codex else None,
        }
        self._lane_field = {"stream_id": lane} if lane else {}
        self._sequence_numbers = count()
        self._open_item: _OutputItem | None = None
        self._logprobs = PendingLogprobs()

    def translate(self, frames: list[Frame]) -> Iterator[Json]:
        if frames and isinstance(frames[-1], Done) and frames[-1].finish_reason == "cancelled":
            # An interrupt discards the item that it cuts short.
            self._open_item = None
            frames = [frame for frame in frames if isinstance(frame, Start | Done)]
        for frame in frames:
            match frame:
                case Content(text=text):
                    yield from self._delta("message", text, role="assistant")
                case Reasoning(text=text):
                    yield from self._delta("reasoning", text, summary=[])
                case ToolArgs(text=text):
                    yield from self._delta("function_call", text)
                case ToolCall(call_id=id, name=name):
                    yield from self._open("function_call", call_id=id, **self._tools.name_fields(name))
                case ToolEnd():
                    yield from self._close("completed")
                case Logprobs(tokens=tokens):
                    self._logprobs.add(tokens)
                case Start():
                    yield self._status_event("created", status="in_progress")
                    yield self._status_event("in_progress", status="in_progress")
                case Done(finish_reason=reason, usage=usage):
                    yield from self._finish(reason, usage)

    def failed(self, error: RequestError) -> Json:
        """The SDKs accept only a few codes here, so ours goes in the message."""
        self.error = error
        self.response["error"] = {"code": "server_error", "message": f"{error.code}: {error.message}"}
        return self._status_event("failed", status="failed")

    def event(self, name: str, /, **fields: object) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{name}", "sequence_number": number, **fields, **self._lane_field}

    def _status_event(self, name: str, *, status: str) -> Json:
        self.response |= {"status": status, "output": list(self.output)}
        return self.event(name, response=dict(self.response))

    def _delta(self, kind: _ItemKind, text: str, **item_fields: object) -> Iterator[Json]:
        if self._open_item is None or self._open_item.kind != kind:
            yield from self._open(kind, **item_fields)
        item = self._open_item
        assert item
        event = self.event(f"{_TEXT_TYPES[kind]}.delta", **item.location, delta=text)
        if kind == "message":
            event["logprobs"] = self._logprobs.take(text, starts_item=not item.deltas)
            item.logprobs += event["logprobs"]
        item.deltas.append(text)
        yield event

    def _open(self, kind: _ItemKind, **item_fields: object) -> Iterator[Json]:
        yield from self._close()
        id = f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}"
        index = len(self.output)
        item = _OutputItem(
            kind,
            fields={"type": kind, "id": id, **item_fields},
            location={"item_id": id, "output_index": index},
        )
        self._open_item = item
        yield self.event("output_item.added", output_index=index, item=item.to_json("in_progress"))
        if kind != "function_call":
            item.location["content_index"] = 0
            yield self.event("content_part.added", **item.location, part=item.content_part())

    def _close(self, status: str | None = None) -> Iterator[Json]:
        """With no `status`, text is complete, and a call is not, since it has had no `ToolEnd`."""
        item = self._open_item
        if item is None:
            return
        self._open_item = None
        if status is None:
            status = "incomplete" if item.kind == "function_call" else "completed"
        closed = item.to_json(status)
        self.output.append(closed)

        text_done = f"{_TEXT_TYPES[item.kind]}.done"
        if item.kind == "function_call":
            yield self.event(text_done, **item.location, name=closed["name"], arguments=item.text)
        else:
            logprobs_field = {"logprobs": item.logprobs} if item.kind == "message" else {}
            yield self.event(text_done, **item.location, text=item.text, **logprobs_field)
            yield self.event("content_part.done", **item.location, part=item.content_part())
        yield self.event("output_item.done", output_index=item.location["output_index"], item=closed)

    def _finish(self, reason: str, usage: Usage) -> Iterator[Json]:
        yield from self._close("incomplete" if reason == "length" else None)
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if reason in self._incomplete_reasons:
            self.response["incomplete_details"] = {"reason": self._incomplete_reasons[reason]}
            yield self._status_event("incomplete", status="incomplete")
        else:
            yield self._status_event("completed", status="completed")
