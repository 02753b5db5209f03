import asyncio
import time
from collections.abc import AsyncIterator


async def steps(seconds: float) -> AsyncIterator[None]:
    """An engine's pace, which doesn't depend on how long the front end takes over a step."""
    due = 0.0
    while True:
        due = max(due + seconds, now := time.perf_counter())
        await asyncio.sleep(due - now)
        yield
