"""Builds an engine for the machine at hand: picks device and types, sizes the cache, and warms up."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from streamsvc.engine import graphs, selfcheck
from streamsvc.engine.backend import Job
from streamsvc.engine.config import ModelConfig, read_config
from streamsvc.engine.core import Engine
from streamsvc.engine.decoder import Decoder
from streamsvc.engine.messages import EngineOptions, Progress
from streamsvc.engine.pacing import Pacer
from streamsvc.engine.runner import Runner
from streamsvc.engine.scheduler import Scheduler
from streamsvc.engine.weights import Weights, load_weights
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels import reference
from streamsvc_kernels.ops import PAGE_SIZE

Report = Callable[[Progress], None]


class _Defaults(NamedTuple):
    seats: int
    prefill_tokens: int  # a step's budget beyond its decodes: it bounds how long running streams pause


_DEFAULTS = {
    "cpu": _Defaults(seats=32, prefill_tokens=256),
    "cuda": _Defaults(seats=256, prefill_tokens=4096),
}
_CPU_CACHE_TOKENS = 16384  # or one window if that is more


def load_engine(folder: Path, options: EngineOptions, report: Report) -> Engine:
    config = read_config(folder)
    if (options.max_model_len or 0) > config.max_positions:
        raise LoadError(
            f"--max-model-len is {options.max_model_len}, but the model has {config.max_positions}"
        )
    device = _device(options)
    dtype = _dtype(options, config, device)
    report(Progress(f"Loading weights ({device}, {str(dtype).removeprefix('torch.')})"))
    return build_engine(config, load_weights(folder, config, dtype, device), options, report)


def build_engine(config: ModelConfig, weights: Weights, options: EngineOptions, report: Report) -> Engine:
    device = weights.norm.device.type
    seats = options.max_running or _DEFAULTS[device].seats
    pages, max_len = _size_cache(config, weights, options, seats, report)
    runner = (_cuda_runner if device == "cuda" else _cpu_runner)(
        config, weights, pages, max_len, seats, report
    )
    # The reference attention keeps every score, so only short chunks fit in memory.
    budget = _DEFAULTS["cpu" if runner.decoder.ops is reference else device].prefill_tokens
    return Engine(
        runner, seats + budget, overlap=device == "cuda", pacer=Pacer() if device == "cpu" else None
    )


def _device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise LoadError(f"--device cuda was asked for, but torch {torch.__version__} sees no CUDA device")
    return torch.device("cuda")


def _dtype(options: EngineOptions, config: ModelConfig, device: torch.device) -> torch.dtype:
    name = config.dtype if options.dtype == "auto" else options.dtype
    if name not in ("bfloat16", "float16", "float32"):
        raise LoadError(f"the config option dtype = {name} is not implemented; choose one with --dtype")
    if options.dtype == "auto" and device.type == "cuda" and name == "bfloat16":
        name = name if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _size_cache(
    config: ModelConfig, weights: Weights, options: EngineOptions, seats: int, report: Report
) -> tuple[int, int]:
    """The number of pages, the spare one included, and the longest sequence that they can hold."""
    token_bytes = 2 * config.layers * config.kv_heads * config.head_size * weights.norm.element_size()
    wanted = options.max_model_len or config.max_positions
    window_bytes = -(-wanted // PAGE_SIZE) * PAGE_SIZE * token_bytes
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if options.kv_cache_size:
        size = options.kv_cache_size
        if size > (memory := torch.cuda.mem_get_info()[0] if weights.norm.is_cuda else memory):
            raise LoadError(f"--kv-cache-size is {size:,} bytes, but the device has {memory:,}")
    elif weights.norm.is_cuda:
        free, total = torch.cuda.mem_get_info()
        sampling_tables = (
            26 * seats * config.vocab_size
        )  # two runners' tables during the self-check, and logits
        size = min(free - max(total // 10, 2**30) - sampling_tables, seats * window_bytes)
    else:
        size = min(max(window_bytes, _CPU_CACHE_TOKENS * token_bytes), memory // 4)

    pages = max(size, 0) // (token_bytes * PAGE_SIZE)
    capacity = pages * PAGE_SIZE
    if capacity < wanted:
        shortfall = (
            f"a KV cache of {max(size, 0):,} bytes holds {capacity:,} tokens, not a window of {wanted:,}"
        )
        if options.max_model_len or not capacity:
            raise LoadError(f"{shortfall}; raise --kv-cache-size or lower --max-model-len")
        report(Progress(f"The window is shortened: {shortfall}. See --kv-cache-size.", warning=True))
    return pages + 1, min(wanted, capacity)


def _cpu_runner(
    config: ModelConfig, weights: Weights, pages: int, max_len: int, seats: int, report: Report
) -> Runner:
    from streamsvc.engine.cpu_runner import CpuRunner  # each device imports only its own compiler
    from streamsvc_kernels import cpu

    report(Progress("Warming up (the first start compiles the CPU kernels)"))
    decoder = Decoder(config, weights, cpu, max_len)
    runner = CpuRunner(decoder, decoder.empty_cache(pages), seats)
    scheduler = Scheduler(pages, seats, token_budget=128)
    scheduler.add(0, Job([0], max_tokens=2))
    while plan := scheduler.schedule():
        scheduler.apply(plan, runner.launch(plan).tokens())
    runner.steps[1, "draw"]()
    return runner


def _cuda_runner(
    config: ModelConfig, weights: Weights, pages: int, max_len: int, seats: int, report: Report
) -> Runner:
    plain = Decoder(config, weights, reference, max_len)
    cache = plain.empty_cache(pages)

    def fast() -> Runner:
        from streamsvc_kernels import gpu

        runner = Runner(Decoder(config, weights, gpu, max_len), cache, seats)
        report(Progress(f"Compiling kernels and capturing {len(runner.steps)} CUDA graphs"))
        runner.steps = graphs.capture(runner.steps)
        return runner

    return checked_runner(fast, Runner(plain, cache, seats), report)


def checked_runner(build_fast: Callable[[], Runner], plain: Runner, report: Report) -> Runner:
    """The fast runner if it builds and agrees with the plain one. Otherwise the plain one, loudly."""
    try:
        fast = build_fast()
        if (problem := selfcheck.disagreement(fast, plain)) is None:
            return fast
    except Exception as error:  # a compiler or driver can fail in any way, and slow beats down
        problem = f"{type(error).__name__}: {error}"
    try:
        selfcheck.disagreement(plain, plain)
    except Exception as error:  # a fault on the device outlasts the kernel that made it
        raise LoadError(f"the device failed its self-check ({problem}), and then: {error}") from None
    report(Progress(f"SELF-CHECK FAILED: {problem}. Serving through the slow reference operations.", True))
    return plain
