"""The server's log. A thread writes it, so that a paused terminal or a full pipe stalls no stream."""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MAX_QUEUED_LINES = 10_000
_FLUSH_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"


class _QueueingLogHandler(logging.Handler):
    def __init__(self, *, to_terminal: bool) -> None:
        super().__init__()
        self._to_terminal = to_terminal
        self._on_progress_bar = False  # the last record was a progress bar, which the next one overwrites
        self.lines = queue.SimpleQueue[str | None]()  # None stops the writer
        self._dropped_lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() >= _MAX_QUEUED_LINES:
            self._dropped_lines += 1
            return
        if self._dropped_lines:
            self.lines.put(
                f"Warning: {self._dropped_lines} lines were dropped, since the log was not being read\n"
            )
            self._dropped_lines = 0
        start = _CLEAR_LINE if self._on_progress_bar else ""
        self._on_progress_bar = self._to_terminal and getattr(record, "unfinished", False)
        end = "" if self._on_progress_bar else "\n"
        self.lines.put(start + self.format(record) + end)


def _write_lines(lines: queue.SimpleQueue[str | None], descriptor: int) -> None:
    """Bypasses `sys.stderr`, since a blocked write would still hold its lock when the process exits."""
    for line in iter(lines.get, None):
        with suppress(OSError):
            os.write(descriptor, line.encode(errors="backslashreplace"))


@contextmanager
def background_log(descriptor: int = 2) -> Iterator[None]:
    """Within this block, a thread writes all log records to the file descriptor."""
    handler = _QueueingLogHandler(to_terminal=os.isatty(descriptor))
    previous_handlers = logging.root.handlers
    writer = threading.Thread(target=_write_lines, args=(handler.lines, descriptor), daemon=True)
    writer.start()
    logging.root.handlers = [handler]
    try:
        yield
    finally:
        logging.root.handlers = previous_handlers
        handler.lines.put(None)
        writer.join(_FLUSH_SECONDS)
