"""Turns what the parser finds into frames: drops framing whitespace, watches for stop strings, merges."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from streamsvc.chat.parsing.scanner import Sink
from streamsvc.protocol.frames import Content, Frame, Logprobs, Reasoning, Token, ToolArgs, ToolCall, ToolEnd

_LONGEST_FRAMING = 16  # in pieces. More newlines than that are text, and may hold a stop string.


class FrameWriter:
    """Numbers frames. Neighbouring deltas of one kind leave as one, so a late reader gets fewer frames."""

    def __init__(self, id: str) -> None:
        self.id, self.seq = id, 0
        self.calls = self.whole_calls = self.malformed_calls = 0
        self.tokens: list[Token] = []  # for the next `Logprobs`
        self._frames: list[Frame] = []
        self._kind: type[Reasoning | Content | ToolArgs] = Content
        self._texts: list[str] = []

    def take(self) -> list[Frame]:
        self._flush()
        frames, self._frames = self._frames, []
        return frames

    def add(self, kind: type[Frame], *fields: object) -> None:
        self._flush()
        self._frames.append(kind(self.id, self.seq, *fields))  # type: ignore[arg-type]
        self.seq += 1

    def reasoning(self, text: str) -> None:
        if self._kind is not Reasoning:
            self._flush()
            self._kind = Reasoning
        self._texts.append(text)

    def content(self, text: str) -> None:
        if self._kind is not Content:
            self._flush()
            self._kind = Content
        self._texts.append(text)

    def arguments(self, text: str) -> None:
        if self._kind is not ToolArgs:
            self._flush()
            self._kind = ToolArgs
        self._texts.append(text)

    def begin_call(self, name: str) -> None:
        self.add(ToolCall, self.calls, f"call_{secrets.token_hex(12)}", name)
        self.calls += 1

    def end_call(self) -> None:
        self.add(ToolEnd, self.calls - 1)
        self.whole_calls += 1

    def _flush(self) -> None:
        if self.tokens:
            self._frames.append(Logprobs(self.id, self.seq, self.tokens))
            self.seq, self.tokens = self.seq + 1, []
        if text := "".join(self._texts):
            self._texts.clear()
            kind: Any = self._kind
            if kind is ToolArgs:
                self._frames.append(ToolArgs(self.id, self.seq, self.calls - 1, text))
            else:
                self._frames.append(kind(self.id, self.seq, text))
            self.seq += 1


class StopString(Exception):
    """The answer holds a stop string. It unwinds whichever reader was writing."""


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str], sink: Sink) -> None:
        self._stops, self._sink = stops, sink
        self._any = re.compile("|".join(map(re.escape, stops)))
        self._initial = re.compile("|".join(re.escape(stop[0]) for stop in stops))
        self._held = ""

    def write(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if found := self._any.search(text):
            self._sink(text[: found.start()])
            raise StopString
        for initial in self._initial.finditer(text):
            tail = text[initial.start() :]
            if any(stop.startswith(tail) for stop in self._stops):
                text, self._held = text[: initial.start()], tail
                break
        self._sink(text)

    def flush(self) -> None:
        self._sink(self._held)
        self._held = ""


class TextWriter:
    """The reasoning or the answer, less the whitespace that only frames markers.

    That is the newlines that touch a marker, and any whitespace that is all there is between two.
    """

    def __init__(self, sink: Sink, *, framed: bool, stops: Sequence[str] = ()) -> None:
        self._stops = StopFilter(stops, sink) if stops else None
        self._sink = self._stops.write if self._stops else sink
        self._framed = framed
        self._held: list[str] = []
        self._marked = False  # a marker has been
        self.begun = False  # text has been
        self.flowing = False  # text has been, since the last marker

    def write(self, text: str) -> None:
        if self.flowing and not self._held and text[-1] != "\n":
            self._sink(text)
            return
        body = text
        if self._framed:
            body = text.rstrip("\n") if self.flowing or not text.isspace() else ""
        rest = text[len(body) :]
        if body:
            body = "".join(self._held) + body
            self._held.clear()
            # Where text resumes after a call, the whitespace parts it from the text before.
            self._sink(body.lstrip("\n") if self._framed and self._marked and not self.begun else body)
            self.begun = self.flowing = True
        if rest:
            self._held.append(rest)
        if self.flowing and len(self._held) > _LONGEST_FRAMING:
            self._sink("".join(self._held))
            self._held.clear()

    def resume(self) -> None:
        """The prompt has already begun this text."""
        self._held.clear()
        self.begun = self.flowing = True

    def interrupt(self) -> None:
        """A marker follows."""
        self._held.clear()
        self._marked, self.flowing = True, False
        if self._stops:
            self._stops.flush()

    def end(self) -> None:
        if self.flowing or not self._marked:
            self._sink("".join(self._held))
        self.interrupt()
