"""In float32, every way of batching gives transformers' greedy tokens. In 16 bits, logits are close."""

import random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from streamsvc.backends.interface import Sampling
from tests.engine.checkpoints import (
    ARCHITECTURES,
    VOCAB,
    engine_over,
    greedy,
    load_model,
    load_runner,
    run,
    tensor_runner,
    write_checkpoint,
)

COUNT = 36
QUESTIONS = [
    "Why is the sky blue?",
    "Write a poem about rain.",
    "Count to twenty. " * 12,
    "Hi",
    "Name a bird.",
]


@pytest.fixture(scope="module", params=[*ARCHITECTURES, "smollm"])
def case(request, tmp_path_factory):
    if request.param == "smollm":
        folder = request.getfixturevalue("smollm")
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
            AutoTokenizer.from_pretrained(folder),
        )
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    else:
        folder = tmp_path_factory.mktemp(request.param)
        model, choose = write_checkpoint(folder, request.param), random.Random(1).choices
        prompts = [choose(range(VOCAB), k=length) for length in (33, 16, 90, 1, 48)]
    expected = [greedy(model, prompt, COUNT) for prompt in prompts]
    runner = load_runner(folder, dtype="float32")
    assert runner.shares_pages  # the fallback would agree with transformers too
    return SimpleNamespace(folder=folder, model=model, prompts=prompts, expected=expected, runner=runner)


def test_alone(case):
    for prompt, expected in zip(case.prompts, case.expected, strict=True):
        assert run(engine_over(case.runner), [prompt], COUNT)[0] == [expected]


@pytest.mark.parametrize("overlap", [False, True])
def test_batched(case, overlap):
    assert run(engine_over(case.runner, overlap=overlap), case.prompts, COUNT)[0] == case.expected


def test_chunked_prefill(case):
    assert run(engine_over(case.runner, budget=13, overlap=True), case.prompts, COUNT)[0] == case.expected


def test_cached_prefix(case):
    engine, prompt, expected = engine_over(case.runner), case.prompts[2], case.expected[2]
    run(engine, [prompt], 21)
    tokens, outputs = run(engine, [prompt, prompt + expected[:20]], 16)
    assert tokens == [expected[:16], expected[20:]]
    assert [output.cached_tokens for output in outputs] == [(len(prompt) + n) // 16 * 16 for n in (-1, 19)]


@pytest.mark.parametrize("overlap", [False, True])
def test_after_preemption(case, overlap):
    engine = engine_over(case.runner, pages=11, budget=40, overlap=overlap)
    assert run(engine, case.prompts, COUNT)[0] == case.expected
    assert engine.scheduler.preemptions


def test_reference_operations(case):
    """Through the runner that CUDA uses: its buckets, its static buffers, and launching ahead."""
    engine = engine_over(tensor_runner(load_model(case.folder)), budget=50, overlap=True)
    assert run(engine, case.prompts, 8)[0] == [tokens[:8] for tokens in case.expected]


def test_repetition_penalty(case):
    expected = greedy(case.model, case.prompts[0], 16, repetition_penalty=1.5)
    assert run(engine_over(case.runner), case.prompts[:1], 16, Sampling(repetition_penalty=1.5))[0] == [
        expected
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.08), ("float16", 0.01)])
def test_16_bit_logits(case, dtype, tolerance):
    """The root-mean-square error over eight decode steps, as a share of the logits' standard deviation."""
    runner, prompt = load_runner(case.folder, dtype=dtype), case.prompts[2]
    rows, launch = [], runner.launch

    def recording(plan):
        wait = launch(plan)
        rows.append(runner.logits[0].to("cpu", torch.float32, copy=True))
        return wait

    runner.launch = recording
    (tokens,), _ = run(engine_over(runner), [prompt], 9)
    with torch.no_grad():
        expected = case.model(torch.tensor([prompt + tokens[:-1]])).logits[0, -8:]
    error = (torch.stack(rows[1:]) - expected).square().mean().sqrt() / expected.std(-1).mean()
    assert error < tolerance
