"""One request as it is watched: when its deltas came, and whether its stream kept the rules."""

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


class Fault(Exception):
    """Its argument is the kind of error, which results are counted by."""


@dataclass
class Transcript:
    start: float  # when the request was due, which in an open loop may be before it was sent
    deltas: list[float] = field(default_factory=list)
    end: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    _answer: list[str] = field(default_factory=list)
    _arguments: dict[int, list[str]] = field(default_factory=dict)
    _frames: int = 0
    _finish_reason: str | None = None

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    def frame(self, frame: Frame | Error) -> None:
        """One of streamsvc's own."""
        if self.end is not None:
            raise Fault("output after the end")
        if isinstance(frame, Error):
            raise Fault(frame.code)
        if frame.seq != self._frames or isinstance(frame, Start) != (frame.seq == 0):
            raise Fault("out of order")
        self._frames += 1
        match frame:
            case Content(text=text):
                self._delta(text)
            case Reasoning():
                self._delta("")
            case ToolCall(index=index):
                self._call_delta(index, "", opens=True)
            case ToolArgs(index=index, text=text):
                self._call_delta(index, text, opens=False)
            case ToolEnd(index=index):
                self._check_arguments(index)
            case Done(usage=usage):
                self._end(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)

    def chunk(self, chunk: Json | None) -> None:
        """One of OpenAI's. None stands for `[DONE]`."""
        if self.end is not None:
            raise Fault("output after the end")
        if chunk is None:
            if self._finish_reason is None or not self.output_tokens:
                raise Fault("no usage" if self._finish_reason else "no ending")
            return self._end(self.prompt_tokens, self.cached_tokens, self.output_tokens)
        if "error" in chunk:
            raise Fault(error_code(chunk) or "error in mid-stream")
        for choice in chunk.get("choices") or ():
            self._choice(choice.get("delta") or {}, choice.get("finish_reason"))
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return None

    def _choice(self, delta: Json, finish_reason: str | None) -> None:
        has_text = delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        if self._finish_reason and (finish_reason or has_text or delta.get("tool_calls")):
            raise Fault("output after the end")
        if has_text:
            self._delta(delta.get("content") or "")
        for call in delta.get("tool_calls") or ():
            text = (call.get("function") or {}).get("arguments") or ""
            self._call_delta(call["index"], text, opens=call["index"] not in self._arguments)
        self._finish_reason = self._finish_reason or finish_reason
        if finish_reason == "tool_calls":
            for index in self._arguments:
                self._check_arguments(index)

    def _delta(self, answer: str) -> None:
        self.deltas.append(time.perf_counter())
        self._answer.append(answer)

    def _call_delta(self, index: int, text: str, *, opens: bool) -> None:
        if index != len(self._arguments) - (not opens) or index < 0:
            raise Fault("out of order")
        self._arguments.setdefault(index, []).append(text)
        self._delta("")

    def _check_arguments(self, index: int) -> None:
        try:
            msgspec.json.decode("".join(self._arguments.get(index, ())), type=Json)
        except msgspec.DecodeError:
            raise Fault("arguments that don't parse") from None

    def _end(self, *usage: int) -> None:
        self.prompt_tokens, self.cached_tokens, self.output_tokens = usage
        self.end = time.perf_counter()


def error_code(body: Json) -> str | None:
    code = error.get("code") if isinstance(error := body.get("error"), dict) else None
    return code[:60] if isinstance(code, str) else None
