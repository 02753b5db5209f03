"""The clock of the servers that only pretend to have an engine: `scripted` and `benchmarks.bare`."""

import asyncio
import time
from collections.abc import AsyncIterator


async def paced_steps(step_seconds: float) -> AsyncIterator[None]:
    """Yield once a step. As with a real engine, the time that the front end takes doesn't add to a step's."""
    due = 0.0
    while True:
        now = time.perf_counter()
        due = max(due + step_seconds, now)
        await asyncio.sleep(due - now)
        yield
