"""Continuous batching: which tokens the next step computes. No tensors here.

Running sequences decode first, oldest first, and prompts share what is left of the token budget.
When pages run out, the youngest sequence gives its own back and queues again.

A step may be planned before the last one's tokens are read. Planning needs their number only: the
runner keeps each sequence's last token on the device. Steps run in order, so a page or request index may be
given away, or published to the prefix cache, as soon as the last step that touches it is planned.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamsvc.backends.interface import Finish, Job, Output, Stats
from streamsvc.engine.scheduling.pacing import FEWEST_TOKENS
from streamsvc.engine.scheduling.pages import Pages, digest, root_digest
from streamsvc_kernels.constants import PAGE_SIZE


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    job: Job
    tokens: list[int]  # the prompt, then every token read so far
    unread: int = 0  # tokens that planned steps will add
    computed: int = 0  # tokens that have been through the model, or are planned to
    decoding: bool = False
    request_index: int = 0  # its row of the runner's tables, while it runs
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its full pages, as far as they were needed
    published: int = 0  # pages offered to the prefix cache
    cached_tokens: int = 0
    runner_state: Any = None  # what a runner keeps of it outside of pages, and gives up with them

    @property
    def tokens_left(self) -> int:
        return len(self.job.prompt) + self.job.max_tokens - len(self.tokens)

    def slot(self, position: int) -> int:
        """Where in the KV cache the token at this position goes."""
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def digest_pages(self, count: int) -> list[bytes]:
        for start in range(len(self.digests) * PAGE_SIZE, count * PAGE_SIZE, PAGE_SIZE):
            previous = self.digests[-1] if start else root_digest(self.job.cache_salt)
            self.digests.append(digest(previous, self.tokens[start : start + PAGE_SIZE]))
        return self.digests


class Span(NamedTuple):
    """Positions `start` to `end` of a sequence."""

    sequence: Sequence
    start: int
    end: int


@dataclass(slots=True)
class Plan:
    admitted: list[Sequence] = field(default_factory=list)
    decodes: list[Span] = field(default_factory=list)
    chunks: list[Span] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)  # all decodes, then chunks that end a prompt

    @property
    def spans(self) -> list[Span]:
        """In the order of the batch."""
        return self.decodes + self.chunks

    @property
    def sampled_spans(self) -> list[Span]:
        """Only the last chunk can stop short of its prompt's end, so the sampled sequences come first."""
        return self.spans[: len(self.sampled)]

    @property
    def tokens(self) -> int:
        return len(self.decodes) + sum(end - start for _, start, end in self.chunks)

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)


class Scheduler:
    def __init__(self, pages: int, max_running: int, token_budget: int, *, prefix_cache: bool = True) -> None:
        self.pages = Pages(pages)
        self.sequences: dict[int, Sequence] = {}
        self.preemptions = 0
        self._token_budget, self._prefix_cache = token_budget, prefix_cache
        self._free_request_indices = list(reversed(range(max_running)))
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    def stats(self) -> Stats:
        return Stats(self.pages.use, self.preemptions)

    def add(self, id: int, job: Job) -> None:
        self.sequences[id] = sequence = Sequence(id, job, list(job.prompt))
        self._waiting.append(sequence)

    def remove(self, id: int) -> None:
        if (sequence := self.sequences.pop(id, None)) is None:
            return
        if sequence.pages:
            self._evict(sequence)
        else:
            self._waiting.remove(sequence)

    def schedule(self, pace: int | None = None) -> Plan:
        """`pace` is a smaller budget, for the sake of running streams if there are any."""
        plan = Plan()
        for sequence in self._running:  # preemption only shortens this list from its end
            if sequence.decoding and sequence.unread < sequence.tokens_left and self._grow(sequence):
                plan.decodes.append(self._advance(sequence, 1, plan))
        budget = self._token_budget - len(plan.decodes)
        if pace and plan.decodes:
            budget = min(budget, max(pace - len(plan.decodes), FEWEST_TOKENS))
        while budget > 0 and (prefilling := self._next_prompt(plan)):
            count = min(budget, len(prefilling.tokens) - prefilling.computed)
            plan.chunks.append(self._advance(prefilling, count, plan))
            budget -= count
        return plan

    def apply(self, plan: Plan, tokens: list[int]) -> dict[int, Output]:
        outputs = {}
        for sequence, token in zip(plan.sampled, tokens, strict=True):
            if self.sequences.get(sequence.id) is not sequence:  # it stopped, or was aborted, since the plan
                continue
            sequence.tokens.append(token)
            sequence.unread -= 1
            finish: Finish | None = None
            if token in sequence.job.stop_ids or not sequence.tokens_left:
                finish = "stop" if token in sequence.job.stop_ids else "length"
                self.remove(sequence.id)
            outputs[sequence.id] = Output([token], finish, sequence.cached_tokens)
        return outputs

    def _advance(self, sequence: Sequence, count: int, plan: Plan) -> Span:
        sequence.computed += count
        self._publish(sequence)
        if sequence.computed == len(sequence.tokens) + sequence.unread:
            sequence.decoding = True
            sequence.unread += 1
            plan.sampled.append(sequence)
        return Span(sequence, sequence.computed - count, sequence.computed)

    def _grow(self, sequence: Sequence) -> bool:
        """Make room for one more token. False if the sequence had to preempt itself."""
        if sequence.computed < len(sequence.pages) * PAGE_SIZE:
            return True
        while not self.pages.available:
            youngest = self._running[-1]
            self._evict(youngest)
            self._waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        sequence.pages.append(self.pages.take())
        return True

    def _next_prompt(self, plan: Plan) -> Sequence | None:
        """The sequence whose prompt is under way, or else the next in line if there is room for it."""
        if self._running and not self._running[-1].decoding:
            return self._running[-1]
        if not self._waiting or not self._free_request_indices or (sequence := self._waiting[0]).unread:
            return None
        reusable = (len(sequence.tokens) - 1) // PAGE_SIZE  # the last token must run, for its logits
        cached = self.pages.find(sequence.digest_pages(reusable)[:reusable]) if self._prefix_cache else []
        fresh = reusable + 1 - len(cached)
        headroom = len(self._running)  # a page each, or admitting would lead straight to preempting
        if fresh + self.pages.count_idle(cached) + headroom > self.pages.available:
            return None

        self.pages.hold(cached)
        sequence.pages = cached + [self.pages.take() for _ in range(fresh)]
        sequence.published, sequence.computed = len(cached), len(cached) * PAGE_SIZE
        if len(sequence.tokens) == len(sequence.job.prompt):
            sequence.cached_tokens = sequence.computed
        sequence.request_index = self._free_request_indices.pop()
        self._running.append(self._waiting.popleft())
        plan.admitted.append(sequence)
        return sequence

    def _publish(self, sequence: Sequence) -> None:
        if not self._prefix_cache:
            return
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        for index in range(sequence.published, full):
            self.pages.publish(sequence.pages[index], sequence.digest_pages(full)[index])
        sequence.published = full

    def _evict(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self._running.remove(sequence)
        self._free_request_indices.append(sequence.request_index)
        self.pages.release(sequence.pages)
        sequence.pages = []
        sequence.decoding = False
        sequence.runner_state = None
