"""Builds an engine over transformers' model code."""

from pathlib import Path

import torch

from streamsvc.backends.local.messages import EngineOptions, Progress
from streamsvc.engine.core import Engine
from streamsvc.engine.fallback.loader import TransformersLoader, check_known_to_transformers
from streamsvc.engine.fallback.model import TransformersModel, max_positions
from streamsvc.engine.fallback.probe import Footprint, find_footprint, find_traits
from streamsvc.engine.fallback.runner import FallbackRunner
from streamsvc.engine.loading import cache_size
from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.loading.device import pick_device, pick_dtype
from streamsvc.engine.loading.progress import CompileProgress, Report, loading_label
from streamsvc.engine.scheduling.pacing import Pacer
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels.constants import PAGE_SIZE

_MAX_RUNNING = 32  # each request is a forward pass of its own, so more would only slow every stream
_PREFILL_TOKENS = {"cpu": 256, "cuda": 512}  # some models' attention keeps every score of a chunk
_UNSTATED_WINDOW = 8192


def load_fallback_engine(folder: Path, options: EngineOptions, report: Report) -> Engine:
    check_known_to_transformers(folder, trust_remote_code=options.trust_remote_code)
    loader = TransformersLoader(folder, trust_remote_code=options.trust_remote_code)
    config = loader.text_config
    longest = max_positions(config) or options.max_model_len or _UNSTATED_WINDOW
    window = cache_size.pick_window(options, longest)
    device = pick_device(options)
    dtype = pick_dtype(options, loader.dtype, device)
    report(Progress(loading_label(device, dtype)))
    module = loader.load(device, dtype, report)

    report(Progress("Warming up"))
    with loader.refusing():
        model = TransformersModel(module, config, device)
        traits = find_traits(model, dtype, config.vocab_size)
        footprint = find_footprint(model, window)
    if not traits.isolated:
        raise loader.refusal("the model keeps state outside of its cache, where requests would mix")
    if not traits.cached:
        text = "The model returns no cache, so each token runs its whole sequence again."
        report(Progress(text, warning=True))
    elif not traits.chunked:
        text = "The model can't take a prompt in chunks, so a long one pauses other streams."
        report(Progress(text, warning=True))

    capacity = _divide_memory(options, device, footprint, window, traits.vocab_size, report)
    runner = FallbackRunner(model, traits, capacity, CompileProgress(report))
    pacer = Pacer() if device.type == "cpu" else None
    return Engine(runner, capacity.max_running + _PREFILL_TOKENS[device.type], overlap=False, pacer=pacer)


def _divide_memory(
    options: EngineOptions,
    device: torch.device,
    footprint: Footprint,
    window: int,
    vocab_size: int,
    report: Report,
) -> Capacity:
    """The requests' fixed states get half of the cache, or all that one window leaves if that is more."""
    max_running = options.max_running or _MAX_RUNNING
    request_bytes = footprint.request_bytes
    token_bytes = max(footprint.token_bytes, 1)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what loading left in torch's allocator is free too
    size = cache_size.cache_bytes(
        options,
        device,
        window=window,
        token_bytes=token_bytes,
        max_running=max_running,
        vocab_size=vocab_size,
        request_bytes=request_bytes,
    )
    if size < request_bytes:
        raise LoadError(f"a request's state takes {request_bytes:,} bytes of {size:,}; raise --kv-cache-size")

    page_bytes = PAGE_SIZE * token_bytes
    window_pages = -(-window // PAGE_SIZE)
    for_states = max(size // 2, size - window_pages * page_bytes)
    if max_running * request_bytes > for_states:
        max_running = max(for_states // request_bytes, 1)
        text = f"The cache has room for {max_running} requests at once. See --kv-cache-size."
        report(Progress(text, warning=True))
    usable = max_running * (window_pages + 1) * page_bytes  # the scheduler keeps a page of headroom
    for_pages = min(size - max_running * request_bytes, usable)
    return cache_size.fit_pages(
        options, for_pages, token_bytes=token_bytes, window=window, max_running=max_running, report=report
    )
