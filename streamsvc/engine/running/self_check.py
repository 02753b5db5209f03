"""Checks, before serving on CUDA, that the captured Triton step computes what the reference does."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from streamsvc.backends.interface import Job, Sampling
from streamsvc.backends.local.messages import Progress
from streamsvc.engine.loading.progress import Report
from streamsvc.engine.running.tensor_runner import TensorRunner
from streamsvc.engine.scheduling.scheduler import Scheduler
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels import reference

# The logits' error as a share of their spread. Rounding stays well below; a wrong kernel gives about 1.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}

_REQUESTS = [  # each prompt's length, and its sampling
    (37, Sampling(temperature=0.8, top_k=20, top_p=0.95, seed=1)),
    (16, Sampling()),
    (150, Sampling(temperature=1.0, min_p=0.01, seed=2)),
]


class _Trial(NamedTuple):
    """The results of one decode step."""

    logits: Tensor
    tokens: list[int]
    reference_tokens: list[int]  # what the reference samples from those logits


def checked_runner(
    build_fast: Callable[[], TensorRunner], plain: TensorRunner, report: Report
) -> TensorRunner:
    """The fast runner if it builds and agrees with the plain one. Otherwise the plain one, with a warning."""
    try:
        fast = build_fast()
        if (problem := _disagreement(fast, plain)) is None:
            return fast
    except Exception as error:  # a compiler or driver can fail in any way, and a slow server beats none
        problem = f"{type(error).__name__}: {error}"
    try:
        _disagreement(plain, plain)
    except Exception as error:  # a fault on the device outlasts the kernel that made it
        raise LoadError(f"the device failed its self-check ({problem}), and then: {error}") from None
    text = f"SELF-CHECK FAILED: {problem}. Serving through the slow reference operations."
    report(Progress(text, warning=True))
    return plain


def _disagreement(fast: TensorRunner, plain: TensorRunner) -> str | None:
    """Prefill and decode a few prompts through both runners. Say what differs, if anything does."""
    trial = _run_trial(fast)
    expected = _run_trial(plain).logits
    error = float((trial.logits - expected).square().mean().sqrt() / expected.std())
    if not error <= _TOLERANCE[fast.model.dtype]:  # NaN fails too
        return f"a decode step's logits are off by {error:.0%} of their spread"
    if trial.tokens != trial.reference_tokens:
        return f"sampling drew the tokens {trial.tokens} where the reference draws {trial.reference_tokens}"
    if not _follows_masks(fast):
        return "a masked step drew a token that its mask forbids"
    return None


def _follows_masks(runner: TensorRunner) -> bool:
    """A prefill and a decode step, each in two halves, and each with a mask that allows one token."""
    scheduler = Scheduler(runner.capacity.pages, runner.capacity.max_running, token_budget=16)
    scheduler.add(0, Job([0], max_tokens=2))
    for token in (3, runner.vocab_size - 1):
        plan = scheduler.schedule()
        mask = (1 << token).to_bytes(runner.sampler.masks[0].nbytes, "little")
        if runner.launch_forward(plan)({0: mask}).tokens() != [token]:
            return False
        scheduler.apply(plan, [token])
    return True


def _run_trial(runner: TensorRunner) -> _Trial:
    rng = random.Random(0)
    scheduler = Scheduler(runner.capacity.pages, runner.capacity.max_running, token_budget=1024)
    for id, (length, sampling) in enumerate(_REQUESTS):
        prompt = rng.choices(range(runner.vocab_size), k=min(length, runner.capacity.max_len - 2))
        scheduler.add(id, Job(prompt, max_tokens=2, sampling=sampling))
    plan = scheduler.schedule()
    scheduler.apply(plan, runner.launch(plan).tokens())

    runner.last_tokens.fill_(1)  # both runners go on alike, even if rounding made them draw differently
    tokens = runner.launch(scheduler.schedule()).tokens()
    logits = runner.logits[: len(tokens)].to(torch.float32, copy=True)
    request_indices, positions, _ = runner.rows[: len(tokens)].T.long()
    resampled = reference.sample(logits, request_indices, positions, runner.sampler.state)
    return _Trial(logits, tokens, resampled.tolist())
