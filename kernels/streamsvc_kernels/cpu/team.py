"""Threads that work through a series of stages inside one parallel region.

Opening a region for each of a step's hundreds of stages costs a small model a tenth of its time, and
splitting work evenly makes all threads wait for one that the system has interrupted. Here every thread
runs the same program and claims tasks from the current stage. A thread waits only for tasks that
another has begun, so any number of threads finish the program, one included.

A matrix product is best read in order, so its stage has one task a thread: a *run* of small units. A
thread that has finished its own run helps with the next.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamsvc_kernels.cpu.numbers import INT32, Array, inlined, serial

_LINE = 16  # each of the board's counters has cache lines of its own
_CLAIMED, _DONE, _RUNS = 0, _LINE, 2 * _LINE
TASK, _TICKET, _FIRST, _BUSY = range(4)  # a thread's own state
_SPINS = 2000  # about a task's time: after that, the thread we wait for may need our core


@intrinsic
def _add(_: Any, counters: Any, _index: Any) -> Any:
    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        counter = builder.gep(context.make_array(counters)(context, builder, args[0]).data, [args[1]])
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "acq_rel")

    return types.int64(counters, types.intp), build


@intrinsic
def _read(_: Any, counters: Any, _index: Any) -> Any:
    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        counter = builder.gep(context.make_array(counters)(context, builder, args[0]).data, [args[1]])
        return builder.load_atomic(counter, "acquire", align=8)

    return types.int64(counters, types.intp), build


@intrinsic
def _yield_core(_: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        return builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT32, []), "sched_yield"), []
        )

    return types.int32(), build


@serial
def new_board(threads: int) -> Array:
    return np.zeros(_RUNS + _LINE * threads, np.int64)


@inlined
def restart_runs(board: Array) -> None:
    """In a stage before the one that has them."""
    board[_RUNS::_LINE] = 0


@inlined
def next_unit(board: Array, run: int) -> int:
    """Counted from the run's start, and with no end."""
    return int(_add(board, _RUNS + _LINE * run))


@serial
def join(board: Array) -> Array:
    """A thread's own state. Tasks are numbered through all stages, and it holds the ticket for one."""
    return np.array([0, _add(board, _CLAIMED), 0, 0])


@serial
def claim(board: Array, own: Array, tasks: int) -> bool:
    """Set `own[TASK]` to this thread's next of a stage's `tasks`. False once the whole stage is done."""
    if own[_BUSY]:
        _add(board, _DONE)
        own[_TICKET] = _add(board, _CLAIMED)
    end = own[_FIRST] + tasks
    own[_BUSY] = own[_TICKET] < end
    if own[_BUSY]:
        own[TASK] = own[_TICKET] - own[_FIRST]
        return True
    spins = 0
    while _read(board, _DONE) < end:
        spins += 1
        if spins > _SPINS:
            _yield_core()
    own[_FIRST] = end
    return False
