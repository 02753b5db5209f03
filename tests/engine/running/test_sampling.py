"""The sampling kernels' distributions, and seeds, penalties and stop ids inside the engine."""

import math
from collections import Counter

import pytest
import torch

from streamsvc.backends.interface import Job, Sampling
from streamsvc_kernels import reference
from streamsvc_kernels.ops import SamplingState
from tests.engine.checkpoints import (
    engine_over,
    generate,
    load_model,
    load_runner,
    run_jobs,
    tensor_runner,
    tokens_of,
    write_checkpoint,
)
from tests.kernels.cpu.recorded import RecordedOps

cpu = RecordedOps()
PROBABILITIES = [0.05, 0.4, 0.02, 0.2, 0.13, 0.1, 0.07, 0.03]


def state_for(rows, vocab_size, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, penalties=(0, 0, 1)):
    settings = [temperature, top_k, top_p, min_p, *penalties, penalties != (0, 0, 1)]
    counts = torch.zeros(rows, vocab_size, dtype=torch.int32)
    return SamplingState(torch.tensor([settings] * rows).float(), torch.arange(rows), counts, counts.float())


@pytest.mark.parametrize("ops", [reference, cpu], ids=["reference", "cpu"])
@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, range(8)),
        ({"temperature": 0.5}, range(8)),
        ({"temperature": 0}, [1]),
        ({"top_k": 3}, [1, 3, 4]),
        ({"top_p": 0.75}, [1, 3, 4, 5]),
        ({"top_p": 0}, [1]),
        ({"min_p": 0.3}, [1, 3, 4]),
        ({"top_k": 3, "top_p": 0.75}, [1, 3]),  # of the top three's 0.73, the top two hold 82%
    ],
)
def test_draws_follow_the_intended_distribution(ops, varying, settings, kept):
    draws = 20_000
    rows = torch.arange(draws).int()
    state = state_for(draws, 8, **settings)
    if varying == "position":
        state.seeds.fill_(7)
        positions = rows
    else:
        positions = torch.zeros_like(rows)
    logits = torch.tensor(PROBABILITIES).log().repeat(draws, 1)
    seen = Counter(ops.sample(logits, rows, positions, state).tolist())
    weights = {token: PROBABILITIES[token] ** (1 / (settings.get("temperature") or 1)) for token in kept}
    assert set(seen) == set(kept)
    for token, weight in weights.items():
        probability = weight / sum(weights.values())
        standard_deviation = math.sqrt(draws * probability * (1 - probability))
        assert abs(seen[token] - draws * probability) <= 4 * standard_deviation


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 20, "top_p": 0.95, "temperature": 0.6},
        {"top_p": 0.5},
        {"top_k": 4000, "min_p": 0.001},
        {"penalties": (0.5, 0.3, 1.3)},
    ],
)
def test_cpu_kernel_draws_the_references_tokens(dtype, settings):
    torch.manual_seed(0)
    logits = (torch.randn(32, 5003) * 3).to(dtype)
    rows = torch.arange(32).int()
    logits[:, ::7] = -torch.inf
    ours = state_for(32, 5003, **settings)
    theirs = state_for(32, 5003, **settings)
    ours.seeds.copy_(theirs.seeds.random_(0, 2**62))
    ours.counts.copy_(theirs.counts.random_(0, 6))
    ours.bias.copy_(theirs.bias.normal_())
    tokens = cpu.sample(logits.float().clone(), rows, rows, ours)
    assert torch.equal(tokens, reference.sample(logits, rows, rows, theirs))
    assert torch.equal(ours.counts, theirs.counts)


@pytest.fixture(scope="module", params=["kernels", "reference"])
def runner(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    write_checkpoint(folder, "qwen3")
    return load_runner(folder) if request.param == "kernels" else tensor_runner(load_model(folder))


def test_a_seed_gives_the_same_tokens_whatever_else_runs(runner):
    samplings = [Sampling(temperature=1.0, top_p=0.9, seed=seed, frequency_penalty=0.5) for seed in range(5)]
    prompt = [5, 6, 7]
    alone = [generate(engine_over(runner), [prompt], 32, sampling)[0] for sampling in samplings]
    short_of_pages = engine_over(runner, pages=10, overlap=True)
    assert generate(short_of_pages, [prompt] * 5, 32, samplings) == alone
    assert short_of_pages.scheduler.preemptions
    assert len({tuple(tokens) for tokens in alone}) == 5


def test_bias_and_penalties(runner):
    biased = Sampling(logit_bias={3: 100.0, 4: 70.0, 5: 40.0}, presence_penalty=50.0, frequency_penalty=20.0)
    tokens, unbiased_tokens = generate(engine_over(runner), [[3, 4], [3, 4]], 4, [biased, Sampling()])
    assert tokens == [3, 4, 5, 3]  # the prompt's tokens are not penalised, and generated ones are
    # This job gets the request index that had the bias.
    assert generate(engine_over(runner), [[3, 4]], 4) == [unbiased_tokens]


@pytest.mark.parametrize("overlap", [False, True])
def test_nothing_follows_a_stop_id(runner, overlap):
    (tokens,) = generate(engine_over(runner), [[1, 2]], 12)
    stop_id = tokens[5]
    (outputs,) = run_jobs(engine_over(runner, overlap=overlap), [Job([1, 2], 12, frozenset([stop_id]))])
    assert tokens_of(outputs) == tokens[: tokens.index(stop_id) + 1]
    assert outputs[-1].finish == "stop"
