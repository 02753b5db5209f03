"""Decides how long a sequence may be, and how many pages the KV cache gets."""

from typing import NamedTuple

import torch

from streamsvc.backends.local.messages import EngineOptions, Progress
from streamsvc.engine.loading.device import free_bytes
from streamsvc.engine.loading.progress import Report
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels.constants import PAGE_SIZE

_CPU_CACHE_TOKENS = 16384  # or one window, if that is more
# For each running request and token id: the sampling tables of both runners in the self-check, and logits.
_CUDA_SAMPLING_BYTES = 26


class Capacity(NamedTuple):
    max_running: int  # requests in a batch
    pages: int  # the spare page included
    max_len: int  # tokens in a sequence


def pick_window(options: EngineOptions, max_positions: int) -> int:
    if (options.max_model_len or 0) > max_positions:
        raise LoadError(f"--max-model-len is {options.max_model_len}, but the model has {max_positions}")
    return options.max_model_len or max_positions


def cache_bytes(
    options: EngineOptions,
    device: torch.device,
    *,
    window: int,
    token_bytes: int,
    max_running: int,
    vocab_size: int,
    request_bytes: int = 0,
) -> int:
    """The memory for caches, once the weights are loaded. `request_bytes` is taken beside the tokens'."""
    free = free_bytes(device)
    reserved = _cuda_working_bytes(max_running, vocab_size) if device.type == "cuda" else 0
    room = max(free - reserved, 0)
    if size := options.kv_cache_size:
        if size > room:
            problem = f"--kv-cache-size is {size:,} bytes, but the device has {free:,} free"
            if reserved:
                problem += f". Working memory needs {reserved:,}, which leaves {room:,}"
            raise LoadError(problem)
        return size
    window_bytes = -(-window // PAGE_SIZE) * PAGE_SIZE * token_bytes
    if device.type == "cuda":
        return min(room, max_running * (window_bytes + request_bytes))
    wanted = max(window_bytes, _CPU_CACHE_TOKENS * token_bytes) + max_running * request_bytes
    return min(wanted, free // 2)


def _cuda_working_bytes(max_running: int, vocab_size: int) -> int:
    """What the cache must leave free on a card, for a step's activations and for sampling."""
    _, card_bytes = torch.cuda.mem_get_info()
    activations = max(card_bytes // 10, 2**30)
    return activations + _CUDA_SAMPLING_BYTES * max_running * vocab_size


def fit_pages(
    options: EngineOptions, size: int, *, token_bytes: int, window: int, max_running: int, report: Report
) -> Capacity:
    """What a cache of `size` bytes can hold. If that is less than the window, the window is shortened."""
    pages = size // (token_bytes * PAGE_SIZE)
    tokens = pages * PAGE_SIZE
    if tokens < window:
        shortfall = f"a KV cache of {size:,} bytes holds {tokens:,} tokens, not a window of {window:,}"
        if options.max_model_len or not tokens:
            raise LoadError(f"{shortfall}; raise --kv-cache-size or lower --max-model-len")
        report(Progress(f"The window is shortened: {shortfall}. See --kv-cache-size.", warning=True))
    return Capacity(max_running, pages + 1, min(window, tokens))
