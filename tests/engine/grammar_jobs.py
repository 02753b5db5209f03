"""Jobs with grammars, over a vocabulary in which each id below `STOP` is that byte."""

import re

import pytest
import torch

from streamsvc.backends.interface import Job, Sampling
from streamsvc.backends.matcher import grammar_tokenizer
from streamsvc.protocol.constraint import Constraint, TokenTable
from tests.engine.checkpoints import VOCAB, engine_over, run_jobs, tokens_of

STOP = 200
TOKENIZER = grammar_tokenizer(TokenTable([bytes([n]) for n in range(STOP + 1)], [STOP], [STOP]), VOCAB)
PATTERN = r"(ab|c\d){20}x"


def seeded_job(seed, grammar=None, cutoff=None, **options):
    """Each seed has a prompt of its own. `grammar` is the body of Lark's `start` rule."""
    constraint = None
    if grammar:
        constraint = Constraint(f'%llguidance {{"no_forcing": true}}\nstart: {grammar}', cutoff)
    prompt = [seed + 1] * (9 + 7 * seed)
    return Job(prompt, 60, frozenset([STOP]), Sampling(temperature=1.0, seed=seed), constraint, **options)


def run_with_grammars(runner, jobs, **engine_options):
    """Like `run_jobs`, on a fresh engine that can follow grammars."""
    engine = engine_over(runner, **engine_options)
    engine.constraints.tokenizer = TOKENIZER
    outputs = run_jobs(engine, jobs)
    assert not engine.constraints
    return outputs


def check_matches_pattern(tokens):
    *text, last = tokens
    assert re.fullmatch(PATTERN, bytes(text).decode())
    assert last == STOP


def check_logprobs(model, job, outputs):
    """Compare a job's logprobs with those of transformers' model."""
    inputs = job.prompt + tokens_of(outputs)[:-1]
    with torch.no_grad():
        logits = model(torch.tensor([inputs])).logits[0, len(job.prompt) - 1 :]
    for output, expected in zip(outputs, logits.log_softmax(-1), strict=True):
        (pairs,) = output.logprobs
        ids = [id for id, _ in pairs]
        assert ids == output.token_ids + expected.topk(job.top_logprobs).indices.tolist()
        assert [logprob for _, logprob in pairs] == pytest.approx(expected[ids].tolist(), abs=2e-3)
