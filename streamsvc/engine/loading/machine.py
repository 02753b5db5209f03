"""What both paths choose for the machine at hand: the device, the type, and the size of the cache."""

from collections.abc import Callable

import torch

from streamsvc.backends.local.messages import EngineOptions, Progress
from streamsvc.engine.loading.memory import free_bytes
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels.ops import PAGE_SIZE

Report = Callable[[Progress], None]

_CPU_CACHE_TOKENS = 16384  # or one window if that is more


def pick_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise LoadError(f"--device cuda was asked for, but torch {torch.__version__} sees no CUDA device")
    return torch.device("cuda")


def pick_dtype(options: EngineOptions, stored: str, device: torch.device) -> torch.dtype:
    name = stored if options.dtype == "auto" else options.dtype
    if name not in ("bfloat16", "float16", "float32"):
        raise LoadError(f"the config option dtype = {name} is not implemented; choose one with --dtype")
    if options.dtype == "auto" and device.type == "cuda" and name == "bfloat16":
        name = name if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def pick_window(options: EngineOptions, max_positions: int) -> int:
    if (options.max_model_len or 0) > max_positions:
        raise LoadError(f"--max-model-len is {options.max_model_len}, but the model has {max_positions}")
    return options.max_model_len or max_positions


def loading(device: torch.device, dtype: torch.dtype) -> Progress:
    return Progress(f"Loading weights ({device}, {str(dtype).removeprefix('torch.')})")


def cache_bytes(
    options: EngineOptions,
    device: torch.device,
    *,
    window: int,
    token_bytes: int,
    seats: int,
    vocab_size: int,
    seat_bytes: int = 0,
) -> int:
    """The memory for caches, once the weights are loaded. A request takes `seat_bytes` beside its tokens'."""
    window_bytes = -(-window // PAGE_SIZE) * PAGE_SIZE * token_bytes
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (free_bytes(), 0)
    if size := options.kv_cache_size:
        if size > free:
            raise LoadError(f"--kv-cache-size is {size:,} bytes, but the device has {free:,} free")
        return size
    if device.type == "cuda":
        sampling_tables = 26 * seats * vocab_size  # two runners' tables during the self-check, and logits
        room = max(free - max(total // 10, 2**30) - sampling_tables, 0)
        return min(room, seats * (window_bytes + seat_bytes))
    return min(max(window_bytes, _CPU_CACHE_TOKENS * token_bytes) + seats * seat_bytes, free // 2)


def fit_pages(
    options: EngineOptions, size: int, token_bytes: int, window: int, report: Report
) -> tuple[int, int]:
    """The number of pages, the spare one included, and the longest sequence that they can hold."""
    pages = size // (token_bytes * PAGE_SIZE)
    capacity = pages * PAGE_SIZE
    if capacity < window:
        shortfall = f"a KV cache of {size:,} bytes holds {capacity:,} tokens, not a window of {window:,}"
        if options.max_model_len or not capacity:
            raise LoadError(f"{shortfall}; raise --kv-cache-size or lower --max-model-len")
        report(Progress(f"The window is shortened: {shortfall}. See --kv-cache-size.", warning=True))
    return pages + 1, min(window, capacity)
