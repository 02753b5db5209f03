"""Grammars and logprobs inside the engine, among requests that have neither."""

import threading
from collections import Counter, defaultdict
from concurrent import futures
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from streamsvc.backends.matcher import GrammarMatcher
from streamsvc.engine.running.constraints import Constraints
from streamsvc.protocol.constraint import Cutoff
from tests.engine.checkpoints import (
    engine_over,
    load_model,
    load_runner,
    tensor_runner,
    tokens_of,
    write_checkpoint,
)
from tests.engine.grammar_jobs import (
    PATTERN,
    STOP,
    TOKENIZER,
    check_logprobs,
    check_matches_pattern,
    run_with_grammars,
    seeded_job,
)

MIXED_JOBS = [seeded_job(seed, f"/{PATTERN}/" if seed % 2 else None) for seed in range(6)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grammars")
    return SimpleNamespace(folder=folder, model=write_checkpoint(folder, "qwen3"))


@pytest.fixture(scope="module", params=["kernels", "reference"])
def runner(request, checkpoint):
    if request.param == "reference":
        return tensor_runner(load_model(checkpoint.folder))
    return load_runner(checkpoint.folder, dtype="float32")


@pytest.fixture(scope="module")
def tokens_alone(runner):
    """What each of `MIXED_JOBS` generates with no other job in the engine."""
    return [tokens_of(run_with_grammars(runner, [job])[0]) for job in MIXED_JOBS]


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"overlap": True, "budget": 12, "pages": 14}], ids=str
)
def test_a_grammar_holds_and_changes_no_other_job_in_its_batch(runner, tokens_alone, options):
    together = [tokens_of(outputs) for outputs in run_with_grammars(runner, MIXED_JOBS, **options)]
    assert together == tokens_alone
    for job, tokens in zip(MIXED_JOBS, together, strict=True):
        if job.constraint:
            check_matches_pattern(tokens)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_cutoff_forces_its_tokens(runner, overlap):
    cutoff = Cutoff(prefix=[ord("(")], unless=ord(")"), length=5, forced=list(b"a)"))
    grammars = ['"(" /[ab]{4,50}/ ")!"', '"(a)" /b{9}/', "/b{9}/"]
    jobs = [seeded_job(0, grammar, cutoff) for grammar in grammars]
    outputs = run_with_grammars(runner, jobs, overlap=overlap)
    cut_off, closed_in_time, never_opened = (bytes(tokens_of(one)[:-1]) for one in outputs)
    assert cut_off[5:] == b"a)!"
    assert closed_in_time == b"(a)" + b"b" * 9
    assert never_opened == b"b" * 9


@pytest.mark.parametrize("overlap", [False, True])
def test_a_grammar_that_fails_ends_only_its_own_job(runner, overlap):
    jobs = [seeded_job(0, "nonsense"), seeded_job(1, '"ok"')]
    (failure,), outputs = run_with_grammars(runner, jobs, overlap=overlap)
    assert "nonsense" in failure.grammar_error
    assert tokens_of(outputs) == [*b"ok", STOP]


@pytest.mark.parametrize("overlap", [False, True])
def test_the_tokens_before_a_grammars_error_are_delivered(runner, overlap):
    dead_end = seeded_job(0, '"abc" loop\nloop: loop "d"')
    (outputs,) = run_with_grammars(runner, [dead_end], overlap=overlap)
    assert tokens_of(outputs) == [*b"abc"]
    assert outputs[-1].grammar_error == "it allows no way to go on"


def costly(job):
    return replace(job, constraint=replace(job.constraint, is_costly=True)) if job.constraint else job


@pytest.mark.parametrize("runner", ["kernels"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"overlap": True, "budget": 12, "pages": 14}], ids=str)
def test_masks_from_a_thread_give_the_same_tokens(runner, tokens_alone, options):
    together = run_with_grammars(runner, [costly(job) for job in MIXED_JOBS * 4], **options)
    assert [tokens_of(outputs) for outputs in together] == tokens_alone * 4


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("stuck_at", [0, 3], ids=["compiling", "masking"])
def test_other_jobs_finish_while_a_grammar_is_stuck(runner, tokens_alone, monkeypatch, overlap, stuck_at):
    release = threading.Event()
    masks_made = Counter()
    real_mask = GrammarMatcher.mask

    def mask(matcher):
        masks_made[matcher] += 1
        is_first_job = matcher is next(iter(masks_made))
        if is_first_job and masks_made[matcher] > stuck_at:
            assert release.wait(20)
        return real_mask(matcher)

    monkeypatch.setattr(GrammarMatcher, "mask", mask)
    engine = engine_over(runner, overlap=overlap)
    engine.constraints.tokenizer = TOKENIZER
    tokens = defaultdict(list)

    def step_until(condition):
        while not condition():
            for id, output in engine.step().items():
                tokens[id] += output.token_ids

    engine.add(1, costly(MIXED_JOBS[1]))
    step_until(lambda: masks_made)
    engine.add(2, MIXED_JOBS[2])
    engine.add(3, MIXED_JOBS[3])
    step_until(lambda: [tokens[2], tokens[3]] == tokens_alone[2:4])
    assert len(tokens[1]) <= stuck_at
    release.set()
    step_until(lambda: not engine.busy)
    assert tokens[1] == tokens_alone[1]


def test_a_job_may_be_removed_while_it_compiles(runner):
    engine = engine_over(runner)
    engine.constraints.tokenizer = TOKENIZER
    engine.add(0, seeded_job(0, '"ok"'))
    engine.remove(0)
    assert not engine.busy


@pytest.mark.parametrize("overlap", [False, True])
def test_logprobs_are_the_models_own(checkpoint, runner, overlap):
    jobs = [seeded_job(0), seeded_job(1, f"/{PATTERN}/", top_logprobs=3), seeded_job(2, top_logprobs=0)]
    for job, outputs in zip(jobs, run_with_grammars(runner, jobs, overlap=overlap, budget=20), strict=True):
        if job.top_logprobs is None:
            assert not any(output.logprobs for output in outputs)
        else:
            check_logprobs(checkpoint.model, job, outputs)


def test_an_idle_engine_waits_for_a_stuck_grammar_though_another_mask_is_ready(monkeypatch):
    release = threading.Event()
    constraints = Constraints(max_running=1)
    constraints.tokenizer = TOKENIZER
    constraints.add(0, MIXED_JOBS[1])
    while not constraints.take_compiled():
        constraints.wait_briefly()

    monkeypatch.setattr(GrammarMatcher, "mask", lambda matcher: release.wait(20))
    constraints.add(1, MIXED_JOBS[3])
    assert not constraints.take_compiled()
    with patch.object(futures, "wait", wraps=futures.wait) as wait:
        constraints.wait_briefly()
    awaited, *_ = wait.call_args.args
    assert [future.done() for future in awaited] == [False]
    release.set()
