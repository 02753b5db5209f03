"""Continuous batching: decides which tokens the next step computes.

For each step, the engine calls `schedule` for a `Plan`, has a runner compute it, and passes the sampled
tokens to `apply`. Running sequences decode first, oldest first, and prompts share what is left of the token
budget. When pages run out, the youngest sequence is preempted: it gives up its pages and queues again.

A step may be planned before the previous step's tokens are applied. Planning needs only their number, since
the runner keeps each sequence's last token on the device. Steps run in order, so a page or request index may
be reused, and a page added to the prefix cache, as soon as the last step that touches it is planned.
"""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamsvc.backends.interface import Finish, Job, Output, Stats
from streamsvc.engine.scheduling.pacing import MIN_PREFILL_TOKENS
from streamsvc.engine.scheduling.pages import PagePool, hash_page, hash_salt
from streamsvc_kernels.constants import PAGE_SIZE


class _Shortage(NamedTuple):
    """What the scheduler found when it last had too few pages for a waiting sequence."""

    needed_pages: int  # how many of the available pages it would take
    first_uncached_hash: bytes | None  # if a running sequence computes this page, it may need fewer


@dataclass(eq=False, slots=True)
class Sequence:
    """A job, and how far it has got."""

    id: int
    job: Job
    tokens: list[int]  # the prompt, and then every generated token that has been applied
    tokens_in_flight: int = 0  # tokens that planned steps will sample, and that are not yet applied
    computed_tokens: int = 0  # tokens that have been through the model, or are planned to
    cached_tokens: int = 0  # the prompt's tokens that came from the prefix cache, and not from its own work
    was_preempted: bool = False
    shortage: _Shortage | None = None  # set while it waits for pages
    page_hashes: list[bytes] = field(default_factory=list)  # of its full pages, computed when needed

    # These have a meaning only while the sequence runs.
    decoding: bool = False  # its prefill is over
    request_index: int = 0  # its row in the runner's tables
    pages: list[int] = field(default_factory=list)  # its block table
    published_pages: int = 0  # how many of its pages have been offered to the prefix cache
    runner_state: Any = None  # what a runner keeps for it outside of pages. It is dropped with the pages.

    @property
    def tokens_left(self) -> int:
        """How many more tokens may be applied before it reaches `max_tokens`."""
        return len(self.job.prompt) + self.job.max_tokens - len(self.tokens)

    def slot(self, position: int) -> int:
        """Where in the KV cache the token at this position goes."""
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def hash_pages(self, count: int) -> None:
        """Extend `page_hashes` to cover the first `count` pages."""
        for index in range(len(self.page_hashes), count):
            previous_hash = self.page_hashes[-1] if self.page_hashes else hash_salt(self.job.cache_salt)
            page_tokens = self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
            self.page_hashes.append(hash_page(previous_hash, page_tokens))


class Span(NamedTuple):
    """The positions of a sequence that a step computes: from `start` up to, but not including, `end`."""

    sequence: Sequence
    start: int
    end: int


@dataclass(slots=True)
class Plan:
    """The work of one step. It is false if there is none."""

    admitted: list[Sequence] = field(default_factory=list)  # those that start, or resume after preemption
    decodes: list[Span] = field(default_factory=list)  # one token each
    chunks: list[Span] = field(default_factory=list)  # parts of prompts
    sampled: list[Sequence] = field(default_factory=list)  # all that decode, then those whose prompts end

    @property
    def spans(self) -> list[Span]:
        """All spans, in the order of the batch."""
        return self.decodes + self.chunks

    @property
    def sampled_spans(self) -> list[Span]:
        """The spans of `sampled`. They come first, since only the last chunk can leave a prompt partial."""
        return self.spans[: len(self.sampled)]

    @property
    def token_count(self) -> int:
        return len(self.decodes) + sum(chunk.end - chunk.start for chunk in self.chunks)

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)


