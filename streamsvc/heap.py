"""Gives a process's unused memory back to the system. The server and the engine each call this.

glibc keeps what a program has freed. That is over 100 MB after loading a large vocabulary, and several
hundred after tokenizing a long text.
"""

import ctypes
import gc
import threading
from contextlib import suppress

_RELEASE_DELAY_SECONDS = 2.0
_LARGE_BLOCK_BYTES = 2**20
_M_TRIM_THRESHOLD = -1  # these three are from malloc.h
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_release_is_due = threading.Lock()  # held while a timer waits


def settle_after_loading() -> None:
    gc.collect()
    # Without this, a full collection would walk all of torch or transformers between two tokens.
    gc.freeze()
    _trim()


def return_large_blocks_at_once() -> None:
    """glibc raises these thresholds after each large block, until every thread keeps up to 64 MB."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)


def share_one_heap() -> None:
    """Call this before threads start. Each would get a heap of its own, whose end can't be trimmed."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def release_free_memory_soon() -> None:
    """Call this after costly work. It waits for that work's objects to go, and so serves many calls."""
    if _release_is_due.acquire(blocking=False):
        timer = threading.Timer(_RELEASE_DELAY_SECONDS, _release)
        timer.daemon = True
        with suppress(RuntimeError):  # no thread can start while Python exits
            timer.start()


def _release() -> None:
    _release_is_due.release()
    _trim()


def _trim() -> None:
    ctypes.CDLL(None).malloc_trim(0)
