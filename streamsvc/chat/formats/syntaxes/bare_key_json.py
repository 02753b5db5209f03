"""Reads and writes Gemma 4's arguments: JSON with bare keys, and a control token for its quote.

The syntax shows each value's type, so it is transcribed to JSON as it arrives. The reader also accepts
strings in JSON's or Python's quotes, and strings that lack their opening quote or both quotes. Where such a
string may end at more than one place, the tool's schema decides, or else the call is not whole.
"""

import json
import re
from collections.abc import Iterator

from streamsvc.chat.formats.syntaxes.json_calls import check_end, copy_string, escape
from streamsvc.chat.formats.syntaxes.literals import parse_literal
from streamsvc.chat.formats.syntaxes.raw_values import read_raw_text
from streamsvc.chat.grammar.schema_types import allowed_types, declared_keys
from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import ANY_TEXT, Item, Reader, Scanner, Sink

QUOTE = Marker('<|"|>', Role.PART)
_OPENING_QUOTES = (QUOTE, '"', "'")
_CLOSING_BRACKETS = {"{": "}", "[": "]"}

_KEY = re.compile(r"[^:{}\]]*")
_SEPARATORS = re.compile(r"[\s,]*")
_UNQUOTED_VALUE = re.compile(r"[^,}\]]*")
_KEY_THAT_NEEDS_NO_QUOTES = re.compile(r"[\w.$@-]+")

# Each of these finds the remains of other quotes, or of another member.
_GARBLED_KEY = re.compile(r'\A\Z|[=,"\[\t\r\n]')
_GARBLED_UNQUOTED_STRING = re.compile(r"""\A\Z|["{\[]|\A[`“‘«]|['`”’»]\Z|\s[\w.-]+:""")
_MEMBER_START = re.compile(r",\s*([\w.$@-]+):")


def read_arguments(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    """Read the object whose brace the scanner is at."""
    return _ArgumentsReader(scanner, call).read()


class _ArgumentsReader:
    """Nesting has no bound, so this doesn't recurse."""

    def __init__(self, scanner: Scanner, call: CallBuilder) -> None:
        self._scanner = scanner
        self._call = call
        self._declared_keys = frozenset(declared_keys(call.parameters))
        self._closing_brackets: list[str] = []  # one for each open container, innermost last
        self._parameter: str | None = None  # the last key, if it is a parameter that the tool declares
        self._after_value = False  # rather than after an opening bracket
        self._after_unquoted_string = False

    def read(self) -> Reader[None]:
        scanner = self._scanner
        self._open_container("{")
        while True:  # each round consumes a closing bracket, a member or an item, or else returns
            gap: list[str] = []
            item = yield from scanner.read_while(_SEPARATORS, gap.append)
            if item in ("}", "]"):
                self._close_container(item)
                if not self._closing_brackets:
                    yield from check_end(scanner, self._call)
                    return
                continue
            if isinstance(item, Marker) and item != QUOTE:
                return
            if not (yield from self._read_entry("".join(gap))):
                return

    def _open_container(self, bracket: str) -> None:
        self._scanner.advance()
        self._call.write(bracket)
        self._closing_brackets.append(_CLOSING_BRACKETS[bracket])
        self._after_value = False

    def _close_container(self, bracket: Item) -> None:
        self._scanner.advance()
        expected = self._closing_brackets.pop()
        if bracket != expected:
            self._call.reject()
        if self._closing_brackets:
            self._call.write(expected)
        else:
            self._call.write_closing(expected)
        self._after_value = True
        self._after_unquoted_string = False

    # Each of the next five returns False if the call is cut short or malformed there.

    def _read_entry(self, gap: str) -> Reader[bool]:
        """Read a member or an item, or only as far as its opening bracket. `gap` is the text before it."""
        if self._after_value:
            self._call.write(", ")
        previous_parameter = self._parameter
        self._parameter = None
        in_object = self._closing_brackets[-1] == "}"
        if in_object and not (yield from self._read_key()):
            return False

        # A declared key shows that the value before it has ended. Anything else may be the rest of a string.
        if self._after_value and self._parameter is None:
            may_be_prose = in_object and (previous_parameter is not None or gap != ",")
            if "," not in gap or (self._after_unquoted_string and may_be_prose):
                self._call.reject()

        self._after_value = True
        self._after_unquoted_string = False
        item = yield from self._scanner.skip_space()
        if isinstance(item, str) and item in _CLOSING_BRACKETS:
            self._open_container(item)
            return True
        if item in _OPENING_QUOTES:
            return (yield from self._read_string(self._call.write))
        return (yield from self._read_unquoted_value())

    def _read_key(self) -> Reader[bool]:
        """Read a key and its colon."""
        scanner = self._scanner
        is_quoted = (yield from scanner.peek()) in _OPENING_QUOTES
        if is_quoted:
            parts: list[str] = []
            if not (yield from self._read_string(parts.append)):
                return False
            json_text = "".join(parts)
            key = json_text[1:-1]
        else:
            word, _ = yield from scanner.read_word(_KEY)
            if scanner.truncated:
                return False
            key = word.strip()
            json_text = f'"{escape(key)}"'
        self._call.write(json_text)

        if len(self._closing_brackets) == 1 and key in self._declared_keys:
            self._parameter = key
        elif not is_quoted and _GARBLED_KEY.search(key):
            self._call.reject()
        if not (yield from scanner.accept(":")):
            return False
        self._call.write(": ")
        return True

    def _read_string(self, sink: Sink) -> Reader[bool]:
        quote = yield from self._scanner.peek()
        if isinstance(quote, str):
            return (yield from copy_string(self._scanner, self._call, sink, quote))
        self._scanner.advance()
        return (yield from self._read_to_closing_quote(sink))

    def _read_to_closing_quote(self, sink: Sink) -> Reader[bool]:
        def write_escaped(text: str) -> None:
            sink(escape(text))

        sink('"')
        closed = yield from read_raw_text(self._scanner, self._call, None, _accept_quote, write_escaped)
        if closed:
            sink('"')
        return closed

    def _read_unquoted_value(self) -> Reader[bool]:
        """Read a number, a boolean or null; or else a string that lacks its opening quote, or both."""
        scanner = self._scanner
        call = self._call
        start = scanner.tell()
        text, following = yield from scanner.read_word(_UNQUOTED_VALUE)
        literal = parse_literal(text) if following != QUOTE else None
        if literal is None:
            end = scanner.tell()
            scanner.seek(start)
            text_to_marker, following = yield from scanner.read_word(ANY_TEXT)
            # A quote after one of these characters opens the next string. Any other closes this one.
            quote_opens_next = text_to_marker != text and text_to_marker.rstrip().endswith(
                (":", ",", "[", "{")
            )
            too_long_to_be_unquoted = isinstance(following, str)
            if too_long_to_be_unquoted or (following == QUOTE and not quote_opens_next):
                if not self._declared_keys.isdisjoint(_MEMBER_START.findall(text_to_marker)):
                    call.reject()  # the quote may as well close a later member's string
                scanner.seek(start)
                return (yield from self._read_to_closing_quote(call.write))
            scanner.seek(end)
        if scanner.truncated:
            return False

        if literal is None and _GARBLED_UNQUOTED_STRING.search(text.strip()):
            call.reject()
        call.write(literal.json_text if literal else f'"{escape(text.strip())}"')
        self._after_unquoted_string = literal is None or self._expects_only_string()
        return True

    def _expects_only_string(self) -> bool:
        key = self._parameter
        return key is not None and allowed_types(self._call.parameters, key) == {"string"}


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
