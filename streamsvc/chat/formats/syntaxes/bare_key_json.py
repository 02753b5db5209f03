"""Reads and writes Gemma 4's arguments: JSON with bare keys, and a control token for its quote.

The syntax shows each value's type, so it is transcribed to JSON as it arrives, without the tool's schema.
The reader also accepts JSON's own strings, and strings that lack their opening quote or both quotes.
"""

import json
import re
from collections.abc import Iterator

from streamsvc.chat.formats.syntaxes.json_calls import copy_string, escape
from streamsvc.chat.formats.syntaxes.raw_values import parse_literal, read_raw_text
from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import ANY_TEXT, Reader, Scanner

QUOTE = Marker('<|"|>', Role.PART)
_OPENING_QUOTES = (QUOTE, '"')
_CLOSING_BRACKETS = {"{": "}", "[": "]"}

_KEY = re.compile(r"[^:{}\]]*")
_SEPARATORS = re.compile(r"[\s,]*")
_UNQUOTED_VALUE = re.compile(r"[^,}\]]*")
_KEY_THAT_NEEDS_NO_QUOTES = re.compile(r"[\w.$@-]+")


def read_arguments(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    """Read the object whose brace the scanner is at. Nesting has no bound, so this doesn't recurse."""
    scanner.advance()
    call.write("{")
    closing_brackets = ["}"]  # one for each open container, innermost last
    separator = ""
    while True:  # each round consumes a closing bracket, a member or an item, or else returns
        item = yield from scanner.read_while(_SEPARATORS)
        if item in ("}", "]"):
            scanner.advance()
            if len(closing_brackets) == 1:
                call.write_closing("}")
                return
            call.write(closing_brackets.pop())
            separator = ", "
            continue
        if isinstance(item, Marker) and item != QUOTE:
            return

        call.write(separator)
        in_object = closing_brackets[-1] == "}"
        if in_object and not (yield from _read_key(scanner, call)):
            return

        item = yield from scanner.skip_space()
        if isinstance(item, str) and item in _CLOSING_BRACKETS:
            scanner.advance()
            call.write(item)
            closing_brackets.append(_CLOSING_BRACKETS[item])
            separator = ""
            continue
        read_scalar = _read_string if item in _OPENING_QUOTES else _read_unquoted_value
        if not (yield from read_scalar(scanner, call)):
            return
        separator = ", "


# Each of the next four returns False if the call is cut short or malformed there.


def _read_key(scanner: Scanner, call: CallBuilder) -> Reader[bool]:
    """Read a key and its colon."""
    if (yield from scanner.peek()) in _OPENING_QUOTES:
        if not (yield from _read_string(scanner, call)):
            return False
    else:
        key, _ = yield from scanner.read_word(_KEY)
        if scanner.truncated:
            return False
        call.write(f'"{escape(key.strip())}"')
    if not (yield from scanner.accept(":")):
        return False
    call.write(": ")
    return True


def _read_string(scanner: Scanner, call: CallBuilder) -> Reader[bool]:
    if (yield from scanner.accept(QUOTE)):
        return (yield from _read_to_closing_quote(scanner, call))
    return (yield from copy_string(scanner, call, call.write))


def _read_to_closing_quote(scanner: Scanner, call: CallBuilder) -> Reader[bool]:
    def write_escaped(text: str) -> None:
        call.write(escape(text))

    call.write('"')
    closed = yield from read_raw_text(scanner, call, None, _accept_quote, write_escaped)
    if closed:
        call.write('"')
    return closed


def _read_unquoted_value(scanner: Scanner, call: CallBuilder) -> Reader[bool]:
    """Read a number, a boolean or null; or else a string that lacks its opening quote, or both."""
    start = scanner.tell()
    text, following = yield from scanner.read_word(_UNQUOTED_VALUE)
    literal = parse_literal(text) if following != QUOTE else None
    if literal is None:
        end = scanner.tell()
        scanner.seek(start)
        text_to_marker, following = yield from scanner.read_word(ANY_TEXT)
        # A quote that comes after one of these characters opens the next string. Any other closes this one.
        quote_opens_next = text_to_marker != text and text_to_marker.rstrip().endswith((":", ",", "[", "{"))
        too_long_to_be_unquoted = isinstance(following, str)
        if too_long_to_be_unquoted or (following == QUOTE and not quote_opens_next):
            scanner.seek(start)
            return (yield from _read_to_closing_quote(scanner, call))
        scanner.seek(end)
    if scanner.truncated:
        return False
    call.write(literal.json_text if literal else f'"{escape(text.strip())}"')
    return True


def _accept_quote(scanner: Scanner) -> Reader[bool]:
    return scanner.accept(QUOTE)


def write_value(value: object) -> Iterator[Marker | str]:
    if isinstance(value, str):
        yield from (QUOTE, value, QUOTE)
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            if index > 0:
                yield ","
            if _KEY_THAT_NEEDS_NO_QUOTES.fullmatch(key):
                yield key
            else:
                yield from write_value(key)
            yield ":"
            yield from write_value(item)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            if index > 0:
                yield ","
            yield from write_value(item)
        yield "]"
    else:
        yield json.dumps(value)
