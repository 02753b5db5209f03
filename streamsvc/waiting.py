"""Waits for work that runs in a thread."""

import asyncio
from typing import TypeVar

T = TypeVar("T")


async def finish_despite_cancellation(running: asyncio.Future[T]) -> T:
    """A thread can't be stopped, so a cancellation takes effect only when the work has ended.

    Until then the caller keeps what it holds, such as its place in the queue. So clients that hang up
    can't pile up work that no limit counts.
    """
    try:
        await asyncio.wait([running])
        return running.result()
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
    finally:
        del running  # with an error's traceback, it would form a cycle that keeps the request in memory
