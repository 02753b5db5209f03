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

from streamsvc.chat.formats.interface import Format, Header
from streamsvc.chat.parsing.call_builder import Call
from streamsvc.chat.parsing.frame_writer import Prose, Writer
from streamsvc.chat.parsing.scanner import CUT, SPACE, Marker, Reads, Role, Tape, is_closer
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


class Turn:
    def __init__(
        self, format: Format, tape: Tape, out: Writer, tools: dict[str, Json], stops: Sequence[str]
    ) -> None:
        self._format, self._tape, self._out, self._tools = format, tape, out, tools
        framed = bool(format.markers) and format.header is None
        self.reasoning = Prose(out.reasoning, framed=framed)
        self.answer = Prose(out.content, framed=framed, stops=stops)
        self.prose = self.answer
        self._bare_call = format.bare_call if tools else None
        self._tried_up_to = (0, 0)  # text that has failed as a bare call is not read as one again
        self._owed_closer = False

    def run(self) -> Reads[None]:
        tape = self._tape
        answer_text = _until(self._bare_call) if self._bare_call else None
        while True:
            prose = self.prose
            run = None if prose is self.reasoning else answer_text if prose.flowing else SPACE
            item = yield from tape.take(run, prose.write)
            if isinstance(item, str):
                if not (yield from self._unmarked_structure()):
                    tape.skip()
                    prose.write(item)
            elif item.role is Role.END:
                return prose.end()
            else:
                tape.skip()
                if not (yield from self._marker(item)):
                    prose.write(item.spelling)

    def _marker(self, marker: Marker) -> Reads[bool]:
        """Act on a marker, or say that it means nothing here."""
        thinking = self.prose is self.reasoning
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
                self.prose.interrupt()
            case Role.CALLS_END if self._out.calls:
                self.prose.interrupt()
            case Role.HEADER if self._format.header:
                prose, self.prose = self.prose, self.answer  # a header's tokens don't count as reasoning
                header = yield from self._format.header(self._tape)
                self.prose = prose
                if header is None:
                    return False
                yield from self._message(header)
            case _:
                return False
        return True

    def _enter(self, prose: Prose) -> None:
        self.prose.interrupt()
        prose.interrupt()
        self.prose = prose

    def _label(self) -> Reads[bool]:
        if not (label := self._format.reasoning_label):
            return False
        start = self._tape.tell()
        yield from self._tape.take(SPACE)
        word, following = yield from self._tape.word(_LETTERS)
        if word == label or (following is CUT and self.prose is self.reasoning and label.startswith(word)):
            return True
        self._tape.seek(start)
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
        tape, start = self._tape, self._tape.tell()
        if not self.answer.begun and (yield from self._label()):
            if (yield from tape.upcoming()) == self._format.marker(Role.THINK_END):
                return True
            tape.seek(start)
        if not self._tools or start < self._tried_up_to:
            return False
        first = self._format.bare_call_first and not self.answer.flowing
        if not (first or (self._bare_call and (yield from tape.accept(self._bare_call)))):
            return False
        tape.seek(start)
        call = self._attempt(declared_only=True, tentative=not self._format.unmarked_calls)
        return (yield from self._call(call))

    def _attempt(self, *, declared_only: bool, tentative: bool = False) -> Call:
        def accepts(name: str) -> bool:
            return name in self._tools or (not declared_only and bool(_NAME.fullmatch(name)))

        thinking = self.prose is self.reasoning
        return Call(self._out, self.prose, self._tools, accepts, tentative=tentative, thinking=thinking)

    def _call(self, call: Call) -> Reads[bool]:
        """Read a call and its closer. If it is none, consume nothing."""
        tape, start = self._tape, self._tape.tell()
        if self._format.call:
            yield from self._format.call(tape, call)
        if call.name is None or (call.tentative and not is_closer((yield from tape.upcoming()))):
            self._tried_up_to = tape.tell()
            tape.seek(start)
            return False
        following = yield from tape.upcoming()
        closed = is_closer(following)
        if tape.cut:
            yield from tape.take(None)  # what is left is a scrap of the call's syntax, and not text
            return True
        if isinstance(following, Marker):
            yield from tape.take(SPACE)
        if closed:
            tape.skip()
        self._owed_closer = not closed
        call.finish()
        return True
