"""`--quantize` for transformers' model code: each linear layer's weight is swapped for a quantised matrix.

transformers maps a checkpoint's files into memory, so a weight is read only when it is quantised here.
Other parameters, such as stacked experts, keep their type.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from streamsvc.backends.local.messages import Progress
from streamsvc.engine.loading.progress import CompileProgress, LoadingBar, Report
from streamsvc.engine.loading.quantising import Quantiser
from streamsvc_kernels.cpu.graph import Buffer, RowCount
from streamsvc_kernels.cpu.quantised_panels import QuantisedPanels
from streamsvc_kernels.cpu.recorder import Recorder
from streamsvc_kernels.matrix import Matrix

_MAX_ROWS = 64  # of one product on the CPU. A longer input takes several.
_MADV_PAGEOUT = 21

_Product = Callable[[Tensor], Tensor]  # from `[tokens, columns]` to `[tokens, rows]`


def quantise_linear_layers(
    model: torch.nn.Module, quantiser: Quantiser, device: torch.device, label: str, report: Report
) -> None:
    """The model is still on the CPU. The matrices go to `device`."""
    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and quantiser.takes(f"{name}.weight", layer.weight.shape)
    }
    bar = LoadingBar(report, label, sum(layer.weight.nbytes for layer in layers.values()) or 1)
    shared_memory = cache(lambda width, _purpose: torch.empty(_MAX_ROWS, width))
    share = sum(layer.weight.numel() for layer in layers.values()) / sum(
        map(Tensor.numel, model.parameters())
    )
    report(Progress(f"On this path only linear layers are quantised. They have {share:.0%} of the weights."))

    @cache  # once is enough
    def warn_of_unpacking() -> None:
        text = "The model's code reads quantised weights directly, so they are unpacked at every step."
        report(Progress(f"{text} It will be faster without --quantize.", warning=True))

    done_bytes = 0
    for name, layer in layers.items():
        weight = layer.weight
        rows = quantiser.quantised(name, tuple(weight.shape), weight.detach)
        _page_out(weight)
        matrix: Matrix
        if device.type == "cpu":
            matrix = QuantisedPanels.pack(rows)
            product = _cpu_product(matrix, shared_memory, report)
        else:
            matrix = rows.to(device)
            product = _cuda_product(matrix)
        del layer.weight
        layer.weight = _QuantisedWeight(matrix, product, warn_of_unpacking, weight.dtype, device)
        done_bytes += weight.nbytes
        bar.update(done_bytes)
    bar.finish()


class _QuantisedWeight(Tensor):
    """Looks like the weight that it replaces. `F.linear` uses our kernels, and any other use unpacks it."""

    matrix: Matrix
    product: _Product
    on_unpack: Callable[[], None]

    def __new__(
        cls,
        matrix: Matrix,
        product: _Product,
        on_unpack: Callable[[], None],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        weight = cls._make_wrapper_subclass(cls, (matrix.rows, matrix.columns), dtype=dtype, device=device)
        weight.matrix = matrix
        weight.product = product
        weight.on_unpack = on_unpack
        return weight

    def unpack(self) -> Tensor:
        self.on_unpack()
        return self.matrix.dense().to(self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and isinstance(args[1], cls):
            x, weight, bias = args
            out = weight.product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], weight.matrix.rows)
            return (out if bias is None else out + bias).to(x.dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs))
        return func(*args, **kwargs or {})


def _cpu_product(matrix: QuantisedPanels, memory: Callable[[int, str], Tensor], report: Report) -> _Product:
    count = RowCount(_MAX_ROWS)
    inputs = memory(matrix.columns, "inputs")
    outputs = memory(matrix.rows, "outputs")
    recorder = Recorder(torch.float32)
    recorder.linear(Buffer.over(inputs, count), matrix, None).memory = outputs
    graph = recorder.build(CompileProgress(report))

    def multiply(x: Tensor) -> Tensor:
        result = torch.empty(len(x), matrix.rows)
        for chunk, result_chunk in zip(x.split(_MAX_ROWS), result.split(_MAX_ROWS), strict=True):
            count.set(len(chunk))
            inputs[: len(chunk)] = chunk
            graph.run()
            result_chunk.copy_(outputs[: len(chunk)])
        return result

    return multiply


def _cuda_product(matrix: Matrix) -> _Product:
    from streamsvc_kernels import gpu

    return lambda x: gpu.linear(x.contiguous(), matrix, None)


def _page_out(weight: Tensor) -> None:
    """A file's pages would stay resident for as long as any tensor in that file is in use."""
    within_page = weight.data_ptr() % mmap.PAGESIZE
    start = ctypes.c_void_p(weight.data_ptr() - within_page)
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(weight.nbytes + within_page), _MADV_PAGEOUT)
