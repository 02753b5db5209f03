"""How a kernel is named, called and scheduled. The compiled code and the Python that drives it share this.

Every kernel is the C function `void kernel(number, thread, rows, arguments)`, and one call does one task.
`arguments` points to 64-bit words. A number takes one word. An array takes one for its address, and then
one for each dimension.
"""

from typing import NamedTuple

from streamsvc_kernels.encoding import Encoding

ENTRY_SYMBOL = "streamsvc_kernel"


class Signature(NamedTuple):
    """One variant of a kernel, which is compiled and cached by itself."""

    function: str  # "module.function", within `compiled/`
    argument_types: tuple[tuple[str, int], ...]  # NumPy's name for the type, and the number of dimensions
    encoding: Encoding | None = None  # if given, `function` takes it and returns the kernel


class Task(NamedTuple):
    """The first argument of every kernel."""

    number: int  # which of the stage's tasks this is
    thread: int  # which thread runs it, so that it can use that thread's scratch memory
    rows: int  # how many rows the stage has in this step. Arrays may have more, which are unused.


# The columns of a table of stages. A stage has `ceil(rows / ROWS_PER_GROUP) * TASKS_PER_GROUP` tasks.
KERNEL_ADDRESS = 0
ARGUMENTS_ADDRESS = 1
ROW_COUNT_ADDRESS = 2
ROWS_PER_GROUP = 3
TASKS_PER_GROUP = 4
STAGE_COLUMNS = 5

# The rows of the array that a pool's threads share. Each row has a pair of cache lines to itself.
SHARED_ROW_WORDS = 16
SEMAPHORE = 0  # a `sem_t`, on which helper threads sleep between steps
TABLE = 1  # the address of the table of stages, and the number of stages
TICKETS = 2  # how many shares have been claimed in this step
FINISHED_SHARES = 3
RETURNED_HELPERS = 4
CURSORS = 5  # from here on, two sets of one row for each share: how many of its tasks have been taken
