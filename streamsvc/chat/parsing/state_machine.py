"""The state machine: what each marker does to an assistant's turn.

Text goes to the reasoning or to the answer. A marker that fits the state changes it, and any other
goes out as its spelling.

    marker      in the reasoning                      in the answer
    THINK       dropped, if no text came before       opens reasoning, if the answer has not begun
    THINK_END   opens the answer                      dropped, if the answer has not begun
    CALL        a call, if a declared name follows    a call, if any name follows
    CALL_END    dropped, if a call is owed one        the same
    CALLS_END   dropped, if there has been a call     the same
    HEADER      the header says what comes next       the same

After a call, the state is what it was before.
"""

import re
from collections.abc import Sequence
from functools import cache

from streamsvc.chat.markers import CUT, Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.frame_writer import FrameWriter, TextWriter
from streamsvc.chat.parsing.scanner import SPACE, Reads, Scanner, is_closer
from streamsvc.chat.parsing.syntax import Header, OutputSyntax
from streamsvc.protocol.request import Json

_NAME = re.compile(r"[\w.:/@-]+")
_LETTERS = re.compile(r"[a-z]*")


@cache
def _until(literal: str) -> re.Pattern[str]:
    """Matches text up to `literal`, or up to a start of it that the piece ends with."""
    first, rest = re.escape(literal[0]), ""
    for char in reversed(literal[1:]):
        rest = rf"(?:\Z|{re.escape(char)}{rest})"
    return re.compile(f"[^{first}]*+(?:{first}(?!{rest})[^{first}]*+)*+")


class TurnStateMachine:
    def __init__(
        self,
        format: OutputSyntax,
        scanner: Scanner,
        out: FrameWriter,
        tools: dict[str, Json],
        stops: Sequence[str],
    ) -> None:
        self._format, self._scanner, self._out, self._tools = format, scanner, out, tools
        framed = bool(format.markers) and format.header is None
        self.reasoning = TextWriter(out.reasoning, framed=framed)
        self.answer = TextWriter(out.content, framed=framed, stops=stops)
        self.text_writer = self.answer
        self._bare_call = format.bare_call if tools else None
        self._tried_up_to = (0, 0)  # text that has failed as a bare call is not read as one again
        self._owed_closer = False

    def run(self) -> Reads[None]:
        scanner = self._scanner
        answer_text = _until(self._bare_call) if self._bare_call else None
        while True:
            text_writer = self.text_writer
            run = None if text_writer is self.reasoning else answer_text if text_writer.flowing else SPACE
            item = yield from scanner.take(run, text_writer.write)
            if isinstance(item, str):
                if not (yield from self._unmarked_structure()):
                    scanner.skip()
                    text_writer.write(item)
            elif item.role is Role.END:
                return text_writer.end()
            else:
                scanner.skip()
                if not (yield from self._marker(item)):
                    text_writer.write(item.spelling)

    def _marker(self, marker: Marker) -> Reads[bool]:
        """Act on a marker, or say that it means nothing here."""
        thinking = self.text_writer is self.reasoning
        match marker.role:
            case Role.THINK if not (self.reasoning.flowing if thinking else self.answer.begun):
                self._enter(self.reasoning)
                yield from self._label()
            case Role.THINK_END if thinking or not self.answer.begun:
                self._enter(self.answer)
            case Role.CALL:
                return (yield from self._call(self._attempt(declared_only=thinking)))
            case Role.CALL_END if self._owed_closer:
                self._owed_closer = False
                self.text_writer.interrupt()
            case Role.CALLS_END if self._out.calls:
                self.text_writer.interrupt()
            case Role.HEADER if self._format.header:
                text_writer, self.text_writer = (
                    self.text_writer,
                    self.answer,
                )  # a header's tokens don't count as reasoning
                header = yield from self._format.header(self._scanner)
                self.text_writer = text_writer
                if header is None:
                    return False
                yield from self._message(header)
            case _:
                return False
        return True

    def _enter(self, text_writer: TextWriter) -> None:
        self.text_writer.interrupt()
        text_writer.interrupt()
        self.text_writer = text_writer

    def _label(self) -> Reads[bool]:
        if not (label := self._format.reasoning_label):
            return False
        start = self._scanner.tell()
        yield from self._scanner.take(SPACE)
        word, following = yield from self._scanner.word(_LETTERS)
        if word == label or (
            following is CUT and self.text_writer is self.reasoning and label.startswith(word)
        ):
            return True
        self._scanner.seek(start)
        return False

    def _message(self, header: Header) -> Reads[None]:
        self._enter(self.answer)
        call = self._attempt(declared_only=header.reasoning)
        name = header.recipient or ""
        if name not in self._tools and name.removesuffix("json") in self._tools:  # its content type, stuck on
            name = name.removesuffix("json")
        if call.begin(name):
            yield from self._call(call)
        elif header.reasoning:
            self._enter(self.reasoning)

    def _unmarked_structure(self) -> Reads[bool]:
        """At the answer's start, or at text that looks like a call: see if an opener is merely missing."""
        scanner, start = self._scanner, self._scanner.tell()
        if not self.answer.begun and (yield from self._label()):
            if (yield from scanner.upcoming()) == self._format.marker(Role.THINK_END):
                return True
            scanner.seek(start)
        if not self._tools or start < self._tried_up_to:
            return False
        first = self._format.bare_call_first and not self.answer.flowing
        if not (first or (self._bare_call and (yield from scanner.accept(self._bare_call)))):
            return False
        scanner.seek(start)
        call = self._attempt(declared_only=True, tentative=not self._format.unmarked_calls)
        return (yield from self._call(call))

    def _attempt(self, *, declared_only: bool, tentative: bool = False) -> CallBuilder:
        def accepts(name: str) -> bool:
            return name in self._tools or (not declared_only and bool(_NAME.fullmatch(name)))

        thinking = self.text_writer is self.reasoning
        return CallBuilder(
            self._out, self.text_writer, self._tools, accepts, tentative=tentative, thinking=thinking
        )

    def _call(self, call: CallBuilder) -> Reads[bool]:
        """Read a call and its closer. If it is none, consume nothing."""
        scanner, start = self._scanner, self._scanner.tell()
        if self._format.call:
            yield from self._format.call(scanner, call)
        if call.name is None or (call.tentative and not is_closer((yield from scanner.upcoming()))):
            self._tried_up_to = scanner.tell()
            scanner.seek(start)
            return False
        following = yield from scanner.upcoming()
        closed = is_closer(following)
        if scanner.cut:
            yield from scanner.take(None)  # what is left is a scrap of the call's syntax, and not text
            return True
        if isinstance(following, Marker):
            yield from scanner.take(SPACE)
        if closed:
            scanner.skip()
        self._owed_closer = not closed
        call.finish()
        return True
