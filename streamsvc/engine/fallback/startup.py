"""Builds an engine over transformers' model code."""

from pathlib import Path

import torch

from streamsvc.backends.local.messages import EngineOptions, Progress
from streamsvc.engine.core import Engine
from streamsvc.engine.fallback.checkpoint import Checkpoint
from streamsvc.engine.fallback.model import Model, max_positions
from streamsvc.engine.fallback.probe import Footprint, find_footprint, find_traits
from streamsvc.engine.fallback.runner import GeneralRunner
from streamsvc.engine.loading import machine
from streamsvc.engine.loading.machine import Report
from streamsvc.engine.scheduling.pacing import Pacer
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels import reference
from streamsvc_kernels.ops import PAGE_SIZE, Ops

_SEATS = 32  # each is a forward pass of its own, so more would only slow every stream
_PREFILL_TOKENS = {"cpu": 256, "cuda": 512}  # some models' attention keeps every score of a chunk
_UNSTATED_WINDOW = 8192


def load_general_engine(folder: Path, options: EngineOptions, report: Report) -> Engine[GeneralRunner]:
    checkpoint = Checkpoint(folder, trust_remote_code=options.trust_remote_code)
    config, device = checkpoint.text_config, machine.pick_device(options)
    window = machine.pick_window(options, max_positions(config) or options.max_model_len or _UNSTATED_WINDOW)
    dtype = machine.pick_dtype(options, checkpoint.dtype, device)
    report(machine.loading(device, dtype))
    module = checkpoint.load(device, dtype, report)

    report(Progress("Warming up"))
    with checkpoint.refusing():
        model = Model(module, config, device)
        traits, footprint = find_traits(model, dtype, config.vocab_size), find_footprint(model, window)
    if not traits.isolated:
        raise checkpoint.refusal("the model keeps state outside of its cache, where requests would mix")
    if not traits.cached:
        report(Progress("The model returns no cache, so each token runs its whole sequence again.", True))
    elif not traits.chunked:
        report(Progress("The model can't take a prompt in chunks, so a long one pauses other streams.", True))

    seats, pages, max_len = _divide_memory(options, device, footprint, window, traits.vocab_size, report)
    runner = GeneralRunner(model, traits, _sampling_ops(device), pages, max_len, seats)
    runner.warm_up()
    pacer = Pacer() if device.type == "cpu" else None
    return Engine(runner, seats + _PREFILL_TOKENS[device.type], overlap=False, pacer=pacer)


def _divide_memory(
    options: EngineOptions,
    device: torch.device,
    footprint: Footprint,
    window: int,
    vocab_size: int,
    report: Report,
) -> tuple[int, int, int]:
    """Seats, pages, and the longest sequence. Seats get half of the memory, or what a window leaves."""
    seats, seat_bytes = options.max_running or _SEATS, footprint.seat_bytes
    token_bytes = max(footprint.token_bytes, 1)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what loading left in torch's allocator is free too
    size = machine.cache_bytes(
        options,
        device,
        window=window,
        token_bytes=token_bytes,
        seats=seats,
        vocab_size=vocab_size,
        seat_bytes=seat_bytes,
    )
    if size < seat_bytes:
        raise LoadError(f"a request's state takes {seat_bytes:,} bytes of {size:,}; raise --kv-cache-size")
    window_pages = -(-window // PAGE_SIZE)
    share = max(size // 2, size - window_pages * PAGE_SIZE * token_bytes)
    if seats * seat_bytes > share:
        seats = max(share // seat_bytes, 1)
        report(Progress(f"The cache has room for {seats} requests at once. See --kv-cache-size.", True))
    usable = seats * (window_pages + 1) * PAGE_SIZE * token_bytes  # the scheduler keeps a page of headroom
    return seats, *machine.fit_pages(
        options, min(size - seats * seat_bytes, usable), token_bytes, window, report
    )


def _sampling_ops(device: torch.device) -> Ops:
    """The reference sorts the vocabulary, which is little beside an eager pass on CUDA, but not on a CPU."""
    if device.type == "cuda":
        return reference
    from streamsvc_kernels import cpu

    return cpu
