"""Runs a table of stages on several threads. `threads.py` is its Python side.

A stage's tasks are cut into *shares*: one run of consecutive tasks for each thread, since a matrix is read
fastest in order. Shares are numbered through all stages of a step, and a thread claims the next one by
drawing a ticket. When its share is done, it takes tasks from the following shares, so that all finish
together even if the system has interrupted one thread.

A thread waits only for shares that another has claimed. So any number of threads finish a step, one
included, and a helper that wakes late delays nothing.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from streamsvc_kernels.cpu import calling
from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.scalars import INT64, Array, inlined, jit

_STAGE_BYTES = 8 * calling.STAGE_COLUMNS
_SHARES_VISITED = 3  # a thread's own included. Looking at all would cost more than it saves on many cores.
_SPINS_BEFORE_YIELDING = 2000  # about a task's time. After that, the awaited thread may need our core.

_sem_post = types.ExternalFunction("sem_post", types.int32(types.uintp))
_sem_wait = types.ExternalFunction("sem_wait", types.int32(types.uintp))
_sem_trywait = types.ExternalFunction("sem_trywait", types.int32(types.uintp))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


@jit
def execute(task: Task, shared: Array) -> None:
    """Thread 0 runs one step and returns. Any other thread helps with every step, and never returns."""
    semaphore = shared[calling.SEMAPHORE].ctypes.data
    if task.thread > 0:
        while True:
            if _sem_wait(semaphore) == 0:  # a signal may interrupt it
                _run_stages(task.thread, shared)
                _increment(shared[calling.RETURNED_HELPERS])

    shared[calling.TICKETS :, 0] = 0
    helpers = _thread_count(shared) - 1
    for _ in range(helpers):
        _sem_post(semaphore)
    _run_stages(task.thread, shared)
    while _sem_trywait(semaphore) == 0:  # take back the calls of helpers that have not woken
        helpers -= 1
    _wait_until(shared[calling.RETURNED_HELPERS], helpers)


@inlined
def _thread_count(shared: Array) -> int:
    return (len(shared) - calling.CURSORS) // 2


@jit
def _run_stages(thread: int, shared: Array) -> None:
    table_address = shared[calling.TABLE, 0]
    stage_count = shared[calling.TABLE, 1]
    threads = _thread_count(shared)
    # Stages take turns with two sets of cursors, so that one set can be cleared while the other is in use.
    cursors = shared[calling.CURSORS : calling.CURSORS + threads]
    next_cursors = shared[calling.CURSORS + threads :]
    ticket = _increment(shared[calling.TICKETS])
    first_ticket = 0  # of the current stage
    for index in range(stage_count):
        stage = _words_at(table_address + index * _STAGE_BYTES)
        rows = _words_at(stage[calling.ROW_COUNT_ADDRESS])[0]
        tasks = -(-rows // stage[calling.ROWS_PER_GROUP]) * stage[calling.TASKS_PER_GROUP]
        if tasks == 0:
            continue
        shares = min(tasks, threads)
        while ticket < first_ticket + shares:
            own_share = ticket - first_ticket
            if own_share == 0:
                next_cursors[:, 0] = 0
            for visited in range(min(shares, _SHARES_VISITED)):
                share = (own_share + visited) % shares
                start = share * tasks // shares
                end = (share + 1) * tasks // shares
                _run_share(stage, start, end, cursors[share], thread, rows)
            _increment(shared[calling.FINISHED_SHARES])
            ticket = _increment(shared[calling.TICKETS])
        first_ticket += shares
        _wait_until(shared[calling.FINISHED_SHARES], first_ticket)
        cursors, next_cursors = next_cursors, cursors


@inlined
def _run_share(stage: Array, start: int, end: int, cursor: Array, thread: int, rows: int) -> None:
    """Run those of the tasks from `start` to `end` that no other thread takes first."""
    while True:
        number = start + _increment(cursor)
        if number >= end:
            return
        _call(stage[calling.KERNEL_ADDRESS], number, thread, rows, stage[calling.ARGUMENTS_ADDRESS])


@inlined
def _wait_until(counter: Array, value: int) -> None:
    spins = 0
    while _read(counter) < value:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            _sched_yield()


@intrinsic
def _increment(_: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, and return what it was."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", pointer, INT64(1), "acq_rel")

    return types.int64(counter), emit


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    """`counter[0]`. What other threads wrote before they incremented it is visible afterwards."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, args[0]).data
        return builder.load_atomic(pointer, "acquire", align=8)

    return types.int64(counter), emit


@intrinsic
def _words_at(_: Any, _address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], INT64.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@intrinsic
def _call(_: Any, _kernel: Any, _number: Any, _thread: Any, _rows: Any, _arguments: Any) -> Any:
    """Call the kernel at an address."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [INT64] * 4)
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return types.void(*[types.int64] * 5), emit
