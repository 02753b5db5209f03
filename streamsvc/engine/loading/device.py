"""Chooses the device and the weights' type, and says how much memory the device has free."""

import torch

from streamsvc.backends.local.messages import EngineOptions, Progress
from streamsvc.engine.loading import cuda_status
from streamsvc.engine.loading.memory import free_host_bytes
from streamsvc.engine.loading.progress import Report
from streamsvc.protocol.errors import LoadError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def pick_device(options: EngineOptions, report: Report) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    problem = cuda_status.find_problem()
    if problem is None:
        cuda_status.check_card_computes()
        return torch.device("cuda")
    explanation = f"torch {torch.__version__} sees no CUDA device: {problem.reason}"
    if options.device == "cuda":
        raise LoadError(f"--device cuda was asked for, but {explanation}")
    if problem.has_card:
        report(Progress(f"Using the CPU. This machine has an NVIDIA card, but {explanation}", warning=True))
    return torch.device("cpu")


def pick_dtype(options: EngineOptions, stored: str, device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        return DTYPES[options.dtype]
    if stored not in DTYPES:
        raise LoadError(f"the config key dtype = {stored} is not implemented; choose one with --dtype")
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if stored == "bfloat16" and lacks_bfloat16:
        return torch.float16
    return DTYPES[stored]


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else free_host_bytes()


def check_weights_fit(weight_bytes: int, device: torch.device) -> None:
    """Without this, Linux would kill the process in mid-load, and no one would be told why."""
    if weight_bytes > (free := free_bytes(device)):
        place = "GPU memory" if device.type == "cuda" else "memory"
        raise LoadError(
            f"the model doesn't fit: its weights take {weight_bytes / 1e9:.1f} GB,"
            f" and {free / 1e9:.1f} GB of {place} is free"
        )
