"""Times work on a device: its limits, a decode step with no host in the way, and each kernel of one."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from streamsvc.engine.running import cuda_graphs
from streamsvc.engine.running.tensor_runner import TensorRunner
from streamsvc_kernels.constants import PAGE_SIZE
from streamsvc_kernels.ops import Ops


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 20) -> float:
    """Of one call, when calls are queued back to back."""
    wait = getattr(torch, device.type).synchronize
    work()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def copy_bandwidth(device: torch.device, size: int) -> float:
    """Bytes read and written a second."""
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
    return 2 * size / seconds(partial(target.copy_, source), device)


def kernel_rates(runner: TensorRunner, size: int) -> dict[str, tuple[float, float]]:
    """Each operation's seconds in one decode step of the runner's current rows, and its bytes a second.

    All of an operation's calls are replayed together, so that no layer finds its data in a cache.
    """
    ops = runner.ops
    device = runner.model.device
    calls: dict[str, list[Callable[[], object]]] = defaultdict(list)
    moved: dict[str, int] = defaultdict(int)

    def recording(name: str, *args: Any) -> Any:
        calls[name].append(call := partial(getattr(ops, name), *args))
        result = call()
        moved[name] += _bytes_moved(name, args, result)
        return result

    names = (name for name in vars(Ops) if not name.startswith("_"))
    runner.ops = cast(Ops[Tensor], SimpleNamespace(**{name: partial(recording, name) for name in names}))
    runner.decode_step(size)
    runner.ops = ops

    rates = {}
    for name, recorded in calls.items():
        replay: Callable[[], object] = partial(_call_each, recorded)
        if device.type == "cuda":
            replay = cuda_graphs.capture({(size, "whole"): replay})[size, "whole"]
        rates[name] = (taken := seconds(replay, device)), moved[name] / taken
    return rates


def _call_each(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _bytes_moved(name: str, args: tuple[Any, ...], result: Tensor | None) -> int:
    """What the operation can't avoid reading or writing."""
    match name, args:
        case "attention", (q, cache, sequences):
            token_bytes = 2 * cache.keys[0].nbytes // PAGE_SIZE
            return int(2 * q.nbytes + sequences.lengths.sum().item() * token_bytes)
        case "linear", (x, weight, _) if result is not None:
            return int(x.nbytes + weight.codes.nbytes + result.nbytes)
        case "rope_and_store", (qkv, *_):
            return int(2 * qkv.nbytes)
        case "add_rms_norm", (_, residual, *_):
            return int(4 * residual.nbytes)
    return sum(tensor.nbytes for tensor in (*args, result) if isinstance(tensor, Tensor))