class Scheduler:
    def __init__(self, pages: int, max_running: int, token_budget: int, *, prefix_cache: bool = True) -> None:
        self.page_pool = PagePool(pages)
        self.sequences: dict[int, Sequence] = {}  # by job id: both waiting and running ones
        self.preemptions = 0
        self._token_budget = token_budget
        self._has_prefix_cache = prefix_cache
        self._free_request_indices = list(reversed(range(max_running)))
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first. Only the last can be in mid-prefill.

    def stats(self) -> Stats:
        return Stats(cache_use=self.page_pool.share_in_use, preemptions=self.preemptions)

    def add(self, id: int, job: Job) -> None:
        sequence = Sequence(id, job, tokens=list(job.prompt))
        self.sequences[id] = sequence
        self._waiting.append(sequence)

    def remove(self, id: int) -> None:
        sequence = self.sequences.pop(id, None)
        if sequence is None:
            return
        if sequence.pages:
            self._stop_running(sequence)
        else:
            self._waiting.remove(sequence)

    def schedule(self, paced_budget: int | None = None, paused: Container[int] = ()) -> Plan:
        """Plan the next step. If it has decodes, `paced_budget` lowers its token budget for their sake.

        The jobs in `paused` keep their pages, and don't decode in this step.
        """
        plan = Plan()
        self._schedule_decodes(plan, paused)
        prefill_budget = self._token_budget - len(plan.decodes)
        if paced_budget and plan.decodes:
            paced_prefill_budget = max(paced_budget - len(plan.decodes), MIN_PREFILL_TOKENS)
            prefill_budget = min(prefill_budget, paced_prefill_budget)
        self._schedule_chunks(plan, prefill_budget)
        return plan

    def apply(self, plan: Plan, tokens: list[int]) -> dict[int, Output]:
        """Append a step's sampled tokens to their sequences, and return the outputs by job id."""
        outputs = {}
        for sequence, token in zip(plan.sampled, tokens, strict=True):
            if self.sequences.get(sequence.id) is not sequence:
                continue  # it has finished or been aborted since the step was planned
            sequence.tokens.append(token)
            sequence.tokens_in_flight -= 1
            finish: Finish | None = None
            if token in sequence.job.stop_ids:
                finish = "stop"
            elif sequence.tokens_left == 0:
                finish = "length"
            if finish:
                self.remove(sequence.id)
            outputs[sequence.id] = Output([token], finish, sequence.cached_tokens)
        return outputs

    def _schedule_decodes(self, plan: Plan, paused: Container[int]) -> None:
        # Preemption shortens the list during this loop. That is safe, since it only removes from the end.
        for sequence in self._running:
            needs_token = sequence.decoding and sequence.tokens_in_flight < sequence.tokens_left
            if needs_token and sequence.id not in paused and self._reserve_next_slot(sequence):
                plan.decodes.append(self._advance(sequence, 1, plan))

    def _schedule_chunks(self, plan: Plan, budget: int) -> None:
        while budget > 0:
            sequence = self._unfinished_prefill() or self._admit_next(plan)
            if sequence is None:
                return
            count = min(budget, len(sequence.tokens) - sequence.computed_tokens)
            plan.chunks.append(self._advance(sequence, count, plan))
            budget -= count

    def _advance(self, sequence: Sequence, count: int, plan: Plan) -> Span:
        """Count the sequence's next tokens as computed. If they are its last, the step samples for it."""
        start = sequence.computed_tokens
        sequence.computed_tokens += count
        self._publish_full_pages(sequence)
        if sequence.computed_tokens == len(sequence.tokens) + sequence.tokens_in_flight:
            sequence.decoding = True
            sequence.tokens_in_flight += 1
            plan.sampled.append(sequence)
        return Span(sequence, start, sequence.computed_tokens)

    def _reserve_next_slot(self, sequence: Sequence) -> bool:
        """Make room for one more token. Return False if the sequence itself had to be preempted."""
        if sequence.computed_tokens < len(sequence.pages) * PAGE_SIZE:
            return True
        while not self.page_pool.available:
            youngest = self._running[-1]
            self._preempt(youngest)
            if youngest is sequence:
                return False
        sequence.pages.append(self.page_pool.allocate())
        return True

    def _unfinished_prefill(self) -> Sequence | None:
        if self._running and not self._running[-1].decoding:
            return self._running[-1]
        return None

    def _admit_next(self, plan: Plan) -> Sequence | None:
        """Start the first waiting sequence, if there is room for it."""
        if not self._waiting or not self._free_request_indices:
            return None
        sequence = self._waiting[0]
        if sequence.tokens_in_flight:
            return None  # it was preempted, and can't be recomputed until its last token is known
        if not self._allocate_prompt_pages(sequence):
            return None
        sequence.request_index = self._free_request_indices.pop()
        self._running.append(self._waiting.popleft())
        plan.admitted.append(sequence)
        return sequence

    def _allocate_prompt_pages(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its tokens, cached ones first. Return False if there are too few."""
        # Each running sequence keeps a page in reserve, or an admission would lead straight to a preemption.
        spare_pages = self.page_pool.available - len(self._running)
        if sequence.shortage and self._still_short(sequence.shortage, spare_pages):
            return False

        page_count = -(-len(sequence.tokens) // PAGE_SIZE)
        # The last page is never taken from the cache: the last token must be computed, for its logits.
        cached_pages = self._find_cached_pages(sequence, page_count - 1)
        new_page_count = page_count - len(cached_pages)
        needed_pages = new_page_count + self.page_pool.count_evictable(cached_pages)
        if needed_pages > spare_pages:
            uncached_hashes = sequence.page_hashes[len(cached_pages) : page_count - 1]
            sequence.shortage = _Shortage(needed_pages, uncached_hashes[0] if uncached_hashes else None)
            return False

        sequence.shortage = None
        self.page_pool.retain(cached_pages)
        sequence.pages = cached_pages + [self.page_pool.allocate() for _ in range(new_page_count)]
        sequence.published_pages = len(cached_pages)
        sequence.computed_tokens = len(cached_pages) * PAGE_SIZE
        has_generated = len(sequence.tokens) > len(sequence.job.prompt)
        if not sequence.was_preempted:
            sequence.cached_tokens = sequence.computed_tokens
        elif not has_generated:  # any pages that it finds beyond those of its first start are its own work
            sequence.cached_tokens = min(sequence.cached_tokens, sequence.computed_tokens)
        return True

    def _still_short(self, shortage: _Shortage, spare_pages: int) -> bool:
        """This saves looking up a long prompt's pages again, which would add milliseconds to every step.

        If pages that were already cached come into use by another sequence, the need is overstated. The
        sequence then waits a little longer than it must, until that many pages are spare.
        """
        if shortage.first_uncached_hash and self.page_pool.is_cached(shortage.first_uncached_hash):
            return False
        return shortage.needed_pages > spare_pages

    def _find_cached_pages(self, sequence: Sequence, max_pages: int) -> list[int]:
        if not self._has_prefix_cache:
            return []
        sequence.hash_pages(max_pages)
        return self.page_pool.find_prefix(sequence.page_hashes[:max_pages])

    def _publish_full_pages(self, sequence: Sequence) -> None:
        """Offer the prefix cache each page whose tokens are all computed, and all known."""
        if not self._has_prefix_cache:
            return
        full_pages = min(sequence.computed_tokens, len(sequence.tokens)) // PAGE_SIZE
        for index in range(sequence.published_pages, full_pages):
            sequence.hash_pages(index + 1)
            self.page_pool.publish(sequence.pages[index], sequence.page_hashes[index])
        sequence.published_pages = full_pages

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.was_preempted = True
        self._waiting.appendleft(sequence)
        self.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        """Take back a sequence's pages and request index. Its full pages stay in the prefix cache."""
        self._publish_full_pages(sequence)
        self._running.remove(sequence)
        self._free_request_indices.append(sequence.request_index)
        self.page_pool.release(sequence.pages)
        sequence.pages = []
        sequence.decoding = False
        sequence.runner_state = None
