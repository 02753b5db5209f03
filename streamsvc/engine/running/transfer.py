"""Copies between the host and the device, in stream order. None makes the host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def on_host(values: object, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    # A new pinned tensor each time: torch's allocator won't reuse one while a copy from it is pending.
    staged = torch.as_tensor(values, dtype=dtype)
    return staged.pin_memory() if device.type == "cuda" else staged


def upload(values: object, dtype: torch.dtype = torch.int32, *, device: torch.device) -> Tensor:
    return on_host(values, device, dtype).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Copy now, since the next step overwrites a static buffer. Calling the result waits for the copy."""
    host = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return host.tolist
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> list[Any]:
        copied.synchronize()
        return host.tolist()

    return wait
