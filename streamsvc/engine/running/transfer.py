"""Copies between the host and the device. They are queued on the CUDA stream, so the host doesn't wait.

On a CPU, the same functions make and read ordinary tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def staging_tensor(values: object, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """A tensor on the host, from which `device` can copy these values asynchronously."""
    # Each call pins new memory. That is safe to drop: torch won't reuse it while a copy from it is pending.
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: object, dtype: torch.dtype = torch.int32, *, device: torch.device) -> Tensor:
    return staging_tensor(values, device, dtype).to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Start a copy to the host, and return a function that waits for it and gives the values.

    The copy must be queued now, since the next step overwrites the static buffer that it comes from.
    """
    on_host = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return on_host.tolist
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> list[Any]:
        copied.synchronize()
        return on_host.tolist()

    return wait
