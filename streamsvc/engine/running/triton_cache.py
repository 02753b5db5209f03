"""Keeps a read-only or damaged Triton cache from costing the engine its kernels, for `self_check.py`.

Triton can't compile without a folder to write to, and its errors don't say whether the cache is at fault.
So whatever fails is tried once more with an empty cache.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from typing import TypeVar

from streamsvc.backends.local.messages import Progress
from streamsvc.engine.loading.progress import Report

_CACHE_VARIABLE = "TRITON_CACHE_DIR"  # Triton reads it for each kernel that it compiles

T = TypeVar("T")


def retry_with_empty_cache(compile_and_run: Callable[[], T], report: Report) -> T:
    """If the second try works, its cache stays in use for the life of the process."""
    try:
        return compile_and_run()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"

    usual_folder = os.environ.get(_CACHE_VARIABLE)
    empty_folder = tempfile.mkdtemp(prefix="streamsvc-triton-")
    os.environ[_CACHE_VARIABLE] = empty_folder
    try:
        result = compile_and_run()
    except Exception:  # the cache was not the cause
        shutil.rmtree(empty_folder)
        if usual_folder is None:
            del os.environ[_CACHE_VARIABLE]
        else:
            os.environ[_CACHE_VARIABLE] = usual_folder
        raise
    text = (
        f"Triton's cache can't be used ({problem}), so the kernels were compiled in {empty_folder}."
        f" Clear the cache, or set {_CACHE_VARIABLE} to a writable folder."
    )
    report(Progress(text, warning=True))
    return result
