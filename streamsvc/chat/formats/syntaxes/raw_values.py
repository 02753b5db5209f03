"""Reads values that are not written as JSON, for `untyped` and `bare_key_json`.

Such a value has no escapes, and runs up to a terminator.
"""

import re
from collections.abc import Callable

from streamsvc.chat.markers import Marker, Role
from streamsvc.chat.parsing.call_builder import CallBuilder
from streamsvc.chat.parsing.scanner import Reader, Scanner, Sink

# Consumes a value's terminator and returns True, if the value ends here. After False, the caller seeks back.
AcceptEnd = Callable[[Scanner], Reader[bool]]


def read_raw_text(
    scanner: Scanner,
    call: CallBuilder,
    plain_text: re.Pattern[str] | None,
    accept_end: AcceptEnd,
    sink: Sink,
    key_opener: Marker | None = None,
) -> Reader[bool]:
    """Pass a value's text to `sink`, and consume its terminator. False if the call ends first.

    `accept_end` is tried at each marker, and wherever `plain_text` stops matching.

    The opener of a call or of a key is taken for a quotation if it is in the middle of text. Anywhere else
    in a value it is misplaced, and so is any other marker of the call's own syntax.
    """
    while True:
        item = yield from scanner.read_while(plain_text, sink)
        start = scanner.tell()
        if (yield from accept_end(scanner)):
            return True
        if scanner.truncated:  # the rest may be half a terminator, so it is not added to the value
            return False
        scanner.seek(start)
        if isinstance(item, str):
            scanner.advance()
            sink(item)
            continue
        if call.is_ended_by(item):
            return False
        if item.role is Role.CALL or item == key_opener:
            yield from _read_quoted_opener(scanner, call)
        else:
            scanner.advance()
            if item.role is Role.PART:
                call.reject()
        sink(item.spelling)


def _read_quoted_opener(scanner: Scanner, call: CallBuilder) -> Reader[None]:
    follows_text = isinstance(scanner.previous_piece(), str)
    scanner.advance()
    following = yield from scanner.peek_past_space()
    if follows_text and isinstance(following, str):
        call.quotes_markup = True
    else:
        call.reject()
