"""Picks a checkpoint's path. For our own decoder, builds an engine and warms it up."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from streamsvc.backends.interface import Job
from streamsvc.backends.local.messages import EngineOptions, Progress
from streamsvc.engine.core import Engine
from streamsvc.engine.loading import machine
from streamsvc.engine.loading.machine import Report
from streamsvc.engine.loading.weights import Weights, load_weights
from streamsvc.engine.models.config import ModelConfig, Uncovered, read_config
from streamsvc.engine.models.llama import Decoder
from streamsvc.engine.running import graphs, selfcheck
from streamsvc.engine.running.runner import Runner
from streamsvc.engine.scheduling.pacing import Pacer
from streamsvc.engine.scheduling.scheduler import Scheduler
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels import reference


class _Defaults(NamedTuple):
    seats: int
    prefill_tokens: int  # a step's budget beyond its decodes: it bounds how long running streams pause


_DEFAULTS = {
    "cpu": _Defaults(seats=32, prefill_tokens=256),
    "cuda": _Defaults(seats=256, prefill_tokens=4096),
}


def load_engine(folder: Path, options: EngineOptions, report: Report) -> Engine[Any]:
    try:
        config = read_config(folder, trust_remote_code=options.trust_remote_code)
    except Uncovered as reason:
        report(Progress(f"Using the general path (transformers' model code), since {reason}"))
    else:
        report(Progress("Using the fast path (streamsvc's own decoder)"))
        machine.pick_window(options, config.max_positions)
        device = machine.pick_device(options)
        dtype = machine.pick_dtype(options, config.dtype, device)
        report(machine.loading(device, dtype))
        return build_engine(config, load_weights(folder, config, dtype, device), options, report)
    from streamsvc.engine.fallback.startup import load_general_engine  # transformers takes seconds to import

    return load_general_engine(folder, options, report)


def build_engine(
    config: ModelConfig, weights: Weights, options: EngineOptions, report: Report
) -> Engine[Runner]:
    device = weights.norm.device.type
    seats = options.max_running or _DEFAULTS[device].seats
    window = machine.pick_window(options, config.max_positions)
    token_bytes = 2 * config.layers * config.kv_heads * config.head_size * weights.norm.element_size()
    size = machine.cache_bytes(
        options,
        weights.norm.device,
        window=window,
        token_bytes=token_bytes,
        seats=seats,
        vocab_size=config.vocab_size,
    )
    pages, max_len = machine.fit_pages(options, size, token_bytes, window, report)
    runner = (_cuda_runner if device == "cuda" else _cpu_runner)(
        config, weights, pages, max_len, seats, report
    )
    # The reference attention keeps every score, so only short chunks fit in memory.
    budget = _DEFAULTS["cpu" if runner.decoder.ops is reference else device].prefill_tokens
    return Engine(
        runner, seats + budget, overlap=device == "cuda", pacer=Pacer() if device == "cpu" else None
    )


def _cpu_runner(
    config: ModelConfig, weights: Weights, pages: int, max_len: int, seats: int, report: Report
) -> Runner:
    from streamsvc.engine.running.cpu_runner import CpuRunner  # each device imports only its own compiler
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
