"""The engine's loop: schedule, launch, apply."""

import time
from collections import deque
from concurrent import futures
from typing import Generic, Protocol, TypeVar

from llguidance import LLTokenizer

from streamsvc.backends.interface import Job, Output
from streamsvc.engine.running.grammar import GrammarError, Guide
from streamsvc.engine.running.sampler import Draw, Pending
from streamsvc.engine.scheduling.pacing import Pacer
from streamsvc.engine.scheduling.scheduler import Plan, Scheduler

Results = dict[int, Output | str]  # by job. Text says why its grammar failed.


class Launcher(Protocol):
    """What the engine asks of a runner."""

    pages: int
    seats: int
    max_len: int
    vocab_size: int
    shares_pages: bool  # a page holds keys and values, which another prompt can use

    def launch(self, plan: Plan) -> Pending:
        """Start a whole step."""

    def launch_forward(self, plan: Plan) -> Draw:
        """Start the first half of a step that draws."""


R = TypeVar("R", bound=Launcher)


class Engine(Generic[R]):
    """With `overlap`, a step is launched before the last is read, so the device never waits for Python."""

    tokenizer: LLTokenizer  # must be set before a job with a constraint is added

    def __init__(self, runner: R, token_budget: int, *, overlap: bool, pacer: Pacer | None = None) -> None:
        self.runner, self._pacer = runner, pacer
        self.scheduler = Scheduler(runner.pages, runner.seats, token_budget, prefix_cache=runner.shares_pages)
        self._ahead = int(overlap)
        self._launched: deque[tuple[Plan, Pending]] = deque()
        self._compiler = futures.ThreadPoolExecutor(1)
        self._compiling: dict[int, tuple[Job, futures.Future[Guide]]] = {}
        self._guides: dict[int, Guide] = {}

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self._launched or self._compiling)

    def add(self, id: int, job: Job) -> None:
        if job.constraint:
            self._compiling[id] = job, self._compiler.submit(Guide, self.tokenizer, job.constraint)
        else:
            self.scheduler.add(id, job)

    def remove(self, id: int) -> None:
        if id in self._compiling:
            self._compiling.pop(id)[1].cancel()
        self._guides.pop(id, None)
        self.scheduler.remove(id)

    def step(self) -> Results:
        self._admit_compiled()
        results: Results = {}
        plan, start = (
            self.scheduler.schedule(self._pacer.tokens if self._pacer else None),
            time.perf_counter(),
        )
        if any(s.job.constraint or s.job.top_logprobs is not None for s in plan.sampled):
            # A mask needs the last step's token. It is built while the device runs this step's layers.
            draw = self.runner.launch_forward(plan)
            results = self._read() if self._launched else {}
            self._launched.append((plan, draw(self._masks(plan, results))))
        elif plan:
            self._launched.append((plan, self.runner.launch(plan)))
        if len(self._launched) > (self._ahead if plan else 0):
            results |= self._read()
        if self._pacer and plan.chunks:
            self._pacer.observe(plan.tokens, time.perf_counter() - start)
        return results

    def _admit_compiled(self) -> None:
        while self._compiling:
            id, (job, guide) = next(iter(self._compiling.items()))
            if not futures.wait([guide], timeout=0 if self.scheduler.sequences else 0.005).done:
                return
            del self._compiling[id]
            self._guides[id] = guide.result()
            self.scheduler.add(id, job)

    def _masks(self, plan: Plan, results: Results) -> dict[int, bytes]:
        masks = {}
        for row, sequence in enumerate(plan.sampled):
            try:
                if guide := self._guides.get(sequence.id):
                    masks[row] = guide.mask()
            except GrammarError as error:
                results[sequence.id] = str(error)
                self.remove(sequence.id)
        return masks

    def _read(self) -> Results:
        plan, pending = self._launched.popleft()
        outputs = self.scheduler.apply(plan, pending.tokens())
        for row, scored in pending.logprobs().items():
            if output := outputs.get(plan.sampled[row].id):
                output.logprobs = [scored]
        for id in self._guides.keys() & outputs:
            if outputs[id].finish:
                del self._guides[id]
            else:
                self._guides[id].advance(*outputs[id].token_ids)
        return {**outputs}
