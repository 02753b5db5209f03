"""Keeps the CPU kernels' compiler processes from one test to the next, since each takes a second to start."""

from contextlib import contextmanager
from threading import Lock

_MAX_IDLE = 3  # each takes about 300 MB


class CompilerPool:
    def __init__(self, start_compiler):
        self._start_compiler = start_compiler
        self._idle = []  # of (target, process), the oldest first
        self._lock = Lock()

    @contextmanager
    def borrow(self, target):
        """Stands in for `kernel_cache._start_compiler`."""
        with self._lock:
            entry = next((entry for entry in self._idle if entry[0] == target), None)
            if entry:
                self._idle.remove(entry)
        _, process = entry or (target, self._start_compiler(target))
        yield process
        with self._lock:
            self._idle.append((target, process))
            self.close(keep=_MAX_IDLE)

    def close(self, keep=0):
        while len(self._idle) > keep:
            _, process = self._idle.pop(0)
            process.communicate()
