"""Frames, as the events of one response. An item opens at its first delta, and closes at another's."""

import secrets
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count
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
from streamsvc.server.apis.chat_completions import token_logprobs
from streamsvc.server.apis.responses.request import Create

_Kind = Literal["reasoning", "message", "function_call"]

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_STREAMS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}
_INCOMPLETE = {"length": "max_output_tokens", "cancelled": "interrupted"}


@dataclass
class _Item:
    kind: _Kind
    head: Json
    place: Json  # how its events point to it
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": _STREAMS[self.kind], "text": "".join(self.texts)}
        return part | {"annotations": [], "logprobs": [*self.logprobs]} if self.kind == "message" else part

    def whole(self, status: str) -> Json:
        if self.kind == "function_call":
            return self.head | {"status": status, "arguments": "".join(self.texts)}
        return self.head | {"status": status, "content": [self.part()] if self.texts else []}


class Events:
    def __init__(self, id: str, model: str, request: Request, create: Create, lane: str | None) -> None:
        self.output: list[Json] = []
        self.response: Json = create.echo() | {"id": id, "object": "response", "created_at": int(time.time())}
        self.response |= {"model": model, "parallel_tool_calls": request.parallel_tool_calls}
        self.response |= {"temperature": request.temperature, "top_p": request.top_p}
        self.response |= dict.fromkeys(("error", "incomplete_details", "usage"))
        self._lane, self._numbers = {"stream_id": lane} if lane else {}, count()
        self._members = create.tools.members
        self._open: _Item | None = None
        self._logprobs: list[Json] = []  # they wait for the delta that has their text

    def of(self, frames: list[Frame]) -> Iterator[Json]:
        match frames:
            case [*_, Done(finish_reason="cancelled")]:  # an interrupt discards the item that it cuts
                self._open, frames = None, [frame for frame in frames if isinstance(frame, Start | Done)]
        for frame in frames:
            match frame:
                case Content(text=text):
                    yield from self._delta("message", text, role="assistant")
                case Reasoning(text=text):
                    yield from self._delta("reasoning", text, summary=[])
                case ToolArgs(text=text):
                    yield from self._delta("function_call", text)
                case ToolCall(call_id=id, name=name):
                    yield from self._begin(
                        "function_call", call_id=id, **self._members.get(name, {"name": name})
                    )
                case ToolEnd():
                    yield from self._close(whole=True)
                case Logprobs(tokens=tokens):
                    self._logprobs += token_logprobs(tokens)
                case Start():
                    yield self._state("created", "in_progress")
                    yield self._state("in_progress")
                case Done(finish_reason=reason, usage=usage):
                    yield from self._end(reason, usage)

    def failed(self, error: RequestError) -> Json:
        """Clients know few codes here, so ours is in the message."""
        self.response["error"] = {"code": "server_error", "message": f"{error.code}: {error.message}"}
        return self._state("failed")

    def event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields, **self._lane}

    def _state(self, name: str, status: str | None = None) -> Json:
        self.response |= {"status": status or name, "output": [*self.output]}
        return self.event(name, response=dict(self.response))

    def _delta(self, kind: _Kind, text: str, **head: object) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._begin(kind, **head)
        item = self._open
        assert item
        scored = {"logprobs": self._tokens_of(text, first=not item.texts)} if kind == "message" else {}
        item.texts.append(text)
        item.logprobs += scored.get("logprobs", ())
        yield self.event(f"{_STREAMS[kind]}.delta", **item.place, delta=text, **scored)

    def _tokens_of(self, text: str, *, first: bool) -> list[Json]:
        """Among those that wait are the tokens of reasoning, markers and calls, before it and after."""
        waiting, spelt = self._logprobs, text.encode()
        if not waiting:
            return []
        data = b"".join(bytes(token["bytes"]) for token in waiting)
        at = data.rfind(spelt) if first else data.find(spelt)
        start, end = (at * first, at + len(spelt)) if at >= 0 else (0, len(data))
        ends = list(accumulate(len(token["bytes"]) for token in waiting))
        low, high = bisect_right(ends, start), bisect_left(ends, end) + 1
        self._logprobs = waiting[high:]
        return waiting[low:high]

    def _begin(self, kind: _Kind, **head: object) -> Iterator[Json]:
        yield from self._close()
        id, index = f"{_ID_PREFIXES[kind]}_{secrets.token_hex(12)}", len(self.output)
        self._open = item = _Item(
            kind, {"type": kind, "id": id, **head}, {"item_id": id, "output_index": index}
        )
        yield self.event("output_item.added", output_index=index, item=item.whole("in_progress"))
        if kind != "function_call":
            item.place["content_index"] = 0
            yield self.event("content_part.added", **item.place, part=item.part())

    def _close(self, *, whole: bool | None = None) -> Iterator[Json]:
        """Unless `whole` says, text is whole and a call is not: it has had no `ToolEnd`."""
        if (item := self._open) is None:
            return
        self._open, done, is_call = None, f"{_STREAMS[item.kind]}.done", item.kind == "function_call"
        self.output.append(
            closed := item.whole("completed" if (not is_call if whole is None else whole) else "incomplete")
        )
        if is_call:
            yield self.event(done, **item.place, name=closed["name"], arguments=closed["arguments"])
        else:
            part = item.part()
            yield self.event(
                done, **item.place, **{name: part[name] for name in part.keys() & {"text", "logprobs"}}
            )
            yield self.event("content_part.done", **item.place, part=part)
        yield self.event("output_item.done", output_index=item.place["output_index"], item=closed)

    def _end(self, reason: str, usage: Usage) -> Iterator[Json]:
        yield from self._close(whole=False if reason == "length" else None)
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if reason in _INCOMPLETE:
            self.response["incomplete_details"] = {"reason": _INCOMPLETE[reason]}
        yield self._state("incomplete" if reason in _INCOMPLETE else "completed")
