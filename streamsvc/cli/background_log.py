"""The server's log. A thread writes it, so that a paused terminal or a full pipe stalls no stream."""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MOST_LINES = 10_000
_FLUSH_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"


class _Handler(logging.Handler):
    def __init__(self, *, to_terminal: bool) -> None:
        super().__init__()
        self._to_terminal = to_terminal
        self._on_progress_bar = False  # the cursor is at the end of one
        self.lines = queue.SimpleQueue[str | None]()
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() >= _MOST_LINES:
            self._dropped += 1
            return
        if self._dropped:
            self.lines.put(f"Warning: {self._dropped} lines were dropped, since the log was not being read\n")
            self._dropped = 0
        start = _CLEAR_LINE if self._on_progress_bar else ""
        self._on_progress_bar = self._to_terminal and getattr(record, "unfinished", False)
        self.lines.put(start + self.format(record) + ("" if self._on_progress_bar else "\n"))


def _write(lines: queue.SimpleQueue[str | None], descriptor: int) -> None:
    """Not through `sys.stderr`, whose lock would then be held at exit."""
    for line in iter(lines.get, None):
        with suppress(OSError):
            os.write(descriptor, line.encode(errors="backslashreplace"))


@contextmanager
def background_log(descriptor: int = 2) -> Iterator[None]:
    handler = _Handler(to_terminal=os.isatty(descriptor))
    usual = logging.root.handlers
    writer = threading.Thread(target=_write, args=(handler.lines, descriptor), daemon=True)
    writer.start()
    logging.root.handlers = [handler]
    try:
        yield
    finally:
        logging.root.handlers = usual
        handler.lines.put(None)
        writer.join(_FLUSH_SECONDS)
