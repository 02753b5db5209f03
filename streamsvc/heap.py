"""Tidies a process's memory once it has loaded a model. The server and the engine each call this."""

import ctypes
import gc


def settle_after_loading() -> None:
    gc.collect()
    # Without this, a full collection would walk all of torch or transformers between two tokens.
    gc.freeze()
    # glibc keeps the memory that loading has freed, which is over 100 MB for a large vocabulary.
    ctypes.CDLL(None).malloc_trim(0)
