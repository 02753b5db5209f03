"""The fallback path gives transformers' greedy tokens, and all that the engine does on the fast path."""

import random
import re
import weakref
from types import SimpleNamespace

import pytest
import torch

from streamsvc import LoadError
from streamsvc.backends.interface import Job, Sampling
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.engine.fallback.probe import find_footprint
from streamsvc.engine.fallback.runner import FallbackRunner
from streamsvc.engine.startup import load_engine
from tests.engine.checkpoints import VOCAB, engine_over, greedy, load_runner, run
from tests.engine.fallback.checkpoints import CONFIGS, write_fallback
from tests.engine.running.test_grammars import PATTERN, STOP, job, outputs_of, tokens_of

COUNT = 10
PROMPTS = [random.Random(length).choices(range(1, VOCAB), k=length) for length in (30, 15, 1, 45)]


@pytest.fixture(scope="module", params=[kind for kind in CONFIGS if kind != "phi3"])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = write_fallback(folder, request.param)
    expected = [greedy(model, prompt, COUNT) for prompt in PROMPTS]
    assert len(set().union(*expected)) > COUNT  # a model that repeats itself would prove little
    return SimpleNamespace(expected=expected, runner=load_runner(folder))


def test_several_requests_at_once(case):
    assert isinstance(case.runner, FallbackRunner) and case.runner.traits.cached
    assert run(engine_over(case.runner), PROMPTS, COUNT)[0] == case.expected


def test_chunked_prefill_and_preemption(case):
    engine = engine_over(case.runner, budget=17, pages=5)
    assert run(engine, PROMPTS, COUNT)[0] == case.expected
    assert engine.scheduler.preemptions


def test_longrope_changes_frequencies_in_mid_prompt_and_in_mid_reply(tmp_path):
    model, prompts = write_fallback(tmp_path, "phi3"), [PROMPTS[0][:20], PROMPTS[3]]
    tokens, _ = run(engine_over(load_runner(tmp_path), budget=17), prompts, COUNT)
    for prompt, reply in zip(prompts, tokens, strict=True):
        for n, token in enumerate(reply):
            assert model(torch.tensor([prompt + reply[:n]])).logits[0, -1].argmax() == token


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model = write_fallback(folder, "qwen3_5_text")
    return SimpleNamespace(folder=folder, model=model, runner=load_runner(folder))


def test_a_repeated_prompt_is_computed_again(hybrid):
    engine = engine_over(hybrid.runner)
    (first, _), (second, (last,)) = (run(engine, PROMPTS[3:], 3) for _ in range(2))
    assert first == second and last.cached_tokens == 0


def test_an_abort_frees_the_cache_at_once(hybrid):
    engine = engine_over(hybrid.runner)
    engine.add(0, Job(PROMPTS[0], COUNT))
    engine.step()
    sequence = engine.scheduler.sequences[0]
    (cache,) = map(weakref.ref, sequence.runner_state.cache.values())
    engine.remove(0)
    assert cache() is None and engine.scheduler.pages.available == hybrid.runner.capacity.pages - 1


def test_seeds_and_penalties_survive_company_and_preemption(hybrid):
    wishes = [Sampling(temperature=1.0, top_p=0.9, frequency_penalty=2.0, seed=seed) for seed in range(2)]
    alone = [run(engine_over(hybrid.runner), PROMPTS[1:2], 24, wish)[0][0] for wish in wishes]
    crowded = engine_over(hybrid.runner, pages=5)
    assert run(crowded, PROMPTS[1:2] * 2, 24, wishes)[0] == alone
    assert crowded.scheduler.preemptions and alone[0] != alone[1]


def test_repetition_penalty_and_bias(hybrid):
    wishes = [Sampling(repetition_penalty=5.0), Sampling(logit_bias={7: 100.0})]
    expected = greedy(hybrid.model, PROMPTS[3], COUNT, repetition_penalty=5.0)
    assert expected != greedy(hybrid.model, PROMPTS[3], COUNT)
    assert run(engine_over(hybrid.runner), PROMPTS[3:] * 2, COUNT, wishes)[0] == [expected, [7] * COUNT]


def test_a_grammar_holds_and_logprobs_are_the_models_own(hybrid):
    asked = job(1, f"/{PATTERN}/", top_logprobs=3)
    plain, outputs = outputs_of(hybrid.runner, [Job(PROMPTS[0], COUNT), asked], budget=17)
    assert tokens_of(plain) == greedy(hybrid.model, PROMPTS[0], COUNT)
    *text, stop = tokens_of(outputs)
    assert re.fullmatch(PATTERN, bytes(text).decode()) and stop == STOP
    logits = hybrid.model(torch.tensor([asked.prompt + text])).logits[0, len(asked.prompt) - 1 :]
    for output, expected in zip(outputs, logits.log_softmax(-1), strict=True):
        ids, values = zip(*output.logprobs[0], strict=True)
        assert list(ids) == output.token_ids + expected.topk(3).indices.tolist()
        assert values == pytest.approx(expected[list(ids)].tolist(), abs=2e-3)


def test_only_the_last_position_gets_logits(hybrid):
    shapes, head = [], hybrid.runner.model._module.lm_head
    with head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape)):
        run(engine_over(hybrid.runner), PROMPTS[:1], 1)
    assert shapes == [(1, 1, VOCAB)]


def test_a_sliding_window_is_counted_by_request_and_full_attention_by_token(tmp_path):
    write_fallback(tmp_path, "gpt_oss")
    layer = 2 * 2 * 16 * 4  # a token's keys and values
    request_bytes, token_bytes = find_footprint(load_runner(tmp_path).model, 400)
    assert token_bytes == layer and request_bytes == pytest.approx(12 * layer, abs=16)


def test_a_small_cache_limits_requests_and_window(hybrid):
    request_bytes, token_bytes = find_footprint(hybrid.runner.model, 512)
    assert request_bytes >= 4 * 8 * 8 * 4  # the recurrent state
    reports, size = [], 100 * token_bytes
    runner = load_engine(hybrid.folder, EngineOptions(kv_cache_size=size), reports.append).runner
    assert (
        size / 2
        < runner.capacity.max_running * request_bytes + (runner.capacity.pages - 1) * 16 * token_bytes
        <= size
    )
    fewer, shorter = (report.text for report in reports if report.warning)
    assert (
        f"{runner.capacity.max_running} requests" in fewer and f"{runner.capacity.max_len} tokens" in shorter
    )
    with pytest.raises(LoadError, match="--kv-cache-size"):
        load_engine(hybrid.folder, EngineOptions(kv_cache_size=100), print)
    with pytest.raises(LoadError, match="513, but the model has 512"):
        load_engine(hybrid.folder, EngineOptions(max_model_len=513), print)
