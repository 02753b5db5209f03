"""All that needs a CUDA card, offline: `make gpu-check`.

It runs the kernel, engine and socket tests on the card. Then it builds engines with random weights in
the shapes of real models, requires that they pass the start-up self-check, and times them against
their targets. `--rehearse` takes the same measures of a tiny model on the CPU, where they mean nothing.
"""

import argparse
import gc
import random
import subprocess
import sys
import time
from functools import partial
from typing import Any, NamedTuple

import torch

from loadtest.benchmarks.device import copy_bandwidth, kernel_rates, seconds
from loadtest.benchmarks.shapes import QWEN3, TINY, RandomCheckpoint, transformers_model
from streamsvc.backends.interface import Job, Sampling
from streamsvc.backends.local.messages import EngineOptions, Progress
from streamsvc.engine.core import Engine
from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.loading.weights import WeightReader
from streamsvc.engine.models import build_model, parse_config
from streamsvc.engine.models.interface import Model
from streamsvc.engine.running.tensor_runner import TensorRunner
from streamsvc.engine.startup import build_engine
from streamsvc_kernels import reference
from streamsvc_kernels.matrix import Layout

TESTS = [
    "tests/kernels/gpu/test_kernels.py",
    "tests/engine/models/test_against_transformers.py",
    "tests/engine/fallback/test_fallback.py",
    "tests/engine/running/test_grammars.py",
    "tests/engine/running/test_sampling.py",
    "tests/test_end_to_end.py",
]
# What needs the hub or no card is left out, and so is compiling for every small architecture.
LEFT_OUT = (
    "smollm interpreter cpu intended_distribution llama-biased yarn half-sliding cannot_start either_process"
)
GREEDY, FILTERED = Sampling(), Sampling(temperature=0.6, top_k=20, top_p=0.95)


class Scale(NamedTuple):
    device: torch.device
    batches: tuple[int, ...]  # each is a bucket
    tokens: int  # of a prompt, and of its reply
    long_prompt: int
    copied_bytes: int


CARD = Scale(torch.device("cuda"), (1, 16, 64, 256), 128, 4096, 2**30)
REHEARSAL = Scale(torch.device("cpu"), (1, 4), 8, 64, 2**20)


class Timing(NamedTuple):
    first_tokens: float  # seconds until every prompt has one
    step: float  # from then on
    total: float


def _report(progress: Progress) -> None:
    if progress.warning:
        sys.exit(progress.text)


def _verdict(what: str, figure: str, met: bool) -> None:
    print(f"  {'met   ' if met else 'MISSED'} {what}: {figure}", flush=True)


def _prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(1000), k=length) for _ in range(count)]


def _engine_for(model: Model) -> Engine:
    """A rehearsal runs the card's runner too, over the reference operations."""
    if model.device.type == "cuda":
        return build_engine(model, EngineOptions(), _report)
    capacity = Capacity(max_running=max(REHEARSAL.batches), pages=64, max_len=model.max_len)
    runner = TensorRunner(model, reference, model.allocate_caches(capacity.pages), capacity)
    return Engine(runner, token_budget=model.max_len, overlap=True)


def _runner_of(engine: Engine) -> TensorRunner:
    assert isinstance(engine.runner, TensorRunner)
    return engine.runner


def _run(engine: Engine, prompts: list[list[int]], tokens: int, sampling: Sampling = GREEDY) -> Timing:
    """It leaves the runner's rows as they were half-way, which is a step of the mean cost."""
    for id, prompt in enumerate(prompts):
        engine.add(id, Job(prompt, tokens, sampling=sampling))
    start, unanswered, steps = time.perf_counter(), set(range(len(prompts))), 0
    while unanswered:
        unanswered -= engine.step().keys()
    prefilled = last = time.perf_counter()
    rows = _runner_of(engine).rows
    halfway = rows.clone()
    while engine.busy:
        if len(engine.step()) == len(prompts):  # the batch thins out at its end
            steps, last = steps + 1, time.perf_counter()
            if steps == tokens // 2:
                halfway.copy_(rows)
    rows.copy_(halfway)
    return Timing(prefilled - start, (last - prefilled) / max(steps, 1), time.perf_counter() - start)


