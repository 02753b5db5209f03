"""Writes JSON for the formats that spell `"2"` and `2` alike. The tool's schema says which is meant."""

import json
import re
from collections.abc import Callable

from streamsvc.chat.formats.json_text import escape
from streamsvc.chat.grammar.schema_types import TYPE_NAMES, allowed_types, listed_strings
from streamsvc.chat.markers import Marker
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reads, Scanner, Sink
from streamsvc.protocol.text import load_json

_TWINS = {"True": "true", "False": "false", "None": "null"}  # some templates teach Python's spelling
_PIECE = re.compile(r'\\.?|"|[A-Za-z]{1,8}|[^\\"A-Za-z]+', re.DOTALL)
_NULLS = ("null", "None")
_CONTAINERS = {"[": "array", "{": "object"}
_LONGEST_HELD = 256  # in pieces


def as_json(text: str) -> tuple[str, str] | None:
    """The JSON spelling of a literal and the name of its type, or None if it is no literal."""
    parts: list[str] = []
    _Respelling(parts.append).write(text + " ")
    text = "".join(parts).strip()
    try:
        value = load_json(text)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    except (ValueError, RecursionError):
        return None
    if isinstance(value, float) and value.is_integer():
        return text, "integer"
    return text, TYPE_NAMES[type(value)]


def write_value(value: object) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _Respelling:
    """Passes on JSON text that comes in pieces, with Python's constants respelt."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._in_string, self._unfinished = sink, False, ""

    def write(self, text: str) -> None:
        pieces, self._unfinished = _PIECE.findall(self._unfinished + text), ""
        for index, piece in enumerate(pieces, 1):
            self._in_string ^= piece == '"'
            if index == len(pieces) and (piece == "\\" or (piece.isalpha() and not self._in_string)):
                self._unfinished = piece
            else:
                self._sink(piece if self._in_string else _TWINS.get(piece, piece))

    def end(self) -> None:
        self._sink(self._unfinished)


class Arguments:
    """A JSON object, written a member at a time.

    A value is held until its type is known. A string is known early, and streams. So does an array or
    object that grows long, though it can then no longer fall back to being a string.
    """

    def __init__(self, call: CallBuilder, *, newline_ends_values: bool = False) -> None:
        self._call, self._newline_ends_values = call, newline_ends_values
        self._newline = ""  # held back, since it is framing if the value's closer follows
        self._opening = "{"
        self._types: set[str] = set()
        self._strings: set[str] = set()  # those that the schema lists
        self._held: list[str] | None = None  # None once the value streams
        self._container: _Respelling | None = None

    def key(self, key: str) -> None:
        self._call.write(f'{self._opening}"{escape(key)}": ')
        self._opening = ", "
        self._types = allowed_types(self._call.parameters, key) or {"string"}
        self._strings = listed_strings(self._call.parameters, key)
        self._held, self._newline, self._container = [], "", None

    def value(
        self, scanner: Scanner, run: re.Pattern[str] | None, closer: Callable[[Scanner], Reads[bool]]
    ) -> Reads[bool]:
        """Read a value and its closer, which is tried wherever `run` stops. False if the call ends first."""
        if closed := (yield from text_until(scanner, self._call, run, closer, self._text)):
            self._end_value()
        elif scanner.cut:
            self._stream_if_container()
        else:
            self._stream_as_string()
        return closed

    def end(self) -> None:
        self._call.write_last("{}" if self._opening == "{" else "}")

    def _text(self, text: str) -> None:
        if self._newline:
            text, self._newline = "\n" + text, ""
        if self._newline_ends_values and text[-1] == "\n":
            text, self._newline = text[:-1], "\n"
        if self._container:
            self._container.write(text)
        elif self._held is None:
            self._call.write(escape(text))
        else:
            self._held.append(text)
            if "string" in self._types and not any(null.startswith("".join(self._held)) for null in _NULLS):
                self._stream_as_string()
            elif len(self._held) == _LONGEST_HELD:
                self._stream_if_container()

    def _end_value(self) -> None:
        text = "".join(self._held or ())
        literal = as_json(text) if text and text not in self._strings else None
        if self._container:
            self._container.end()
        elif literal and literal[1] in self._types - {"string"}:
            self._call.write(literal[0])
        else:
            self._stream_as_string()
            self._call.write('"')

    def _stream_as_string(self) -> None:
        if self._held is not None:
            self._call.write('"' + escape("".join(self._held)))
            self._held = None

    def _stream_if_container(self) -> None:
        text = "".join(self._held or ()).lstrip()
        if _CONTAINERS.get(text[:1]) in self._types:
            self._held, self._container = None, _Respelling(self._call.write)
            self._container.write(text)


def text_until(
    scanner: Scanner,
    call: CallBuilder,
    run: re.Pattern[str] | None,
    closer: Callable[[Scanner], Reads[bool]],
    sink: Sink,
) -> Reads[bool]:
    while True:
        item = yield from scanner.take(run, sink)
        start = scanner.tell()
        if (yield from closer(scanner)):
            return True
        if scanner.cut:  # what is left may be half a closer, and is not the value's
            return False
        scanner.seek(start)
        if isinstance(item, Marker) and not call.absorbs(item):
            return False
        scanner.skip()
        sink(item if isinstance(item, str) else item.spelling)
