"""The threads that run a table of stages: the caller, and helpers that sleep between steps.

A helper enters the compiled executor once and never comes back, so a step takes no Python lock on its way.
"""

import ctypes
import threading
from functools import cache

import numpy as np

from streamsvc_kernels.cpu import calling
from streamsvc_kernels.cpu.calling import Signature

EXECUTOR = Signature("executor.execute", (("int64", 2),))

_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class ThreadPool:
    def __init__(self, executor_address: int, threads: int) -> None:
        self._execute = _KernelFunction(executor_address)  # ctypes releases the GIL during a call
        self._shared = np.zeros((calling.CURSORS + 2 * threads, calling.SHARED_ROW_WORDS), np.int64)
        self._arguments = (ctypes.c_int64 * 3)(self._shared.ctypes.data, *self._shared.shape)
        self._table = self._shared[calling.TABLE].data
        self._one_step_at_a_time = threading.Lock()
        semaphore = ctypes.c_void_p(self._shared[calling.SEMAPHORE].ctypes.data)
        ctypes.CDLL(None).sem_init(semaphore, 0, 0)
        for thread in range(1, threads):
            threading.Thread(target=self._enter, args=[thread], name="kernels", daemon=True).start()

    def run(self, table_address: int, stages: int) -> None:
        with self._one_step_at_a_time:
            self._table[0] = table_address
            self._table[1] = stages
            self._enter(thread=0)

    def _enter(self, thread: int) -> None:
        self._execute(0, thread, 0, self._arguments)


@cache
def shared_pool(executor_address: int, threads: int) -> ThreadPool:
    """Helpers never end, so all graphs in a process share them."""
    return ThreadPool(executor_address, threads)
