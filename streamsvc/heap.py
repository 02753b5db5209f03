"""Tidies a process's memory once it has loaded a model. The server and the engine both do."""

import ctypes
import gc


def settle_after_loading() -> None:
    gc.collect()
    gc.freeze()  # or a full collection would walk all of torch or transformers between two tokens
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps what loading has freed: over 100 MB for a large vocabulary
