"""The engine's step: the scheduler plans a batch, the runner launches it, and its tokens are read back.

`worker.py` adds and removes jobs, and calls `Engine.step` for as long as there are any.
"""

import time
from collections import deque
from concurrent import futures

from llguidance import LLTokenizer

from streamsvc.backends.interface import Job, Output
from streamsvc.backends.matcher import GrammarError, GrammarMatcher
from streamsvc.engine.running.interface import PendingTokens, Runner
from streamsvc.engine.scheduling.pacing import Pacer
from streamsvc.engine.scheduling.scheduler import Plan, Scheduler

StepResults = dict[int, Output | str]  # by job id. A string says why the job's grammar failed.

_IDLE_WAIT_SECONDS = 0.005  # for a grammar to compile, when there is nothing else to do


class Engine:
    """Runs jobs step by step.

    With `overlap`, it launches a step before it reads the previous one's tokens, so that the device never
    waits for Python.
    """

    tokenizer: LLTokenizer  # must be set before a job with a constraint is added

    def __init__(
        self, runner: Runner, token_budget: int, *, overlap: bool, pacer: Pacer | None = None
    ) -> None:
        self.runner = runner
        capacity = runner.capacity
        self.scheduler = Scheduler(
            capacity.pages, capacity.max_running, token_budget, prefix_cache=runner.shares_pages
        )
        self._pacer = pacer
        self._overlap = overlap
        self._launched: deque[tuple[Plan, PendingTokens]] = deque()
        self._grammar_compiler = futures.ThreadPoolExecutor(1)
        self._compiling: dict[int, tuple[Job, futures.Future[GrammarMatcher]]] = {}
        self.matchers: dict[int, GrammarMatcher] = {}  # by job

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self._launched or self._compiling)

    def add(self, id: int, job: Job) -> None:
        if job.constraint:
            matcher = self._grammar_compiler.submit(GrammarMatcher, self.tokenizer, job.constraint)
            self._compiling[id] = job, matcher
        else:
            self.scheduler.add(id, job)

    def remove(self, id: int) -> None:
        if id in self._compiling:
            _, matcher = self._compiling.pop(id)
            matcher.cancel()
        self.matchers.pop(id, None)
        self.scheduler.remove(id)

    def step(self) -> StepResults:
        self._admit_compiled()
        plan = self.scheduler.schedule(self._pacer.token_budget if self._pacer else None)
        started = time.perf_counter()
        results: StepResults = {}
        if any(sequence.job.constraint or sequence.job.top_logprobs is not None for sequence in plan.sampled):
            # A mask needs the previous step's token. It is built while the device runs this step's layers.
            launch_sampling = self.runner.launch_forward(plan)
            if self._launched:
                results = self._read_oldest()
            self._launched.append((plan, launch_sampling(self._masks(plan, results))))
        elif plan:
            self._launched.append((plan, self.runner.launch(plan)))
        left_unread = 1 if self._overlap and plan else 0
        if len(self._launched) > left_unread:
            results |= self._read_oldest()
        if self._pacer and plan.chunks:
            self._pacer.record_step(plan.token_count, time.perf_counter() - started)
        return results

    def _admit_compiled(self) -> None:
        """Pass jobs whose grammars are ready to the scheduler, in the order of their arrival."""
        while self._compiling:
            id, (job, matcher) = next(iter(self._compiling.items()))
            timeout = 0 if self.scheduler.sequences else _IDLE_WAIT_SECONDS
            if not futures.wait([matcher], timeout).done:
                return
            del self._compiling[id]
            self.matchers[id] = matcher.result()
            self.scheduler.add(id, job)

    def _masks(self, plan: Plan, results: StepResults) -> dict[int, bytes]:
        """The grammars' masks, by row. A job whose grammar fails is removed, with its error in `results`."""
        masks = {}
        for row, sequence in enumerate(plan.sampled):
            try:
                if matcher := self.matchers.get(sequence.id):
                    masks[row] = matcher.mask()
            except GrammarError as error:
                results[sequence.id] = str(error)
                self.remove(sequence.id)
        return masks

    def _read_oldest(self) -> StepResults:
        """Wait for the oldest launched step, and apply its tokens to the scheduler and the grammars."""
        plan, pending = self._launched.popleft()
        outputs = self.scheduler.apply(plan, pending.tokens())
        for row, logprobs in pending.logprobs().items():
            if output := outputs.get(plan.sampled[row].id):
                output.logprobs = [logprobs]
        for id in self.matchers.keys() & outputs:
            if outputs[id].finish:
                del self.matchers[id]
            else:
                self.matchers[id].advance(*outputs[id].token_ids)
        return {**outputs}