@torch.inference_mode()
def _measure(name: str, shape: dict[str, Any], scale: Scale, bandwidth: float) -> float:
    """Print an engine's figures. Return its tokens a second for the largest batch, prefill included."""
    start = time.perf_counter()
    checkpoint = RandomCheckpoint(scale.device)
    weights = WeightReader(checkpoint, torch.bfloat16, scale.device, Layout.ROWS)
    engine = _engine_for(build_model(parse_config(shape), weights, max_len=2 * scale.long_prompt))
    runner = _runner_of(engine)
    size = sum(checkpoint.bytes_by_name.values())
    if not shape["tie_word_embeddings"]:  # a step reads only its own tokens' rows of the embedding
        size -= checkpoint.bytes_by_name["model.embed_tokens.weight"]
    print(f"{name}: ready in {time.perf_counter() - start:.0f} s, {size / 1e9:.1f} GB read a step")
    prefill = min(_run(engine, _prompts(1, scale.long_prompt), 1).first_tokens for _ in range(2))
    print(f"  prefill of {scale.long_prompt}: {scale.long_prompt / prefill:,.0f} tokens/s")

    for batch in scale.batches:
        filtered = _run(engine, _prompts(batch, scale.tokens), scale.tokens, FILTERED).step
        _, step, total = _run(engine, _prompts(batch, scale.tokens), scale.tokens)
        graph = seconds(runner.steps[batch, "whole"], scale.device)
        eager = seconds(partial(runner.decode_step, batch), scale.device)
        print(f"  batch {batch}: {step * 1e3:.2f} ms a step, {batch / step:,.0f} tokens/s")
        print(
            f"    top-k and top-p {filtered * 1e3:.2f} ms; graph {graph * 1e3:.2f}, eager {eager * 1e3:.2f}"
        )
        for operation, (taken, rate) in kernel_rates(runner, batch).items():
            print(f"    {operation:17}{taken * 1e3:7.3f} ms {rate / 1e9:7,.0f} GB/s")
        _verdict("under 5% idle between steps", f"{max(1 - graph / step, 0):.1%}", graph / step > 0.95)
        if batch == 1 and name != "0.6B":
            share = size / step / bandwidth
            _verdict("weights read at 75% of copy bandwidth", f"{share:.0%}", share >= 0.75)
        if batch == 1 and name != "8B":
            _verdict("at most 1.3 ms a token", f"{step * 1e3:.2f} ms", step <= 1.3e-3)
    return batch * scale.tokens / total


def _transformers_rate(shape: dict[str, Any], scale: Scale) -> float:
    """Of its continuous batching, under the same load: the better of two runs, since the first warms up."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model, best = transformers_model(shape, scale.device), 0.0
    settings = GenerationConfig(max_new_tokens=scale.tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    small = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=64) if scale is REHEARSAL else None
    with model.continuous_batching_context_manager(settings, continuous_batching_config=small) as manager:
        for _ in range(2):
            start, prompts = time.perf_counter(), _prompts(scale.batches[-1], scale.tokens)
            manager.add_requests(prompts, max_new_tokens=scale.tokens)
            tokens = sum(len(manager.get_result(timeout=120).generated_tokens) for _ in prompts)
            best = max(best, tokens / (time.perf_counter() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=QWEN3, default=list(QWEN3))
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit(f"gpu-check needs a CUDA card, and torch {torch.__version__} sees none; try ARGS=--rehearse")
    scale, shapes = (
        (REHEARSAL, {"tiny": TINY}) if args.rehearse else (CARD, {n: QWEN3[n] for n in args.shapes})
    )
    wanted = " and ".join(f"not {word}" for word in LEFT_OUT.split())
    skipped = args.skip_tests or args.rehearse
    failed = not skipped and subprocess.call([sys.executable, "-m", "pytest", *TESTS, "-k", wanted])

    bandwidth, rates = copy_bandwidth(scale.device, scale.copied_bytes), {}
    card = "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}: copies at {bandwidth / 1e9:,.0f} GB/s", flush=True)
    for name, shape in shapes.items():
        rates[name] = _measure(name, shape, scale, bandwidth)
        gc.collect()
        torch.cuda.empty_cache()
    for name in shapes.keys() - {"8B"}:
        ours, theirs = rates[name], _transformers_rate(shapes[name], scale)
        figures = f"{ours:,.0f} against {theirs:,.0f} tokens/s"
        _verdict(f"{name}, {scale.batches[-1]} requests, twice transformers", figures, ours >= 2 * theirs)
    sys.exit("gpu-check: tests failed" if failed else 0)


if __name__ == "__main__":
    main()
