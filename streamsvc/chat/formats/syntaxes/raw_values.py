"""Reads values that are not written as JSON, for `untyped` and `bare_key_json`.

Such a value has no escapes, and runs up to a terminator. Its text may spell a number or another literal.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from streamsvc.chat.grammar.schema_types import TYPE_NAMES
from streamsvc.chat.markers import Marker
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner, Sink
from streamsvc.protocol.text import load_json

# Consumes a value's terminator and returns True, if the value ends here. After False, the caller seeks back.
AcceptEnd = Callable[[Scanner], Reader[bool]]

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # some templates teach these
_LEXEME = re.compile(r'\\.?|"|[A-Za-z]{1,8}|[^\\"A-Za-z]+', re.DOTALL)


def read_raw_text(
    scanner: Scanner, call: CallBuilder, plain_text: re.Pattern[str] | None, accept_end: AcceptEnd, sink: Sink
) -> Reader[bool]:
    """Pass a value's text to `sink`, and consume its terminator. False if the call ends first.

    `accept_end` is tried at each marker, and wherever `plain_text` stops matching.
    """
    while True:
        item = yield from scanner.read_while(plain_text, sink)
        start = scanner.tell()
        if (yield from accept_end(scanner)):
            return True
        if scanner.truncated:  # the rest may be half a terminator, so it is not added to the value
            return False
        scanner.seek(start)
        if isinstance(item, Marker) and call.is_ended_by(item):
            return False
        scanner.advance()
        sink(item if isinstance(item, str) else item.spelling)


class JsonLiteral(NamedTuple):
    json_text: str
    type_name: str  # as in a JSON schema


def parse_literal(text: str) -> JsonLiteral | None:
    """None if the text is not a JSON value, even allowing for Python's constants."""
    parts: list[str] = []
    PythonConstantFilter(parts.append).write(text + " ")  # the space ends the last word
    json_text = "".join(parts).strip()
    try:
        value = load_json(json_text)
        json.dumps(value, allow_nan=False)  # rejects 1e999, which is read as infinity
    except (ValueError, RecursionError):
        return None
    if isinstance(value, float) and value.is_integer():
        return JsonLiteral(json_text, "integer")
    return JsonLiteral(json_text, TYPE_NAMES[type(value)])


class PythonConstantFilter:
    """Passes on JSON text as it arrives, with `True`, `False` and `None` outside strings spelled as JSON."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._in_string = False
        self._unfinished = ""  # a word or an escape that the next text may continue

    def write(self, text: str) -> None:
        lexemes = _LEXEME.findall(self._unfinished + text)
        self._unfinished = ""
        last_index = len(lexemes) - 1
        for index, lexeme in enumerate(lexemes):
            if lexeme == '"':
                self._in_string = not self._in_string
            if index == last_index and (lexeme == "\\" or (lexeme.isalpha() and not self._in_string)):
                self._unfinished = lexeme
            elif self._in_string:
                self._sink(lexeme)
            else:
                self._sink(_PYTHON_CONSTANTS.get(lexeme, lexeme))

    def end(self) -> None:
        self._sink(self._unfinished)
