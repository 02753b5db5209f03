"""Checks, before serving, that a runner's fast path computes what the reference operations do."""

import random

import torch
from torch import Tensor

from streamsvc.backends.interface import Job, Sampling
from streamsvc.engine.running.runner import Runner
from streamsvc.engine.scheduling.scheduler import Scheduler
from streamsvc_kernels import reference

# The logits' error as a share of their spread. Rounding stays well below; a wrong kernel gives about 1.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}

_REQUESTS = [
    (37, Sampling(temperature=0.8, top_k=20, top_p=0.95, seed=1)),
    (16, Sampling()),
    (150, Sampling(temperature=1.0, min_p=0.01, seed=2)),
]


def disagreement(fast: Runner, plain: Runner) -> str | None:
    """Prefill and decode a few prompts through both runners. Say what differs, if anything does."""
    logits, tokens, resampled = _trial(fast)
    expected, _, _ = _trial(plain)
    error = float((logits - expected).square().mean().sqrt() / expected.std())
    if not error <= _TOLERANCE[fast.cache.dtype]:
        return f"a decode step's logits are off by {error:.0%} of their spread"
    if tokens != resampled:
        return f"sampling drew the tokens {tokens} where the reference draws {resampled}"
    if not _follows_masks(fast):
        return "a masked step drew a token that its mask forbids"
    return None


def _follows_masks(runner: Runner) -> bool:
    """A prefill and a decode step, each in two halves."""
    scheduler = Scheduler(runner.pages, runner.seats, token_budget=16)
    scheduler.add(0, Job([0], max_tokens=2))
    for token in (3, runner.decoder.config.vocab_size - 1):
        plan, mask = scheduler.schedule(), (1 << token).to_bytes(runner.masks[0].nbytes, "little")
        if runner.launch_forward(plan)({0: mask}).tokens() != [token]:
            return False
        scheduler.apply(plan, [token])
    return True


def _trial(runner: Runner) -> tuple[Tensor, list[int], list[int]]:
    """One decode step's logits, its tokens, and the tokens that the reference draws from those logits."""
    decoder, choose = runner.decoder, random.Random(0).choices
    scheduler = Scheduler(runner.pages, runner.seats, token_budget=1024)
    for id, (length, sampling) in enumerate(_REQUESTS):
        prompt = choose(range(decoder.config.vocab_size), k=min(length, decoder.max_len - 2))
        scheduler.add(id, Job(prompt, max_tokens=2, sampling=sampling))
    plan = scheduler.schedule()
    scheduler.apply(plan, runner.launch(plan).tokens())

    runner.last_tokens.fill_(1)  # both runners go on alike, even if rounding made them draw differently
    plan = scheduler.schedule()
    tokens = runner.launch(plan).tokens()
    logits = runner.logits[: len(tokens)].to(torch.float32, copy=True)
    rows = torch.tensor([(span.sequence.seat, span.start) for span in plan.decodes], device=logits.device)
    return logits, tokens, reference.sample(logits, rows[:, 0], rows[:, 1], runner.sampling).tolist()
