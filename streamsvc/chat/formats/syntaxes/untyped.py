"""Turns arguments into JSON for the formats that write `"2"` and `2` alike.

The tool's schema says which is meant. The format's reader finds each key, and says what ends a value.
"""

import json
import re

from streamsvc.chat.formats.syntaxes.json_calls import escape
from streamsvc.chat.formats.syntaxes.raw_values import (
    AcceptEnd,
    PythonConstantFilter,
    parse_literal,
    read_raw_text,
)
from streamsvc.chat.grammar.schema_types import allowed_types, enum_strings
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner

_NULL_SPELLINGS = ("null", "None")
_CONTAINER_TYPES = {"[": "array", "{": "object"}
_MAX_BUFFERED_PIECES = 256  # after this many, an array or an object starts to stream


def write_value(value: object) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class UntypedArguments:
    """Writes a call's arguments as a JSON object, one member at a time.

    A value is buffered until its type is known. A string is known early, and then streams. So does an
    array or object that grows long, though it can then no longer fall back to being a string.
    """

    def __init__(self, call: CallBuilder, *, strips_final_newline: bool = False) -> None:
        self._call = call
        self._strips_final_newline = strips_final_newline
        self._has_members = False

        # The rest describes the current value.
        self._allowed_types: set[str] = set()
        self._enum_strings: set[str] = set()
        self._buffer: list[str] | None = None  # None once the value streams
        self._container: PythonConstantFilter | None = None  # set if it streams as an array or object
        self._newline_pending = False  # the newline is dropped if the value's terminator follows

    def begin_member(self, key: str) -> None:
        separator = ", " if self._has_members else "{"
        self._call.write(f'{separator}"{escape(key)}": ')
        self._has_members = True
        self._allowed_types = allowed_types(self._call.parameters, key) or {"string"}
        self._enum_strings = enum_strings(self._call.parameters, key)
        self._buffer = []
        self._container = None
        self._newline_pending = False

    def read_value(
        self, scanner: Scanner, plain_text: re.Pattern[str] | None, accept_end: AcceptEnd
    ) -> Reader[bool]:
        """Read a value and its terminator, as `read_raw_text` does. False if the call ends first."""
        terminated = yield from read_raw_text(scanner, self._call, plain_text, accept_end, self._add_text)
        if terminated:
            self._end_value()
        elif scanner.truncated:
            self._stream_if_container()
        else:
            self._stream_as_string()
        return terminated

    def end(self) -> None:
        self._call.write_closing("}" if self._has_members else "{}")

    def _add_text(self, text: str) -> None:
        if self._newline_pending:
            text = "\n" + text
            self._newline_pending = False
        if self._strips_final_newline and text[-1] == "\n":
            text = text[:-1]
            self._newline_pending = True

        if self._container:
            self._container.write(text)
        elif self._buffer is None:
            self._call.write(escape(text))
        else:
            self._buffer.append(text)
            if "string" in self._allowed_types and not _may_become_null("".join(self._buffer)):
                self._stream_as_string()
            elif len(self._buffer) == _MAX_BUFFERED_PIECES:
                self._stream_if_container()

    def _end_value(self) -> None:
        if self._container:
            self._container.end()
            return
        text = "".join(self._buffer or ())
        literal = parse_literal(text) if text and text not in self._enum_strings else None
        if literal and literal.type_name != "string" and literal.type_name in self._allowed_types:
            self._call.write(literal.json_text)
        else:
            self._stream_as_string()
            self._call.write('"')

    def _stream_as_string(self) -> None:
        if self._buffer is not None:
            self._call.write('"' + escape("".join(self._buffer)))
            self._buffer = None

    def _stream_if_container(self) -> None:
        text = "".join(self._buffer or ()).lstrip()
        if _CONTAINER_TYPES.get(text[:1]) in self._allowed_types:
            self._buffer = None
            self._container = PythonConstantFilter(self._call.write)
            self._container.write(text)


def _may_become_null(text: str) -> bool:
    return any(spelling.startswith(text) for spelling in _NULL_SPELLINGS)
