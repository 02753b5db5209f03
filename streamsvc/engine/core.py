"""The engine's loop: schedule, launch, apply."""

from collections import deque
from collections.abc import Callable

from streamsvc.engine.backend import Output
from streamsvc.engine.runner import Runner
from streamsvc.engine.scheduler import Plan, Scheduler


class Engine:
    """With `overlap`, a step is launched before the last is read, so the device never waits for Python."""

    def __init__(self, runner: Runner, token_budget: int, *, overlap: bool) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.cache.shape[2], runner.seats, token_budget)
        self._ahead = int(overlap)
        self._launched: deque[tuple[Plan, Callable[[], list[int]]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self._launched)

    def step(self) -> dict[int, Output]:
        if plan := self.scheduler.schedule():
            self._launched.append((plan, self.runner.launch(plan)))
        if len(self._launched) <= (self._ahead if plan else 0):
            return {}
        plan, wait = self._launched.popleft()
        return self.scheduler.apply(plan, wait())
