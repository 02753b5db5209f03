"""The record of one request: when its deltas came, and whether its stream kept the protocol's rules.

A driver passes it each of streamsvc's frames or OpenAI's chunks. A broken rule raises `RequestFailure`.
"""

import time
from dataclasses import dataclass, field

import msgspec

from streamsvc.protocol.frames import (
    Content,
    Done,
    Error,
    Frame,
    Reasoning,
    Start,
    ToolArgs,
    ToolCall,
    ToolEnd,
)
from streamsvc.protocol.request import Json


class RequestFailure(Exception):
    """Its message is the kind of error, by which the results count it."""

    def __init__(self, kind: str | None, details: str = "") -> None:
        super().__init__(kind)
        self.details = details


@dataclass
class Transcript:
    """Its times are those of `time.perf_counter`."""

    start: float  # when the request was due, which in an open loop may be before it was sent
    delta_times: list[float] = field(default_factory=list)
    end: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    _answer_pieces: list[str] = field(default_factory=list)
    _argument_pieces: dict[int, list[str]] = field(default_factory=dict)  # by the tool call's index
    _frame_count: int = 0
    _finish_reason: str | None = None

    @property
    def answer(self) -> str:
        return "".join(self._answer_pieces)

    def record_frame(self, frame: Frame | Error) -> None:
        if self.end is not None:
            raise RequestFailure("output after the end")
        if isinstance(frame, Error):
            raise RequestFailure(frame.code)
        is_first = self._frame_count == 0
        if frame.seq != self._frame_count or isinstance(frame, Start) != is_first:
            raise RequestFailure("out of order")
        self._frame_count += 1
        match frame:
            case Content(text=text):
                self._record_delta(answer=text)
            case Reasoning():
                self._record_delta()
            case ToolCall(index=index):
                self._open_call(index)
                self._record_delta()
            case ToolArgs(index=index, text=text):
                self._record_arguments(index, text)
            case ToolEnd(index=index):
                self._check_arguments(index)
            case Done(usage=usage):
                self.prompt_tokens = usage.prompt_tokens
                self.cached_tokens = usage.cached_tokens
                self.output_tokens = usage.completion_tokens
                self.end = time.perf_counter()

    def record_chunk(self, chunk: Json | None) -> None:
        """Takes a chunk of a streamed chat completion. None stands for `[DONE]`."""
        if self.end is not None:
            raise RequestFailure("output after the end")
        if chunk is None:
            self._end_chunks()
            return
        if "error" in chunk:
            raise RequestFailure(error_code(chunk) or "error in mid-stream")
        for choice in chunk.get("choices") or ():
            self._record_choice(choice.get("delta") or {}, choice.get("finish_reason"))
        if usage := chunk.get("usage"):
            self.prompt_tokens = usage["prompt_tokens"]
            self.output_tokens = usage["completion_tokens"]
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = details.get("cached_tokens") or 0

    def _end_chunks(self) -> None:
        if self._finish_reason is None:
            raise RequestFailure("no ending")
        if not self.output_tokens:
            raise RequestFailure("no usage" if self._finish_reason else "no ending")
        self.end = time.perf_counter()

    def _record_choice(self, delta: Json, finish_reason: str | None) -> None:
        has_text = delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        calls = delta.get("tool_calls") or ()
        if self._finish_reason and (finish_reason or has_text or calls):
            raise RequestFailure("output after the end")
        if has_text:
            self._record_delta(answer=delta.get("content") or "")
        for call in calls:
            function = call.get("function") or {}
            if call["index"] not in self._argument_pieces:
                self._open_call(call["index"])
            self._record_arguments(call["index"], function.get("arguments") or "")
        self._finish_reason = self._finish_reason or finish_reason
        if finish_reason == "tool_calls":
            for index in self._argument_pieces:
                self._check_arguments(index)

    def _record_delta(self, answer: str = "") -> None:
        self.delta_times.append(time.perf_counter())
        self._answer_pieces.append(answer)

    def _open_call(self, index: int) -> None:
        if index != len(self._argument_pieces):
            raise RequestFailure("out of order")
        self._argument_pieces[index] = []

    def _record_arguments(self, index: int, text: str) -> None:
        """Only the latest call may get more arguments."""
        if not self._argument_pieces or index != len(self._argument_pieces) - 1:
            raise RequestFailure("out of order")
        self._argument_pieces[index].append(text)
        self._record_delta()

    def _check_arguments(self, index: int) -> None:
        arguments = "".join(self._argument_pieces.get(index, ()))
        try:
            msgspec.json.decode(arguments, type=Json)
        except msgspec.DecodeError:
            raise RequestFailure("arguments that don't parse") from None


def error_code(body: Json) -> str | None:
    """The code in an error body of OpenAI's shape, cut short enough to be a table's cell."""
    error = body.get("error")
    code = error.get("code") if isinstance(error, dict) else None
    return code[:60] if isinstance(code, str) else None
