"""The model's output as the parser reads it: text, with markers between, arriving piece by piece.

Readers are generators. One that needs a piece which has not come yields, and is resumed when it has,
so a syntax reads from top to bottom as if the whole output were there. To look ahead, a reader
remembers its place and seeks back. The last piece is always `STOP` or `CUT`, and is never consumed.
"""

import re
import sys
from collections.abc import Callable, Generator
from typing import TypeVar

from streamsvc.chat.markers import CUT, Marker, Role

T = TypeVar("T")
Reads = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
_LONGEST_WORD = 256  # in pieces. It bounds how long text that only looks like a header is held back.


Item = str | Marker  # one character, or a marker


def is_closer(item: Item) -> bool:
    return isinstance(item, Marker) and item.role is Role.CALL_END


def ignore(text: str) -> None:
    pass


class Scanner:
    __slots__ = ("_index", "_offset", "pieces")

    def __init__(self) -> None:
        self.pieces: list[str | Marker] = []
        self._index = self._offset = 0

    @property
    def cut(self) -> bool:
        """Whether the look-ahead that just failed did so for want of more output."""
        return self.pieces[-1] is CUT

    def tell(self) -> tuple[int, int]:
        return self._index, self._offset

    def seek(self, place: tuple[int, int]) -> None:
        self._index, self._offset = place

    def previous(self) -> str | Marker | None:
        """The piece that ends here, if one does."""
        return self.pieces[self._index - 1] if self._index and not self._offset else None

    def peek(self) -> Reads[Item]:
        if self._index == len(self.pieces):
            yield
        piece = self.pieces[self._index]
        return piece[self._offset] if isinstance(piece, str) else piece

    def skip(self) -> None:
        """Consume the item that was just seen."""
        piece = self.pieces[self._index]
        self._offset += 1
        if not isinstance(piece, str) or self._offset == len(piece):
            self._index, self._offset = self._index + 1, 0

    def take(self, run: re.Pattern[str] | None, sink: Sink = ignore, limit: int = sys.maxsize) -> Reads[Item]:
        """Pass text to `sink` as it comes, while it matches `run` (None: all does). See what follows."""
        pieces, last = self.pieces, self._index + limit
        while True:
            if self._index == len(pieces):
                yield
            piece, start = pieces[self._index], self._offset
            if not isinstance(piece, str):
                return piece
            if self._index == last:
                return piece[start]
            if run is not None and (end := run.match(piece, start).end()) < len(piece):  # type: ignore[union-attr]
                if end > start:
                    sink(piece[start:end])
                self._offset = end
                return piece[end]
            self._index += 1
            self._offset = 0
            sink(piece[start:] if start else piece)

    def word(self, run: re.Pattern[str]) -> Reads[tuple[str, Item]]:
        """A short stretch of text that matches `run`, and what follows it."""
        parts: list[str] = []
        following = yield from self.take(run, parts.append, _LONGEST_WORD)
        return "".join(parts), following

    def accept(self, expected: str | Marker) -> Reads[bool]:
        """Consume whitespace and then `expected`, or else nothing."""
        start = self.tell()
        yield from self.take(SPACE)
        for item in expected if isinstance(expected, str) else [expected]:
            if (yield from self.peek()) != item:
                self.seek(start)
                return False
            self.skip()
        return True

    def upcoming(self) -> Reads[Item]:
        """See what follows any whitespace, and consume nothing."""
        start = self.tell()
        item = yield from self.take(SPACE)
        self.seek(start)
        return item
