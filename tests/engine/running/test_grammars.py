"""Grammars and logprobs inside the engine, among requests that have neither."""

import re

import pytest
import torch

from streamsvc.backends.interface import Job, Sampling
from streamsvc.engine.running.grammar import grammar_tokenizer
from streamsvc.protocol.constraint import Constraint, Cutoff, TokenTable
from tests.engine.checkpoints import (
    VOCAB,
    engine_over,
    load_model,
    load_runner,
    tensor_runner,
    write_checkpoint,
)

STOP = 200
TOKENIZER = grammar_tokenizer(TokenTable([bytes([n]) for n in range(201)], [STOP], [STOP]), VOCAB)
PATTERN = r"(ab|c\d){20}x"


@pytest.fixture(scope="module", params=["kernels", "reference"])
def loaded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    model = write_checkpoint(folder, "qwen3")
    if request.param == "reference":
        return model, tensor_runner(load_model(folder))
    return model, load_runner(folder, dtype="float32")


def job(seed, grammar=None, cutoff=None, **options):
    constraint = grammar and Constraint(f'%llguidance {{"no_forcing": true}}\nstart: {grammar}', cutoff)
    sampling = Sampling(temperature=1.0, seed=seed)
    return Job([seed + 1] * (9 + 7 * seed), 60, frozenset([STOP]), sampling, constraint, **options)


def outputs_of(runner, jobs, **options):
    engine, outputs = engine_over(runner, **options), [[] for _ in jobs]
    engine.tokenizer = TOKENIZER
    for id, one in enumerate(jobs):
        engine.add(id, one)
    while engine.busy:
        for id, output in engine.step().items():
            outputs[id].append(output)
    assert not engine.matchers
    return outputs


def tokens_of(outputs):
    return [token for output in outputs for token in output.token_ids]


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"overlap": True, "budget": 12, "pages": 14}], ids=str
)
def test_a_grammar_holds_and_its_batch_mates_do_not_notice(loaded, options):
    jobs = [job(seed, f"/{PATTERN}/" if seed % 2 else None) for seed in range(6)]
    together = list(map(tokens_of, outputs_of(loaded[1], jobs, **options)))
    assert together == [tokens_of(*outputs_of(loaded[1], [one])) for one in jobs]
    for *text, stop in together[1::2]:
        assert re.fullmatch(PATTERN, bytes(text).decode()) and stop == STOP


@pytest.mark.parametrize("overlap", [False, True])
def test_a_cutoff_forces_its_tokens(loaded, overlap):
    cutoff = Cutoff(prefix=[ord("(")], unless=ord(")"), length=5, forced=list(b"a)"))
    grammars = ['"(" /[ab]{4,50}/ ")!"', '"(a)" /b{9}/', "/b{9}/"]
    outputs = outputs_of(loaded[1], [job(0, grammar, cutoff) for grammar in grammars], overlap=overlap)
    cut, closed, unopened = (bytes(tokens_of(one)[:-1]) for one in outputs)
    assert (cut[5:], closed, unopened) == (b"a)!", b"(a)" + b"b" * 9, b"b" * 9)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_grammar_that_fails_ends_its_own_job_alone(loaded, overlap):
    broken, fine = outputs_of(loaded[1], [job(0, "nonsense"), job(1, '"ok"')], overlap=overlap)
    assert "nonsense" in "".join(broken) and tokens_of(fine) == [*b"ok", STOP]


def test_a_job_may_be_removed_while_it_compiles(loaded):
    engine = engine_over(loaded[1])
    engine.tokenizer = TOKENIZER
    engine.add(0, job(0, '"ok"'))
    engine.remove(0)
    assert not engine.busy


@pytest.mark.parametrize("overlap", [False, True])
def test_logprobs_are_the_models_own(loaded, overlap):
    model, runner = loaded
    jobs = [job(0), job(1, f"/{PATTERN}/", top_logprobs=3), job(2, top_logprobs=0)]
    plain, *scored = outputs_of(runner, jobs, overlap=overlap, budget=20)
    assert not any(output.logprobs for output in plain)
    for asked, outputs in zip(jobs[1:], scored, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([asked.prompt + tokens_of(outputs)])).logits[
                0, len(asked.prompt) - 1 :
            ]
        for output, expected in zip(outputs, logits.log_softmax(-1), strict=False):
            ids, values = zip(*output.logprobs[0], strict=True)
            assert list(ids) == output.token_ids + expected.topk(asked.top_logprobs).indices.tolist()
            assert values == pytest.approx(expected[list(ids)].tolist(), abs=2e-3)
