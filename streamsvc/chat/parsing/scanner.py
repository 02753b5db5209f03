"""The model's output as the parser reads it: a growing list of pieces, each a token's text or a marker.

The code that reads it is made of generators, called readers. A reader that needs a piece which has not
arrived yields, and the parser resumes it after appending one. So a reader is written like a recursive
descent parser that has the whole output. To look ahead, it calls `tell`, reads on, and then calls `seek`.

The last piece is always `END_OF_TURN` or `TRUNCATED`, and is never consumed.
"""

import re
import sys
from collections.abc import Callable, Generator
from typing import TypeVar

from streamsvc.chat.markers import TRUNCATED, Marker, Role

T = TypeVar("T")
Reader = Generator[None, None, T]  # call one with `yield from`, which gives its `T`
Sink = Callable[[str], object]
Item = str | Marker  # one character, or a marker
Position = tuple[int, int]  # from `tell`. A later position compares greater.

# Patterns for `read_while` and `read_word`. Such a pattern must also match the empty string.
SPACE = re.compile(r"\s*")
NON_SPACE = re.compile(r"\S*")
ANY_TEXT = re.compile(r".*", re.DOTALL)

# This bounds how long the client waits for text that only looks like a name, a key or a header.
_MAX_WORD_PIECES = 256


def is_call_end(item: Item) -> bool:
    return isinstance(item, Marker) and item.role is Role.CALL_END


def _discard(text: str) -> None:
    pass


class Scanner:
    __slots__ = ("_index", "_offset", "pieces")

    def __init__(self) -> None:
        self.pieces: list[str | Marker] = []
        self._index = 0  # of the current piece
        self._offset = 0  # of the next character in that piece

    @property
    def truncated(self) -> bool:
        """Whether reading has reached the end of an output that was cut off.

        A look-ahead that has just failed might then have succeeded with more tokens.
        """
        return self.pieces[-1] is TRUNCATED

    def tell(self) -> Position:
        return self._index, self._offset

    def seek(self, position: Position) -> None:
        self._index, self._offset = position

    def previous_piece(self) -> str | Marker | None:
        """The piece that ends at the current position, if one does."""
        if self._index == 0 or self._offset > 0:
            return None
        return self.pieces[self._index - 1]

    def peek(self) -> Reader[Item]:
        if self._index == len(self.pieces):
            yield
        piece = self.pieces[self._index]
        return piece[self._offset] if isinstance(piece, str) else piece

    def peek_past_space(self) -> Reader[Item]:
        """The item after any whitespace. Nothing is consumed."""
        start = self.tell()
        item = yield from self.skip_space()
        self.seek(start)
        return item

    def advance(self) -> None:
        """Consume the item that another method has just returned."""
        piece = self.pieces[self._index]
        self._offset += 1
        if not isinstance(piece, str) or self._offset == len(piece):
            self._index += 1
            self._offset = 0

    def read_while(
        self, pattern: re.Pattern[str] | None, sink: Sink = _discard, max_pieces: int = sys.maxsize
    ) -> Reader[Item]:
        """Pass text to `sink` as it arrives, up to a marker or to where `pattern` stops matching.

        Returns the item that stopped it, which is not consumed. The pattern is matched against each piece
        alone, and None matches any text.
        """
        pieces = self.pieces
        end_index = self._index + max_pieces
        while True:
            if self._index == len(pieces):
                yield
            piece = pieces[self._index]
            start = self._offset
            if not isinstance(piece, str):
                return piece
            if self._index == end_index:
                return piece[start]
            if pattern is not None:
                end = pattern.match(piece, start).end()  # type: ignore[union-attr]
                if end < len(piece):
                    if end > start:
                        sink(piece[start:end])
                    self._offset = end
                    return piece[end]
            self._index += 1
            self._offset = 0
            sink(piece[start:] if start else piece)

    def skip_space(self) -> Reader[Item]:
        """Consume whitespace, and return the item after it."""
        return self.read_while(SPACE)

    def read_word(self, pattern: re.Pattern[str]) -> Reader[tuple[str, Item]]:
        """Consume a short run of text that matches `pattern`. Returns it, and the item after it."""
        parts: list[str] = []
        following = yield from self.read_while(pattern, parts.append, _MAX_WORD_PIECES)
        return "".join(parts), following

    def is_at(self, expected: str | Marker) -> Reader[bool]:
        """Whether `expected` comes after any whitespace. Nothing is consumed."""
        start = self.tell()
        found = yield from self.accept(expected)
        self.seek(start)
        return found

    def accept_any(self, *markers: Marker) -> Reader[set[Marker]]:
        """Consume a run of these markers, with any whitespace before each. Returns those that it had."""
        found: set[Marker] = set()
        while isinstance(item := (yield from self.peek_past_space()), Marker) and item in markers:
            yield from self.accept(item)
            found.add(item)
        return found

    def accept(self, expected: str | Marker) -> Reader[bool]:
        """Consume any whitespace and then `expected`. If it is not there, consume nothing."""
        start = self.tell()
        yield from self.skip_space()
        items = expected if isinstance(expected, str) else [expected]
        for item in items:
            if (yield from self.peek()) != item:
                self.seek(start)
                return False
            self.advance()
        return True
