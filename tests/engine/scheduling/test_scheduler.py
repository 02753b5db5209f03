"""The scheduler against a pretend model, whose cache holds tokens and whose output hashes all of them."""

import random

import pytest

from streamsvc.backends.interface import Job, Output
from streamsvc.backends.local.messages import StepOutputs, pack, unpack_events
from streamsvc.engine.core import Engine
from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.running.interface import PendingTokens
from streamsvc.engine.scheduling.pacing import Pacer
from streamsvc.engine.scheduling.scheduler import Scheduler


def following(tokens):
    return hash(tuple(tokens)) % 11


class PretendRunner:
    def __init__(self, pages, max_running):
        self.capacity = Capacity(max_running, pages, max_len=1000)
        self.shares_pages = True
        self.slots, self.last = {}, {}

    def launch(self, plan):
        for sequence, start, end in plan.decodes + plan.chunks:
            decoding = any(span.sequence is sequence for span in plan.decodes)
            for at in range(start, end):
                token = self.last[sequence.request_index] if decoding else sequence.tokens[at]
                self.slots[sequence.pages[at // 16], at % 16] = token
        for sequence in plan.sampled:
            seen = [self.slots[sequence.pages[at // 16], at % 16] for at in range(sequence.computed)]
            self.last[sequence.request_index] = following(seen)
        return PendingTokens([self.last[sequence.request_index] for sequence in plan.sampled].copy)


@pytest.mark.parametrize("seed", range(60))
def test_any_traffic_gets_the_right_tokens_and_leaks_no_page(seed):
    rng = random.Random(seed)
    pages, max_running = rng.randint(9, 20), rng.randint(1, 6)
    engine = Engine(
        PretendRunner(pages, max_running), max_running + rng.randint(1, 60), overlap=bool(seed % 2)
    )
    stem = rng.choices(range(11), k=70)
    jobs = [
        Job(
            stem[: rng.randint(1, 70)] + [1] * rng.randint(0, 8),
            rng.randint(1, 50),
            frozenset([0][: n % 3 == 0]),
        )
        for n in range(25)
    ]
    waiting, tokens, finishes, aborted = list(enumerate(jobs)), {}, {}, set()
    while waiting or engine.busy:
        if waiting and rng.random() < 0.4:
            engine.scheduler.add(*waiting.pop())
        if engine.scheduler.sequences and rng.random() < 0.02:
            aborted.add(id := rng.choice(list(engine.scheduler.sequences)))
            engine.scheduler.remove(id)
        for id, output in engine.step().items():
            assert id not in aborted and not finishes.get(id)
            tokens.setdefault(id, []).extend(output.token_ids)
            finishes[id] = output.finish

    for id, job in enumerate(jobs):
        expected = []
        while len(expected) < job.max_tokens and not job.stop_ids.intersection(expected):
            expected.append(following(job.prompt + expected))
        assert id in aborted or (tokens[id], finishes[id]) == (
            expected,
            "stop" if expected[-1] in job.stop_ids else "length",
        )
    assert engine.scheduler.pages.available == pages - 1


def test_a_long_prompt_does_not_stall_a_running_stream():
    scheduler = Scheduler(pages=100, max_running=4, token_budget=33)
    scheduler.add(0, Job([1], 50))
    scheduler.apply(scheduler.schedule(), [2])
    scheduler.add(1, Job([3] * 100, 5))
    for expected in [(0, 32), (32, 64), (64, 96), (96, 100)]:
        plan = scheduler.schedule()
        assert ([span.sequence.id for span in plan.decodes], [span[1:] for span in plan.chunks]) == (
            [0],
            [expected],
        )
        scheduler.apply(plan, [2] * len(plan.sampled))


def test_prompts_that_arrive_together_share_their_prefix():
    scheduler = Scheduler(pages=100, max_running=4, token_budget=200)
    for id in range(2):
        scheduler.add(id, Job([7] * 40, 1))
    assert [span[1:] for span in scheduler.schedule().chunks] == [(0, 40), (32, 40)]


def test_with_overlap_the_next_step_is_launched_before_the_last_is_read():
    events, runner = [], PretendRunner(10, 1)
    launch = runner.launch

    def logged(plan):
        step, wait = sum(kind == "launch" for kind, _ in events), launch(plan).tokens
        events.append(("launch", step))
        return PendingTokens(lambda: events.append(("read", step)) or wait())

    runner.launch = logged
    engine = Engine(runner, 16, overlap=True)
    engine.scheduler.add(0, Job([1], 3))
    while engine.busy:
        engine.step()
    assert events == [("launch", 0), ("launch", 1), ("read", 0), ("launch", 2), ("read", 1), ("read", 2)]


def test_steps_that_arrive_together_are_merged():
    steps = [
        StepOutputs({0: Output([1]), 1: Output([5], "stop")}),
        StepOutputs({0: Output([2], "length", 16), 2: "bad"}),
    ]
    late = pack(StepOutputs({3: Output([9])}))
    received = bytearray(b"".join(map(pack, steps)) + late[:-1])
    assert unpack_events(received) == [
        StepOutputs({0: Output([1, 2], "length", 16), 1: Output([5], "stop"), 2: "bad"})
    ]
    assert unpack_events(received + late[-1:]) == [StepOutputs({3: Output([9])})]


def test_chunks_are_paced_only_beside_running_streams():
    scheduler, pacer = Scheduler(pages=200, max_running=2, token_budget=256), Pacer()
    scheduler.add(0, Job([1] * 300, 9))
    scheduler.add(1, Job([2] * 2000, 9))
    sizes = []
    for seconds_a_token in (0.001, 0.001, 0.001, 0.003, 0.003, 1, 1):
        plan = scheduler.schedule(pacer.tokens)
        scheduler.apply(plan, [0] * len(plan.sampled))
        pacer.observe(plan.tokens, plan.tokens * seconds_a_token)
        sizes.append(plan.tokens)
    assert sizes == [256, 256, 120, 120, 40, 40, 17]
