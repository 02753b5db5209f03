"""All that needs a CUDA card, offline: `make gpu-check`.

It runs the kernel, engine and socket tests on the card. Then it builds engines with random weights in
the shapes of real models, requires that they pass the start-up self-check, and times them.
"""

import argparse
import gc
import random
import subprocess
import sys
import time

import torch

from loadtest.shapes import QWEN3
from streamsvc.engine.backend import Job, Sampling
from streamsvc.engine.config import parse_config
from streamsvc.engine.core import Engine
from streamsvc.engine.messages import EngineOptions, Progress
from streamsvc.engine.startup import build_engine
from streamsvc.engine.weights import empty_weights, named_parts

TESTS = [
    "tests/gpu/test_kernels.py",
    "tests/engine/test_against_transformers.py",
    "tests/engine/test_sampling.py",
    "tests/test_end_to_end.py",
]
# What needs the hub or no card is left out, and so is compiling for every small architecture.
LEFT_OUT = (
    "smollm interpreter cpu intended_distribution llama-biased yarn half-sliding cannot_start either_process"
)
TOKENS = 128
SAMPLINGS = {"greedy": Sampling(), "top-k, top-p": Sampling(temperature=0.6, top_k=20, top_p=0.95)}


def _report(progress: Progress) -> None:
    if progress.warning:
        sys.exit(progress.text)


def _run(
    engine: Engine, batch: int, prompt_tokens: int, tokens: int, sampling: Sampling
) -> tuple[float, float]:
    """The seconds until every prompt has its first token, and the seconds a step from then on."""
    for id in range(batch):
        engine.scheduler.add(id, Job(random.choices(range(1000), k=prompt_tokens), tokens, sampling=sampling))
    start, unanswered, steps = time.perf_counter(), set(range(batch)), 0
    while unanswered:
        unanswered -= engine.step().keys()
    prefilled = time.perf_counter()
    while engine.busy:
        steps += bool(engine.step())
    return prefilled - start, (time.perf_counter() - prefilled) / max(steps, 1)


@torch.inference_mode()
def _measure(name: str, device: torch.device, batches: list[int], long_prompt: int) -> None:
    config, start = parse_config(QWEN3[name]), time.perf_counter()
    weights, size = empty_weights(config, torch.bfloat16, device), 0
    for key, part in named_parts(config, weights):
        part.normal_(float("norm" in key), 0.02)
        size += part.nbytes * (config.tied_embeddings or "embed" not in key)
    engine = build_engine(config, weights, EngineOptions(max_model_len=2 * long_prompt), _report)
    print(
        f"Qwen3-{name} shape: ready in {time.perf_counter() - start:.0f} s, {size / 1e9:.1f} GB read a step"
    )
    _run(engine, 1, long_prompt, 2, Sampling())
    prefill, _ = _run(engine, 1, long_prompt, 1, Sampling())
    print(f"  prefill of {long_prompt}: {long_prompt / prefill:,.0f} tokens/s")
    for batch in batches:
        for label, sampling in SAMPLINGS.items():
            _, step = _run(engine, batch, TOKENS, TOKENS, sampling)
            rates = f"{batch / step:,.0f} tokens/s, {size / step / 1e9:,.0f} GB/s"
            print(f"  batch {batch:3}, {label:12}: {step * 1e3:.2f} ms a step, {rates}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=QWEN3, default=list(QWEN3))
    parser.add_argument("--skip-tests", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a CUDA card, and torch {torch.__version__} sees none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    wanted = " and ".join(f"not {word}" for word in LEFT_OUT.split())
    failed = not args.skip_tests and subprocess.call([sys.executable, "-m", "pytest", *TESTS, "-k", wanted])
    for name in args.shapes:
        _measure(name, torch.device("cuda"), batches=[1, 16, 64, 256], long_prompt=4096)
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit("gpu-check: tests failed" if failed else 0)


if __name__ == "__main__":
    main()
